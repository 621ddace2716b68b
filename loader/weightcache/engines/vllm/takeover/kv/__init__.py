"""Hands the KV cache of a dead core to the next: its memory, and each block that is shown to be whole."""
