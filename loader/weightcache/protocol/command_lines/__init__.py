"""vLLM's and SGLang's command lines, which admission, the keeper and the launcher must read alike."""
