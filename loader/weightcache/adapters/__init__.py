"""Engine adapters: each puts attached tensors into one engine's model objects."""
