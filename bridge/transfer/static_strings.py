"""Vocabularies in the formats that have no arrays of strings, where they are the bytes of a JSON list."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from bridge.core import limits, static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import parsing
from bridge.core.lazy import np
from bridge.core.sources import InMemory, objects
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.formats.schema import load_json

_BEHIND_IDF_WEIGHTS = ("/idf_weights", "/num_documents")  # variables that only some files of a model have
_SCRATCH = re.compile(r"(_misc_assets/\d+|token_(document_)?counts)/table-(keys|values)$")


def as_bytes(checkpoint: CheckpointRecord) -> CheckpointRecord:
    if not any(tensor.source.dtype == "string" and tensor.shape for tensor in checkpoint.tensors):
        return checkpoint
    tensors = [_encoded(tensor) if _is_list(tensor, "string") else tensor for tensor in checkpoint.tensors]
    return replace(checkpoint, tensors=tensors)


def recognize(checkpoint: CheckpointRecord) -> None:
    """Gives static state its role and its strings back, in whatever format or pytree it has been."""
    if any(t.name.endswith("static-idf_weights") for t in (*checkpoint.tensors, *checkpoint.set_aside)):
        for tensor in checkpoint.tensors:
            if any(name.endswith(_BEHIND_IDF_WEIGHTS) for name in (tensor.name, *tensor.aliases)):
                tensor.role = Role(Purpose.BOOKKEEPING)
    for tensor in filter(_is_outside_the_model, checkpoint.tensors):
        tensor.role = Role(Purpose.BOOKKEEPING)
        if _is_list(tensor, "uint8"):  # which TF's tables cannot hold
            limits.check(tensor.nbytes, limits.METADATA_BYTES, f"the size of {tensor.name}", checkpoint.path)
            with parsing(checkpoint.path):
                words = load_json(tensor.read().tobytes(), [str], checkpoint.path)
                items = [word.encode("utf-8", "surrogateescape") for word in words]
            tensor.source = InMemory(objects(items, (len(items),)))


def _is_outside_the_model(tensor: TensorRecord) -> bool:
    return static_state.is_static(tensor) or ("/table-" in tensor.name and _is_scratch(tensor))


def _is_scratch(table: TensorRecord) -> bool:
    """Keras's lookup layers count tokens in a table, and empty it when they have their vocabulary."""
    is_empty = table.shape == (0,) or (table.source.dtype, table.shape) == ("uint8", (len("[]"),))
    return is_empty and bool(_SCRATCH.search(table.name))


def _is_list(tensor: TensorRecord, dtype: str) -> bool:
    is_numbers = tensor.name.endswith((static_state.CONSTANT, static_state.CONTENT))
    return tensor.source.dtype == dtype and len(tensor.shape) == 1 and _is_outside_the_model(tensor) and not is_numbers


def _encoded(tensor: TensorRecord) -> TensorRecord:
    words = [item.decode("utf-8", "surrogateescape") for item in tensor.read()]
    return replace(tensor, source=InMemory(np.frombuffer(json.dumps(words).encode(), np.uint8)))
