"""Private. Orbax checkpoints, our store among them, without Orbax."""
