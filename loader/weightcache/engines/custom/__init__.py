"""An engine that is a function of the user's."""
