"""transformers: the builder's load, and the model that an engine makes around attached tensors."""
