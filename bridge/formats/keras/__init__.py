"""Private. The files that Keras writes: `.keras`, `.weights.h5`, `.weights.json` and `.h5`."""

# The members of a `.keras` archive or folder.
CONFIG = "config.json"
METADATA = "metadata.json"
WEIGHTS = "model.weights.h5"
ASSETS = "assets"
