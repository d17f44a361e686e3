"""Private. Files and buckets behind one interface, and atomic commits."""
