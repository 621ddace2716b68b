"""An engine's side of a cache: attach, hold a lease, publish, and wait for its turn."""
