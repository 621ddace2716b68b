"""Finds checkpoints and checks them, before any device memory is taken."""
