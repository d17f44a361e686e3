"""Private. The model that every reader and writer shares. Does no I/O."""
