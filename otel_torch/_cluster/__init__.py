"""Who this process is in its job: rank, node, run and attempt."""
