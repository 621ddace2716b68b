"""The keeper: the long-lived process that holds segments. It has no torch and no CUDA context."""
