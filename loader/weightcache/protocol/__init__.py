"""What the loader, the daemon and the operator agree on. Nothing here needs torch."""
