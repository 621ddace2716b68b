"""A build that is the engine's own start, twice: one that loads and publishes, and one that attaches."""
