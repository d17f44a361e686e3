"""Private. Reads each stored byte once: lazy views, the read plan, the spill file and the scheduler."""
