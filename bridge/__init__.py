"""Moves model state between TensorFlow and JAX, bit for bit.

The names in `__all__`, `bridge.jax` and `bridge.tf` are public. Every other module is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from bridge import jax as jax
    from bridge import tf as tf
    from bridge._suggest import suggest
    from bridge.core.checkpoint import Checkpoint
    from bridge.core.errors import (
        BridgeError,
        BridgeWarning,
        DamagedError,
        DestinationError,
        FormatError,
        MismatchError,
        RuleError,
        StorageError,
    )
    from bridge.core.layout import Layout, Mesh
    from bridge.core.report import Diff, Report
    from bridge.core.tensor import Tensor
    from bridge.mapping.rules import Rule, Rules
    from bridge.transfer.checking import diff, verify
    from bridge.transfer.converting import convert
    from bridge.transfer.opening import open

__all__ = [
    "BridgeError", "BridgeWarning", "Checkpoint", "DamagedError", "DestinationError", "Diff", "FormatError", "Layout",
    "Mesh", "MismatchError", "Report", "Rule", "RuleError", "Rules", "StorageError", "Tensor", "convert", "diff",
    "open", "suggest", "verify",
]  # fmt: skip

# Each loads on first use, so that a command pays only for the imports that it needs.
_HOMES = {
    "Checkpoint": "core.checkpoint",
    "Diff": "core.report",
    "Layout": "core.layout",
    "Mesh": "core.layout",
    "Report": "core.report",
    "Rule": "mapping.rules",
    "Rules": "mapping.rules",
    "Tensor": "core.tensor",
    "convert": "transfer.converting",
    "diff": "transfer.checking",
    "open": "transfer.opening",
    "suggest": "_suggest",
    "verify": "transfer.checking",
}


def __getattr__(name: str) -> Any:
    if name in ("jax", "tf"):
        return _import_module(f"bridge.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(_import_module(f"bridge.{_HOMES.get(name, 'core.errors')}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
