"""TensorFlow.js's models: a manifest in JSON, and shards of weights."""
