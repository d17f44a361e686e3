"""Tables, iterators, Python state and registered savers: only TF can save and restore them, so it is asked to."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.sources import InMemory, Source
from bridge.formats.tensorflow import bundle, object_graph
from bridge.formats.tensorflow.object_graph import ObjectNode, Trail
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.storage.paths import locate
from bridge.tf import _private
from bridge.transfer.conversion import convert
from bridge.transfer.public_checkpoint import Checkpoint


class Stateful:
    """The objects hang in a skeleton at their own paths, so TF gives them the keys that they have in the whole."""

    def __init__(self, objects: Mapping[Trail, Any]) -> None:
        self.saved: CheckpointRecord | None = None
        self.savers: dict[int, bytes] = {}
        if not objects:
            return
        root = objects.get((), _private.AutoTrackable())
        for trail, obj in objects.items():
            if not any(trail[:depth] in objects for depth in range(len(trail))) and trail:
                node = root
                for edge in trail[:-1]:
                    if edge not in vars(node):
                        setattr(node, edge, _private.AutoTrackable())
                    node = getattr(node, edge)
                setattr(node, trail[-1], obj)
        self.skeleton = tf.train.Checkpoint(root)
        with tempfile.TemporaryDirectory() as folder:
            try:
                saved = bundle.read(locate(self.skeleton.write(f"{folder}/state")), Naming.KEYS)
            except tf.errors.OpError as error:
                raise BridgeError(f"TF cannot save {', '.join(map('/'.join, objects))}: {error.message}") from error
            tensors = [replace(t, source=InMemory(t.source.read(), t.source.dtype)) for t in saved.tensors]
        self.saved = replace(saved, tensors=tensors)

    def add_to(
        self,
        nodes: Sequence[ObjectNode],
        trails: Sequence[Trail],
        sources: dict[str, Source],
        variables: dict[str, Any],
    ) -> None:
        """Copies what TF recorded for each object onto its node in the whole graph."""
        if self.saved is None:
            return
        tf_keys = tf_keys_of(self.saved)
        graph = (tf_keys and tf_keys.graph) or b""
        theirs = object_graph.parse(graph, "TF's state")
        savers = object_graph.registered_savers(graph)
        for at, trail in enumerate(trails):
            found: int | None = 0 if trail or not at else None
            for edge in trail:
                found = None if found is None else theirs[found].edges.get(edge)
            if found in savers:
                for _, _, key in nodes[at].attributes:  # a variable, but its saver has the say
                    del sources[key], variables[key]
                nodes[at].attributes, self.savers[at] = [], savers[found or 0]
            elif found is not None and not nodes[at].attributes:
                nodes[at].attributes = theirs[found].attributes
        listed = {key for node in nodes for _, _, key in node.attributes}
        for tensor in self.saved.tensors:
            if tensor.key in listed or not tensor.key.endswith(object_graph.ATTRIBUTES + object_graph.VALUE):
                sources.setdefault(tensor.key, tensor.source)

    def restore(self, values: Mapping[str, Source]) -> None:
        """If TF rejects the values half way, everything goes back to what it was."""
        if self.saved is None or not values:
            return
        tensors = [replace(tensor, source=values.get(tensor.key, tensor.source)) for tensor in self.saved.tensors]
        try:
            self._read(replace(self.saved, tensors=tensors))
        except (tf.errors.OpError, ValueError) as error:
            self._read(self.saved)
            raise BridgeError(
                f"TF rejected the state of a table or iterator, and nothing was restored: {error}"
            ) from error

    def _read(self, checkpoint: CheckpointRecord) -> None:
        with tempfile.TemporaryDirectory() as folder:
            convert(Checkpoint(checkpoint), f"{folder}/state", to="tf")
            self.skeleton.read(f"{folder}/state").expect_partial()
