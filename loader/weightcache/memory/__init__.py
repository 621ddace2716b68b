"""Where weights live and how they are shared: devices, transports, digests and the host tier."""
