"""Moves model state between TensorFlow and JAX, bit for bit.

The names in `__all__`, `bridge.jax` and `bridge.tf` are public. Every other module is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from bridge import jax as jax
    from bridge import tf as tf
    from bridge._suggest import suggest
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
    from bridge.migration.check.check_result import Check
    from bridge.migration.check.forward_check import check
    from bridge.migration.trace.traces import Trace
    from bridge.rules.language import Rule, Rules
    from bridge.transfer.conversion import convert
    from bridge.transfer.diff_and_verify import diff, verify
    from bridge.transfer.opener import open
    from bridge.transfer.public_checkpoint import Checkpoint, Tensor
    from bridge.transfer.run_steps import steps

__all__ = [
    "BridgeError", "BridgeWarning", "Check", "Checkpoint", "DamagedError", "DestinationError", "Diff", "FormatError",
    "Layout", "Mesh", "MismatchError", "Report", "Rule", "RuleError", "Rules", "StorageError", "Tensor", "Trace",
    "check", "convert", "diff", "open", "steps", "suggest", "verify",
]  # fmt: skip

# Each loads on first use, so that a command pays only for the imports that it needs.
_HOMES = {
    "Check": "migration.check.check_result",
    "Checkpoint": "transfer.public_checkpoint",
    "Diff": "core.report",
    "Layout": "core.layout",
    "Mesh": "core.layout",
    "Report": "core.report",
    "Rule": "rules.language",
    "Rules": "rules.language",
    "Tensor": "transfer.public_checkpoint",
    "Trace": "migration.trace.traces",
    "check": "migration.check.forward_check",
    "convert": "transfer.conversion",
    "diff": "transfer.diff_and_verify",
    "open": "transfer.opener",
    "steps": "transfer.run_steps",
    "suggest": "_suggest",
    "verify": "transfer.diff_and_verify",
}


def __getattr__(name: str) -> Any:
    if name in ("jax", "tf"):
        return _import_module(f"bridge.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(_import_module(f"bridge.{_HOMES.get(name, 'core.errors')}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
