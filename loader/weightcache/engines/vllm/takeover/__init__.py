"""Lets vLLM's API server outlive its core, and hands the open requests to the next one."""
