"""Private. Argument parsing and display for ckpt-bridge."""
