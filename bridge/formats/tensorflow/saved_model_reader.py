"""A SavedModel as a checkpoint, and as a template: its variables, and the state that its graph holds."""

from __future__ import annotations

import itertools
import re
from contextlib import suppress
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import DamagedError, parsing
from bridge.formats.tensorflow import (
    baked_values,
    bundle,
    graph_file,
    graph_state,
    saved_identities,
    spare_copies,
    tf_files,
    tf_keys,
)
from bridge.formats.tensorflow.baked_values import GraphUses
from bridge.formats.tensorflow.flat_graph import Reach
from bridge.formats.tensorflow.graph_state import ServedGraph
from bridge.storage.location import Location

_HAS_VARIABLES = rb"\x12(\x0bVarHandleOp|\x0aVariableV2|\x08Variable)[\x1a\x22\x2a]"


def _graph_of(folder: Location) -> graph_file.GraphFile:
    entries = folder.names()
    file = next(folder / name for name in tf_files.GRAPHS if name in entries)
    with parsing(file):
        return graph_file.read(file, graph_file.SavedModelDef)


def mentions(folder: Location, operation: str) -> bool:
    with suppress(DamagedError):
        return operation.encode() in _graph_of(folder).outline
    return False


def with_graph(variables: CheckpointRecord, folder: Location) -> CheckpointRecord:
    """A graph that does not parse still leaves the variables to be rescued."""
    try:
        stored = _graph_of(folder)
        with parsing(stored.file):
            spare_copies.mark(variables, stored)
            saved_identities.complete(variables, stored)
            return graph_state.completed(variables, stored)
    except DamagedError as error:
        return replace(variables, left_behind=(*variables.left_behind, f"whatever the graph holds ({error})"))


def without_variables(format: str, folder: Location, naming: Naming) -> CheckpointRecord:
    stored = _graph_of(folder)
    if re.search(_HAS_VARIABLES, stored.outline):
        raise (folder / tf_files.VARIABLES).suffixed(".index").missing()
    with parsing(stored.file):
        return graph_state.completed(tf_keys.from_keys(format, folder.url, {}, None, naming), stored)


def refuse_baked_changes(new: CheckpointRecord, template: Location) -> None:
    prefix = template / tf_files.VARIABLES
    if not prefix.suffixed(".index").is_file():
        return
    stored = _graph_of(template)
    old = bundle.read(prefix, Naming.AUTO)
    values = {tensor.key: tensor.source for tensor in new.tensors}
    changes = {tensor: values[tensor.key] for tensor in old.tensors if tensor.key in values}
    # A training step may read a variable that the signatures have baked in, so those are also looked at alone.
    for meta, reach in itertools.product(stored.message.meta_graphs, (Reach.ALL, Reach.SIGNATURES)):
        with parsing(stored.file):
            served = ServedGraph(stored, meta, old, reach)
            constants = [served.source(op) for op in served.used if op.kind == "Const"]
            uses = GraphUses(
                constants, served.read(), served.trainable(), served.compiled_calls(), served.copied_by_keras()
            )
        baked_values.refuse_changes(f"a copy of {template}", changes, uses)
        baked_values.require_compiled_in(f"a copy of {template}", new.set_aside, uses)
