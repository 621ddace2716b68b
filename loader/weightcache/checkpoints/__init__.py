"""Reads safetensors checkpoints: the builder to load one, the loader to recognise one."""
