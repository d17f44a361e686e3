"""Private. The files that Keras writes: `.keras`, `.weights.h5`, `.weights.json` and `.h5`."""
