"""A checkpoint's tensors, as they are stored."""
