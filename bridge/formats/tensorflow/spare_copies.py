"""Keras exports each mirrored or autocast variable twice. No function reads the copy in `_all_variables`."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.formats.tensorflow.graph_file import GraphFile
from bridge.formats.tensorflow.tf_keys import tf_keys_of, variable_under


def mark(checkpoint: CheckpointRecord, stored: GraphFile) -> None:
    """So that no target needs a place for them, and no source a value."""
    if not (copies := _originals(checkpoint)):
        return
    functions = (f for meta in stored.message.meta_graphs for f in meta.object_graph_def.concrete_functions)
    read = {variable_under(checkpoint, number) for f in functions for number in f.value.bound_inputs}
    for copy in copies:
        if copy.key not in read:
            copy.role = Role(Purpose.BOOKKEEPING)
            copy.identity = None


def renewed(checkpoint: CheckpointRecord) -> CheckpointRecord:
    """With their variables' values, so that a template leaves none of its own behind."""
    spare = {copy: found for copy, found in _originals(checkpoint).items() if copy.is_for(Purpose.BOOKKEEPING)}
    new = {copy: replace(copy, source=found[0].source) for copy, found in spare.items() if len(found) == 1}
    return replace(checkpoint, tensors=[new.get(tensor, tensor) for tensor in checkpoint.tensors])


def _originals(checkpoint: CheckpointRecord) -> dict[TensorRecord, list[TensorRecord]]:
    """For each such copy, the variables of its name and shape."""
    keys = tf_keys_of(checkpoint)
    copies = [tensor for tensor in checkpoint.tensors if tensor.key.startswith("_all_variables/")]
    if not (keys and copies):
        return {}

    def likeness(tensor: TensorRecord) -> tuple[str, str]:
        return re.sub(r"/replica_\d+$", "", keys.variable_names.get(tensor.key, "")), tensor.signature

    listed = defaultdict(list)
    for tensor in checkpoint.tensors:
        if tensor.key.startswith("variables/"):
            listed[likeness(tensor)].append(tensor)
    return {copy: listed[likeness(copy)] for copy in copies if likeness(copy) in listed}
