"""What the engines share that make their tensors in the builder's own process, from mapped files."""
