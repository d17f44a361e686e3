"""Private. The folder that `jax.experimental.array_serialization.pytree_serialization.save` writes."""
