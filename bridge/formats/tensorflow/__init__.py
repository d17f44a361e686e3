"""Private. TensorFlow checkpoints and SavedModels, without TensorFlow."""
