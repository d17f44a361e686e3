"""Pairs the weights of a model that was exported from JAX, whose one compiled call shows nothing of its layers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import saved_model_reader
from bridge.formats.tensorflow.flat_graph import COMPILED_CALL
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.keras_model import call_order
from bridge.migration.correspondence import Correspondence, TensorNames
from bridge.migration.sides import Side, parent
from bridge.migration.trace.operations import OpaqueOp
from bridge.migration.trace.program import Program
from bridge.migration.trace.traces import Traced
from bridge.rules import weight_pairs
from bridge.rules.known_weights import weights_of
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.storage.paths import locate

_GUESS = "paired by order and shape, since the exported call does not show its layers"
_IN_FLAX = {
    "gamma": "scale",
    "moving_mean": "mean",
    "moving_variance": "var",
    "embeddings": "embedding",
}
Signature = Callable[[TensorRecord, CheckpointRecord], Hashable]


class Export(NamedTuple):
    """Which sides of a draft are such exports, and the order in which a traced other side uses its weights."""

    is_source: bool
    is_target: bool
    first_uses: Sequence[str] = ()


def among(source: CheckpointRecord, target: CheckpointRecord, old: Traced | None, new: Traced | None) -> Export | None:
    is_source = _is_export(source, old)
    is_target = _is_export(target, new)
    if not (is_source or is_target):
        return None
    other = new if is_source else old
    nodes = sorted(other.graph.nodes, key=lambda node: node.calls[0].result) if other else []
    return Export(is_source, is_target, list(dict.fromkeys(node.place.tensor for node in nodes)))


def has_one(program: Program) -> bool:
    return any(isinstance(op, OpaqueOp) and op.name == COMPILED_CALL for op in program.ops)


def _is_export(state: CheckpointRecord, traced: Traced | None) -> bool:
    if traced is not None:
        return has_one(traced.program)
    return state.format == "saved_model" and saved_model_reader.mentions(locate(state.path), COMPILED_CALL)


def correspondence(export: Export | None, source: Side, target: Side, earlier: Correspondence) -> Correspondence:
    """Empty unless the weights that are left have the same shapes on both sides, and some have only a number."""
    found = Correspondence()
    if export is None:
        return found
    ours = [tensor for tensor in source.weights if tensor.name not in earlier.sent]
    theirs = [tensor for tensor in target.weights if tensor.name not in earlier.filled]
    if not any(tensor.name.rpartition("/")[2].isdecimal() for tensor in (*ours, *theirs)):
        return found
    ours = _in_order(ours, source, target, export.is_source, export.first_uses)
    theirs = _in_order(theirs, target, source, export.is_target, export.first_uses)
    pairs = known = _by_identities(ours, theirs, source.checkpoint, target.checkpoint)
    for signature in (_shape_and_word, _shape):
        pairs = pairs or _paired(ours, theirs, source.checkpoint, target.checkpoint, signature)
    for one, other in pairs:
        found.settle([one], [other], RuleRecord((literal(one),), (literal(other),)))
        if not known:
            found.assume(_GUESS, f"{one} = {other}", about=TensorNames([one], [other]))
    return found


def _by_identities(
    ours: Sequence[TensorRecord], theirs: Sequence[TensorRecord], source: CheckpointRecord, target: CheckpointRecord
) -> list[tuple[str, str]]:
    """As a restore would pair a Keras model with its own export, if that settles all of them."""
    found = weight_pairs.paired(weights_of(source), weights_of(target)).pairs
    partners = {one.name: other.name for one, other in found if one.shape == other.shape}
    pairs = [(tensor.name, partners.get(tensor.name, "")) for tensor in ours]
    return pairs if sorted(other for _, other in pairs) == sorted(tensor.name for tensor in theirs) else []


def _in_order(
    weights: Sequence[TensorRecord], side: Side, other: Side, is_export: bool, first_uses: Sequence[str]
) -> list[TensorRecord]:
    """jax2tf lists a tree's leaves. Keras's like weights go as its call reads them, which is how a port does."""
    if is_export:
        listed = sorted(weights, key=lambda tensor: re.sub(r"(?<=/)\d+(?=/)", lambda n: n[0].zfill(9), tensor.key))
        if side.checkpoint.convention != "keras":
            return listed
        like: dict[Hashable, list[TensorRecord]] = defaultdict(list)
        for tensor in listed:
            like[_shape_and_word(tensor, side.checkpoint)].append(tensor)
        as_read = {kind: iter(call_order.as_read(tensors) or tensors) for kind, tensors in like.items()}
        return [next(as_read[_shape_and_word(tensor, side.checkpoint)]) for tensor in listed]
    if other.checkpoint.convention == "keras" and side.checkpoint.convention != "keras":
        position = {name: number for number, name in enumerate(first_uses)}
        return sorted(weights, key=lambda tensor: position.get(tensor.name, len(position)))
    if side.checkpoint.convention == "keras":  # whose files have a layer's two directions in the alphabet's order
        return sorted(weights, key=lambda t: (t.identity.layers[:1] if t.identity else (), "backward" in t.name))
    return list(weights)


def _paired(
    ours: Sequence[TensorRecord],
    theirs: Sequence[TensorRecord],
    source: CheckpointRecord,
    target: CheckpointRecord,
    signature: Signature,
) -> list[tuple[str, str]]:
    """The first of each signature with the first, and so on."""
    waiting: dict[Hashable, list[str]] = defaultdict(list)
    for tensor in reversed(theirs):
        waiting[signature(tensor, target)].append(tensor.name)
    if Counter(signature(tensor, source) for tensor in ours) != {key: len(names) for key, names in waiting.items()}:
        return []
    return [(tensor.name, waiting[signature(tensor, source)].pop()) for tensor in ours]


def _shape(tensor: TensorRecord, checkpoint: CheckpointRecord) -> Hashable:
    return tensor.shape


def _shape_and_word(tensor: TensorRecord, checkpoint: CheckpointRecord) -> Hashable:
    """Keras's export calls each variable `kernel` or `gamma`, and lists the untrained ones last."""
    keys = tf_keys_of(checkpoint)
    name = (keys and keys.variable_names.get(tensor.key)) or tensor.name.removesuffix("/value")
    word = re.split(r"[./]", name)[-1]
    if word == "bias" and f"{parent(tensor.name)}/scale" in checkpoint:
        word = "beta"  # a norm's
    return tensor.shape, _IN_FLAX.get(word, word)
