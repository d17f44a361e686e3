"""Private. safetensors: one file, or several under a JSON index, is read; one file is written."""
