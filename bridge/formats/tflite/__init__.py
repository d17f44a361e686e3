"""TensorFlow Lite's models."""
