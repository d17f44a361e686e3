"""What a checkpoint keeps of TF while its tensors have TF's keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord, Naming, renamed
from bridge.core.errors import Malformed, parsing
from bridge.core.sources import Source
from bridge.core.tensor import Purpose
from bridge.keras_model.layer_positions import LIST_POSITION

if TYPE_CHECKING:
    from bridge.formats.tensorflow.object_graph import ObjectNode


@dataclass(frozen=True)
class TfKeys:
    """The store holds one of these too, and should not pay for protobuf, so that is imported where it is used."""

    graph: bytes | None  # the object graph; a name-based file has none
    names_follow: bool  # names and nesting follow from keys and graph, so a TF file need not record them

    def key_at(self, path: str) -> str | None:
        """A cycle gives a variable endless paths."""
        if not self.nodes:
            return None
        node = self.nodes[0]
        for edge in path.split("/"):
            if edge not in node.edges:
                return None
            node = self.nodes[node.edges[edge]]
        return node.value_key

    @cached_property
    def variable_names(self) -> dict[str, str]:
        """What TF called the variable under each key."""
        return {key: name for node in self.nodes for _, name, key in node.attributes}

    def without(self, keys: Collection[str]) -> TfKeys:
        from bridge.formats.tensorflow import object_graph

        return self if self.graph is None else replace(self, graph=object_graph.without(self.graph, keys))

    def takes_any_shape(self, key: str) -> bool:
        return self.graph is not None and not key.endswith("/VARIABLE_VALUE")

    def named(self, checkpoint: CheckpointRecord, naming: Naming) -> CheckpointRecord:
        if not self.names_follow:
            return checkpoint
        before = {tensor.key: tensor for tensor in checkpoint.tensors}
        with parsing(checkpoint.path):
            sources = {key: tensor.source for key, tensor in before.items()}
            again = from_keys(checkpoint.format, checkpoint.path, sources, self.graph, naming)
        for tensor in again.tensors:
            tensor.layout = before[tensor.key].layout
            tensor.role = before[tensor.key].role if before[tensor.key].is_for(Purpose.BOOKKEEPING) else tensor.role
            tensor.identity = before[tensor.key].identity
            tensor.quantization = before[tensor.key].quantization
            tensor.is_fixed = before[tensor.key].is_fixed
            tensor.lora = before[tensor.key].lora
        return replace(checkpoint, tensors=again.tensors, containers=again.containers, naming=naming)

    @cached_property
    def nodes(self) -> list[ObjectNode]:
        from bridge.formats.tensorflow import object_graph

        try:
            return object_graph.parse(self.graph or b"", "the object graph")
        except Malformed:
            return []


def tf_keys_of(checkpoint: CheckpointRecord) -> TfKeys | None:
    return checkpoint.native if isinstance(checkpoint.native, TfKeys) else None


def objects_of(checkpoint: CheckpointRecord) -> list[ObjectNode]:
    """The nodes of its object graph, which a SavedModel numbers alike. Empty if it has none."""
    keys = tf_keys_of(checkpoint)
    return keys.nodes if keys else []


def variable_under(checkpoint: CheckpointRecord, number: int) -> str | None:
    """The key of the value of the object that has this number."""
    objects = objects_of(checkpoint)
    return objects[number].value_key if 0 <= number < len(objects) else None


def is_name_based(checkpoint: CheckpointRecord) -> bool:
    keys = tf_keys_of(checkpoint)
    return keys is not None and keys.graph is None


def attach(checkpoint: CheckpointRecord, graph: bytes | None, names_follow: bool) -> None:
    """Gives a described checkpoint its keys. One of release 0.2.0 has no identities, and gets the graph's."""
    checkpoint.native = TfKeys(graph, names_follow)
    identities = [tensor.identity for tensor in checkpoint.tensors if tensor.identity]
    has_positions = any(identity.path or identity.layers for identity in identities)
    if graph and names_follow and checkpoint.convention == "keras" and not has_positions:
        sources = {tensor.key: tensor.source for tensor in checkpoint.tensors}
        again = from_keys(checkpoint.format, checkpoint.path, sources, graph, Naming.AUTO)
        for tensor, named in zip(checkpoint.tensors, again.tensors, strict=True):
            tensor.identity = named.identity


def from_keys(
    format: str, where: str, sources: Mapping[str, Source], graph: bytes | None, naming: Naming
) -> CheckpointRecord:
    """A checkpoint of TF's entries, named by its object graph or, if it has none, by its keys."""
    from bridge.formats.tensorflow.tensor_names import named_tensors

    tensors, is_keras = named_tensors(sources, graph, where, use_variable_names=naming is not Naming.PATHS)
    found = CheckpointRecord(format, where, tensors, native=TfKeys(graph, names_follow=True))
    found.convention = "keras" if is_keras else ""
    found.list_positions = LIST_POSITION
    if naming is Naming.KEYS:
        return renamed(found, naming)
    found.containers = tree.arrange(tensors, where)
    found.naming = naming
    return found
