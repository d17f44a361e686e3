"""Private. Detection, and a reader and writer for each file format."""
