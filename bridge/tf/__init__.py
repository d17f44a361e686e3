"""TensorFlow objects and DTensor layouts, to and from any checkpoint."""

from bridge.core.errors import MissingExtraError as _MissingExtraError

try:
    import tensorflow as _tensorflow  # noqa: F401
except ImportError as error:
    raise _MissingExtraError("bridge.tf", "tensorflow") from error

from bridge.tf._api import load, restore, save
from bridge.tf._layouts import from_dtensor, to_dtensor
from bridge.tf._root_trace import trace

__all__ = ["from_dtensor", "load", "restore", "save", "to_dtensor", "trace"]
