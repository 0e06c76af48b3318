"""`offramp deployment check`. The probes that run inside the stack are in `offramp.probes`."""
