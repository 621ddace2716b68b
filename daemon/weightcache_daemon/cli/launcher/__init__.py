"""Starts vLLM or SGLang so that it attaches, once its keeper is ready."""
