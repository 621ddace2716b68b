"""A keeper for SGLang's own daemon, which it drives through the command line alone."""
