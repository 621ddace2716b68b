"""Starts vLLM or SGLang as a client of its daemon, once that is ready."""
