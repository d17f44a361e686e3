"""Private. safetensors: one file, or several under a JSON index."""
