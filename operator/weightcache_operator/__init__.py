"""The Kubernetes operator. It needs no torch."""
