"""A keeper for vLLM's or SGLang's own daemon, which it drives through the command line alone."""
