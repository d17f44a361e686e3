"""Private. Moving and comparing tensor bytes under a memory budget."""
