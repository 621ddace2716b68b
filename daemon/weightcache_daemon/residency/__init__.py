"""Where each component lives: on the GPU, or in host memory."""
