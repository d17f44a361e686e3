"""Private. The files that Keras writes: `.keras`, `.weights.h5`, `.weights.json` and `.h5`."""

# The members of a `.keras` archive or folder.
CONFIG = "config.json"
METADATA = "metadata.json"
WEIGHTS = "model.weights.h5"
ASSETS = "assets"
# A KerasHub preset may have shards in place of the weights, and a task around the model.
SHARD_INDEX = "model.weights.json"
TASK_CONFIG = "task.json"
TASK_WEIGHTS = "task.weights.h5"
