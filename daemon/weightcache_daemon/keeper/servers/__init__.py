"""The keeper's sockets: leases, gRPC and HTTP."""
