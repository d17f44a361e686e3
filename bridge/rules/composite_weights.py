"""Quantized weights and those with LoRA's factors, through rules and into a target that wants them plain."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import isclose, prod
from typing import NamedTuple

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import NARROW_INTEGERS, PART_INFIX, Lora, Quantization
from bridge.core.errors import RuleError
from bridge.core.regions import Shape
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.reads import composite_views, views

_UNKNOWN_SCHEME = (
    "it is quantized, and this checkpoint does not say how its scales apply. Use the file that it was converted "
    "from, a .keras file of the model, or the weights from before they were quantized"
)
_UNKNOWN_SCALE = (
    "LoRA's factors must be merged into it, and this checkpoint does not say by what multiple. "
    "Save the model as a .keras file, in which Keras merges them"
)
Apply = Callable[[CheckpointRecord], CheckpointRecord]


def dequantized(tensor: TensorRecord) -> Source | None:
    """None if the tensor is not quantized, or its real values are unknown."""
    found = tensor.quantization
    if found is None or found.codes is not tensor.source:
        return None
    if found.scheme is None:
        return found.moved
    return composite_views.Dequantized(found.codes, found.parts, found.scheme)


def merged(tensor: TensorRecord) -> Source | None:
    """None if the tensor has no factors, or their sum with it is unknown."""
    found = tensor.lora
    if found is None or found.base is not tensor.source:
        return None
    base = dequantized(tensor) if tensor.quantization else tensor.source
    if base is None or found.scale is None or len(found.factors) != 2:
        return found.moved
    a, b = found.factors
    if len(b.shape) != 2 or a.shape[-1:] != b.shape[:1] or not dtypes.is_inexact(base.dtype):
        return None
    shape = (*a.shape[:-1], b.shape[1])
    if shape != base.shape and not (tensor.quantization and prod(shape) == prod(base.shape)):
        return None
    return composite_views.LoraSum(views.reshaped(base, shape), a, b, found.scale)


def through_rules(checkpoint: CheckpointRecord, apply: Apply) -> CheckpointRecord:
    """Applies rules to the tensors as stored, and to what those stand for. A cast to a float takes the latter."""
    if not any(tensor.quantization or tensor.lora for tensor in checkpoint.tensors):
        return apply(checkpoint)
    try:
        result = apply(checkpoint)
    except RuleError:
        plain = _with_values(checkpoint, dequantized, drops_scales=True)
        if plain is checkpoint:
            raise
        return through_rules(plain, apply)  # the rules may be for shapes that only unpacked values have
    _carry_quantization(checkpoint, result, _moved(checkpoint, dequantized, apply))
    _carry_lora(checkpoint, result, _moved(checkpoint, merged, apply))
    scales_before = _scales(checkpoint.tensors)
    return _without(result, scales_before - _scales(result.tensors))


def _moved(
    checkpoint: CheckpointRecord, values_of: Callable[[TensorRecord], Source | None], apply: Apply
) -> dict[str, Source]:
    """What the rules make of the values that tensors stand for, by name."""
    changed = _with_values(checkpoint, values_of)
    if changed is checkpoint:
        return {}
    try:
        return {tensor.name: tensor.source for tensor in apply(changed).tensors}
    except RuleError:  # they are for the stored shapes or dtypes alone
        return {}


def _carry_quantization(before: CheckpointRecord, after: CheckpointRecord, moved: Mapping[str, Source]) -> None:
    quantized = {tensor.source: tensor for tensor in before.tensors if tensor.quantization}
    for tensor in after.tensors:
        inputs = _made_from(tensor, quantized)
        if not inputs:
            continue
        real = moved.get(tensor.name) if all(map(dequantized, inputs)) else None
        if not dtypes.is_inexact(tensor.source.dtype):
            is_whole = real is not None and dtypes.is_inexact(real.dtype)
            tensor.quantization = Quantization(tensor.source, tuple(_scales(inputs)), moved=real if is_whole else None)
        elif real is None:
            raise RuleError(f"{inputs[0].name} cannot be cast to a float: {_UNKNOWN_SCHEME}")
        else:
            tensor.source = real
            tensor.quantization = None


def _carry_lora(before: CheckpointRecord, after: CheckpointRecord, moved: Mapping[str, Source]) -> None:
    adapted = {tensor.source: tensor for tensor in before.tensors if tensor.lora}
    for tensor in after.tensors:
        if inputs := _made_from(tensor, adapted):
            total = moved.get(tensor.name) if all(map(merged, inputs)) else None
            tensor.lora = Lora(tensor.source, tuple(_factors(inputs)), moved=total)


def _made_from(tensor: TensorRecord, marked: Mapping[Source, TensorRecord]) -> list[TensorRecord]:
    """The marked tensors that rules have changed into this one."""
    if tensor.source in marked:
        return []
    return [marked[source] for source in _sources_under(tensor.source) if source in marked]


def _sources_under(source: Source) -> Iterator[Source]:
    for inner in source.inputs:
        yield inner
        yield from _sources_under(inner)


def _scales(tensors: Sequence[TensorRecord]) -> set[Source]:
    return {part for tensor in tensors if tensor.quantization for part in tensor.quantization.parts}


def _factors(tensors: Sequence[TensorRecord]) -> set[Source]:
    return {factor for tensor in tensors if tensor.lora for factor in tensor.lora.factors}


def _with_values(
    checkpoint: CheckpointRecord, values_of: Callable[[TensorRecord], Source | None], drops_scales: bool = False
) -> CheckpointRecord:
    """The checkpoint itself, if `values_of` gives None for every tensor."""
    changed = {}
    for tensor in checkpoint.tensors:
        if (values := values_of(tensor)) is not None:
            lora = tensor.lora and Lora(values, tensor.lora.factors, moved=merged(tensor))
            changed[tensor] = replace(tensor, source=values, quantization=None, lora=lora, layout=None)
    if not changed:
        return checkpoint
    result = replace(checkpoint, tensors=[changed.get(tensor, tensor) for tensor in checkpoint.tensors])
    return _without(result, _scales(list(changed))) if drops_scales else result


def _without(checkpoint: CheckpointRecord, sources: Collection[Source]) -> CheckpointRecord:
    tensors = [replace(tensor) for tensor in checkpoint.tensors if tensor.source not in sources]
    if len(tensors) == len(checkpoint):
        return checkpoint
    containers = tree.arrange(tensors, checkpoint.path, checkpoint.containers)
    dropped = {tensor.key for tensor in checkpoint.tensors if tensor.source in sources}
    native = checkpoint.native and checkpoint.native.without(dropped)
    return replace(checkpoint, tensors=tensors, containers=containers, native=native)


def as_target_takes_them(source: CheckpointRecord, target: CheckpointRecord) -> CheckpointRecord:
    """For drafting rules: the source with plain weights, if the target has no quantized ones or no factors."""
    result = source
    if not any("lora" in name.lower() for name in target):
        result = _without(_with_values(result, merged, drops_scales=True), _factors(source.tensors))
    if not any(tensor.source.dtype in NARROW_INTEGERS for tensor in target.tensors):
        result = _with_values(result, dequantized, drops_scales=True)
    return result


class Resolved(NamedTuple):
    """A tensor as a target's leaf needs it, or why it cannot be had."""

    tensor: TensorRecord
    problem: str = ""


class Resolver:
    """Dequantizes and merges for one target. `absorbed` has the scales and factors that went into a weight."""

    def __init__(
        self, source: CheckpointRecord, target: CheckpointRecord, placed: Collection[TensorRecord], cast: bool
    ) -> None:
        self.target = target
        self.cast = cast
        parts = _scales(source.tensors) | _factors(source.tensors)
        present = [tensor for tensor in source.tensors if tensor.source in parts]
        self.placed = {tensor.source: tensor.name for tensor in present if tensor in placed}
        self.left = {tensor.source for tensor in present if tensor not in placed}
        self.absorbed: set[Source] = set()

    def resolved(self, tensor: TensorRecord, leaf: TensorRecord) -> Resolved:
        wants_codes = leaf.source.dtype in NARROW_INTEGERS and self._has_scales(leaf)
        if not (tensor.quantization or tensor.lora or wants_codes):
            return Resolved(tensor)
        wants_floats = dtypes.is_inexact(leaf.source.dtype)
        if wants_codes and dtypes.is_inexact(tensor.source.dtype):
            return Resolved(tensor, "the target is quantized. Load into a float model, and quantize that")
        if problem := _against_factors(tensor.lora, leaf.lora):
            return Resolved(tensor, problem)
        scales_used = tensor.quantization.parts if tensor.quantization and wants_floats else ()
        factors_used = tensor.lora.factors if tensor.lora and self.left.issuperset(tensor.lora.factors) else ()
        self.absorbed.update(scales_used, factors_used)
        values: Source | None = tensor.source
        if tensor.quantization and wants_floats:
            if problem := self._against_dequantizing(tensor, scales_used):
                return Resolved(tensor, problem)
            values = dequantized(tensor)
        elif tensor.quantization and leaf.dtype != tensor.dtype and not wants_codes:
            return Resolved(tensor, f"it is quantized as {tensor.signature}. Give the target floats, or that dtype")
        if factors_used and not wants_floats:
            return Resolved(tensor, "LoRA's factors cannot be merged into integers. Give the target LoRA, or floats")
        if factors_used:
            values = merged(tensor)
        if values is None:
            return Resolved(tensor, _UNKNOWN_SCALE)
        if values is tensor.source:
            return Resolved(tensor)
        return _as_leaf(tensor, values, leaf)

    def _has_scales(self, leaf: TensorRecord) -> bool:
        """A live target has not been through the marking that a file has."""
        names = (leaf.name, *leaf.aliases)
        return leaf.quantization is not None or any(f"{name}_scale" in self.target for name in names)

    def _against_dequantizing(self, tensor: TensorRecord, scales: Sequence[Source]) -> str:
        if dequantized(tensor) is None:
            return _UNKNOWN_SCHEME
        if any(PART_INFIX not in self.placed.get(scale, PART_INFIX) for scale in scales):
            return "it is quantized, and the target has both floats for it and its scales. Give it one or the other"
        return "" if self.cast else f"it is quantized as {tensor.signature}   (cast=True dequantizes it)"


def _against_factors(ours: Lora | None, theirs: Lora | None) -> str:
    """A graph holds the multiple in float32, and a configuration in full."""
    if not (ours and ours.scale and theirs and theirs.scale) or isclose(ours.scale, theirs.scale, rel_tol=1e-6):
        return ""
    return f"LoRA's alpha / rank is {theirs.scale:g} in the target, and {ours.scale:g} here. Give the target the same"


def _could_be_packed(stored: Shape, wanted: Shape) -> bool:
    if stored == wanted or len(stored) != len(wanted):
        return False
    return all(have in (want, (want + 1) // 2) for have, want in zip(stored, wanted, strict=True))


def _as_leaf(tensor: TensorRecord, values: Source, leaf: TensorRecord) -> Resolved:
    """Keras packs an EinsumDense kernel as a matrix, and keeps no record of int4 outside a configuration."""
    scheme = tensor.quantization and tensor.quantization.scheme
    if scheme and scheme.packed_axis is not None and len(leaf.shape) > 2 and prod(leaf.shape) == prod(values.shape):
        values = views.reshaped(values, leaf.shape)
    elif scheme and scheme.divides and _could_be_packed(values.shape, leaf.shape):
        return Resolved(tensor, f"its shape is that of packed int4: {_UNKNOWN_SCHEME}")
    return Resolved(replace(tensor, source=values, quantization=None, lora=None, layout=None))
