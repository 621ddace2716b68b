"""A model's files: finding them, reading them, and telling one model from another."""
