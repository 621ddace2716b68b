"""Where each component lives: on the GPU, in the host tier, or parked."""
