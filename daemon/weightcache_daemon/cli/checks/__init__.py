"""Tries what an engine would, from where it would, and says what stands in the way."""
