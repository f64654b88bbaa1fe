"""The kernel IR: what one program of a kernel does, as loops over tiles."""
