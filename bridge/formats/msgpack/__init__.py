"""Private. Flax's msgpack encoding: its own files, old Orbax aggregates and T5X checkpoints."""
