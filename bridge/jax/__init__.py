"""JAX pytrees and shardings, to and from any checkpoint."""

from bridge.core.errors import MissingExtraError as _MissingExtraError

try:
    import jax as _jax  # noqa: F401
except ImportError as error:
    raise _MissingExtraError("bridge.jax", "jax") from error

from bridge.jax._api import load, save
from bridge.jax._shardings import from_sharding, to_sharding
from bridge.jax._tree_trace import trace

__all__ = ["from_sharding", "load", "save", "to_sharding", "trace"]
