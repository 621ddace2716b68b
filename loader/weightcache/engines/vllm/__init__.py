"""vLLM. `server` needs no torch and no vLLM, and the rest runs inside its processes."""
