"""The text entries in a safetensors file's metadata: those that we keep, `format`, and our own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats import description
from bridge.formats.tensorflow.tf_keys import tf_keys_of

OURS = "checkpoint-bridge"
CONVENTIONS = {"tf": "keras", "flax": "flax"}  # by the `format` that transformers writes
_ACCEPTED = ("pt", "tf", "flax", "mlx")
_FORMATS = {"keras": "tf", "sonnet": "tf", "flax": "flax", "haiku": "flax"}


@dataclass(eq=False, repr=False)
class _WithEntries(CheckpointRecord):
    """Selections, rules and templates copy a record with its class, so the entries outlive them."""

    entries: Mapping[str, str] = field(default_factory=dict)


def keeping(metadata: Mapping[str, Any], checkpoint: CheckpointRecord) -> CheckpointRecord:
    entries = {key: value for key, value in metadata.items() if key != OURS and isinstance(value, str)}
    return _WithEntries(**{part.name: getattr(checkpoint, part.name) for part in fields(checkpoint)}, entries=entries)


def ours(checkpoint: CheckpointRecord) -> dict[str, str]:
    return {OURS: description.dumps(description.describe(checkpoint)).decode()}


def for_transformers(checkpoint: CheckpointRecord) -> dict[str, str]:
    """The source's or the template's entries, and a `format`, without which Hugging Face's loaders refuse a file."""
    kept = checkpoint.entries if isinstance(checkpoint, _WithEntries) else {}
    return {**kept, "format": kept["format"] if kept.get("format") in _ACCEPTED else _framework(checkpoint)}


def _framework(checkpoint: CheckpointRecord) -> str:
    """transformers transposes the kernels of a "pt" file, so that is never claimed for names that PyTorch lacks."""
    if checkpoint.convention in _FORMATS:
        return _FORMATS[checkpoint.convention]
    if not any("/" in name or name.endswith("kernel") for name in checkpoint):
        return "pt"
    is_from_tf = tf_keys_of(checkpoint) is not None or checkpoint.format in ("tf", "tf-v1", "saved_model")
    return "tf" if is_from_tf else "flax"
