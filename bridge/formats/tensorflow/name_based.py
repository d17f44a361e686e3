"""`to="tf1"`: a bundle with no object graph, whose keys are the tensors' names, as TF1's Saver writes."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import MismatchError
from bridge.formats.protocol import WrittenFormat
from bridge.formats.tensorflow.tf_formats import Bundle
from bridge.formats.tensorflow.tf_keys import TfKeys, is_name_based
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.writer_protocol import Order, Writer

_UNWRITABLE = re.compile("^\0|[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes of a key


class NameBasedBundle(Bundle):
    """A bundle whose keys are the tensors' names."""

    name, title = "tf1", "TF name-based"

    def sniff_prefix(self, prefix: Location) -> bool:
        return False  # once written, it is a bundle like any other

    def is_variant_of(self, template: CheckpointRecord, written: WrittenFormat) -> bool:
        return written.name == Bundle.name and is_name_based(template)

    def plan(self, checkpoint: CheckpointRecord, order: Order) -> Writer:
        return super().plan(checkpoint if is_name_based(checkpoint) else _keyed_by_names(checkpoint), order)


def _keyed_by_names(checkpoint: CheckpointRecord) -> CheckpointRecord:
    from bridge.formats.tensorflow import object_graph

    reserved = [name for name in checkpoint if name in ("", object_graph.KEY) or _UNWRITABLE.search(name)]
    if reserved:
        problems = [(name, "TF reserves this name, or it is not UTF-8; rename it with a rule") for name in reserved]
        raise MismatchError(f"{checkpoint.path} cannot be written for TF", problems)
    tensors = [replace(tensor, key=tensor.name) for tensor in checkpoint.tensors]
    return replace(checkpoint, tensors=tensors, native=TfKeys(graph=None, names_follow=False))
