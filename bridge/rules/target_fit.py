"""Pairs a checkpoint's tensors with a target's leaves, and reports every misfit at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.composites import NARROW_INTEGERS
from bridge.core.errors import MismatchError, counted
from bridge.core.identity import ListOrder
from bridge.core.layout import shard_shape
from bridge.core.lazy import np
from bridge.core.report import Report
from bridge.core.sources import Source
from bridge.core.static_state import is_static
from bridge.core.tensor import Kind, Purpose, TensorRecord, reading
from bridge.core.user_warnings import warn
from bridge.keras_model.model_numbers import Sight
from bridge.reads import shard_regions, views
from bridge.rules import (
    composite_weights,
    fixed_leaves,
    fixed_numbers,
    lone_numbers,
    number_models,
    other_architectures,
    selection,
    stale_constants,
)
from bridge.rules.fit_strategies import Candidates, has_only_order
from bridge.rules.number_differences import ARCHITECTURE, Difference, doubt_between
from bridge.rules.number_sides import ModelNumbers

_MOST_HINTS = 20  # looking for the closest name is slow
_OWN_FACTORS = "the target's own factors would be added to the weight: leave LoRA out of it, unless they are fresh"


class Fit(NamedTuple):
    """How loosely a checkpoint may fit its target."""

    partial: bool = False
    cast: bool = False
    resize: bool = False

    def warn_of_no_target(self) -> None:
        if asked := [f"{name}=True" for name in self._fields if getattr(self, name)]:
            warn(f"{' and '.join(asked)} can apply only to a target, and there is none. Pass like=, or leave that out")


@dataclass
class TargetMatch:
    """What a checkpoint gives a target. `values` has each leaf's tensor, already in the leaf's shape and dtype."""

    source: CheckpointRecord
    values: dict[TensorRecord, TensorRecord] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def report(self, verb: str) -> Report:
        return Report(
            f"{verb} {counted(len(self.values), 'tensor')} from {self.source.path}",
            len(self.values),
            sum(tensor.nbytes for tensor in self.values.values()),
            tuple((tensor.origin or tensor.name, leaf.name) for leaf, tensor in self.values.items()),
            tuple(self.missing),
            tuple(self.unused),
            notes=self.source.notes,
        )


def match(source: CheckpointRecord, target: CheckpointRecord, verb: str, fit: Fit) -> TargetMatch:
    for require in source.requirements:
        require(target)
    search = Candidates(source, target)
    found = search.found
    result = TargetMatch(source)
    problems = fixed_leaves.problems(source, found, target.numbers)
    used = search.claimed()
    resolver = composite_weights.Resolver(source, target, used, fit.cast)
    for leaf, tensors in found.items():
        if leaf in search.doubted:
            problems.append((leaf.name, _doubt_about(leaf, tensors)))
        elif len(tensors) > 1:
            both = " and ".join(tensor.name for tensor in tensors)
            problems.append((leaf.name, f'matches both {both}   (rename one with a rule, or try names="paths")'))
        elif tensors and leaf.is_fixed:
            continue
        elif tensors:
            any_shape = is_static(leaf) or (target.native is not None and target.native.takes_any_shape(leaf.key))
            tensor, problem = resolver.resolved(tensors[0], leaf)
            misfits = [problem] if problem else list(_misfits(tensor, leaf, fit, any_shape))
            problems += [(leaf.name, misfit) for misfit in misfits]
            if not misfits:
                result.values[leaf] = _fitted(tensor, leaf, any_shape)
        elif not (leaf.is_for(Purpose.BOOKKEEPING) or is_static(leaf) or search.is_spared(leaf)):
            result.missing.append(leaf.name)
    used.update(tensor for tensor in source.tensors if tensor.source in resolver.absorbed or is_static(tensor))
    used.update(fixed_leaves.held_as_constants((t for t in source.tensors if t not in used), target))
    unused = [tensor for tensor in source.tensors if tensor not in used and not tensor.is_for(Purpose.BOOKKEEPING)]
    result.unused = [tensor.name for tensor in unused]
    uses_all = not any(map(_may_be_in_use, unused))
    if not problems and (source.numbers or target.numbers):
        has_all_weights = uses_all and not result.missing
        fills_variables = any(is_static(leaf) != is_static(tensors[0]) for leaf, tensors in found.items() if tensors)
        for ours, theirs, is_whole in number_models.pairs(target, source, found):
            is_whole |= has_all_weights
            others = _other_numbers(ours, theirs, is_whole and not fit.resize)
            if not (others or fills_variables) and (is_whole or fit.partial):
                others = _lone_numbers(result, ours, theirs, is_whole, fit.partial)
            if is_whole:
                others += _other_architecture(result, ours, theirs, fit.partial)
            problems += others
    problems = problems or stale_constants.problems(source, target, found, result.values, uses_all)
    nothing_matched = all(tensor.is_for(Purpose.BOOKKEEPING) or is_static(tensor) for tensor in used)
    if not fit.partial or nothing_matched:
        way_out = "add a rule"
        if uses_all and not fit.partial:
            way_out = "add a rule, or partial=True"
        if search.is_by_order:
            way_out = f"leaves pair by position, and the file has {len(source)} where the target has {len(found)}"
        elif result.missing and result.unused and (advice := _for_an_export_from_jax(source, target)):
            way_out = advice
        elif has_only_order(source):
            way_out = "this file has no names: load it with bridge.jax.load(like=model), or name its leaves with rules"
        for position, name in enumerate(result.missing):
            hint = hint_closest(name, result.unused or list(source)) if position < _MOST_HINTS else ""
            advice = _OWN_FACTORS if "lora" in name.lower() and "partial" in way_out else way_out
            problems.append((name, f"not in the checkpoint{hint}   ({advice})"))
        for tensor in unused:
            hint = (
                "build the optimizer first, or optimizer=False"
                if tensor.is_for(Purpose.SLOT, Purpose.OPTIMIZER)
                else way_out
            )
            problems.append((tensor.name, f"not in the target   ({hint})"))
    if problems:
        cause = "nothing matched" if nothing_matched else counted(len(problems), "problem")
        raise MismatchError(f"{source.path} does not fit the target: {cause}, nothing was {verb}", problems)
    return result


def _for_an_export_from_jax(source: CheckpointRecord, target: CheckpointRecord) -> str:
    """Keras's lists its frozen weights apart."""
    identities = [tensor.identity for side in (source, target) for tensor in side.tensors if tensor.identity]
    if not any(identity.listed is ListOrder.TRAINED_FIRST for identity in identities):
        return ""
    if any(identity.is_frozen is None for identity in identities):
        return "this file and an export from JAX share no order: go by way of the live model, or add a rule"
    is_any_frozen = any(identity.is_frozen for identity in identities)
    return "freeze the same layers as in the export from JAX, or add a rule" if is_any_frozen else ""


def _other_numbers(ours: ModelNumbers, theirs: ModelNumbers, is_one_model: bool) -> list[tuple[str, str]]:
    differences = fixed_numbers.conflicts(ours, theirs, is_one_model)
    rivals = () if differences or (is_one_model and theirs.is_whole) else fixed_numbers.rivals(ours, theirs)
    doubts = [(number.label, doubt_between(rival.label)) for number, rival in rivals]
    return list(dict.fromkeys(doubts or ((other.owner, other.refusal()) for other in differences)))


def _lone_numbers(
    result: TargetMatch, ours: ModelNumbers, theirs: ModelNumbers, is_whole: bool, partial: bool
) -> list[tuple[str, str]]:
    differences = lone_numbers.unanswered(ours, theirs)
    folded = [alone for alone in differences if alone.ours and lone_numbers.could_be_folded(alone.ours)]
    if is_whole and theirs.may_have_folded and folded:
        return list(dict.fromkeys((alone.owner, alone.refusal_of_a_folded_step()) for alone in folded))
    is_just_absent = is_whole and Sight.COMPILED in (ours.sight, theirs.sight)  # as another number is, in such a call
    if partial and not is_just_absent:
        return _reported(result, differences)
    return list(dict.fromkeys((alone.owner, alone.refusal()) for alone in differences))


def _other_architecture(
    result: TargetMatch, ours: ModelNumbers, theirs: ModelNumbers, partial: bool
) -> list[tuple[str, str]]:
    differences = other_architectures.differences(ours, theirs, other_architectures.is_of_keras_2(result.source))
    if not differences or selection.is_waived(result.source, ARCHITECTURE):
        return []
    if partial and all(None in difference for difference in differences):
        return _reported(result, differences)
    return [(difference.owner, difference.refusal()) for difference in differences]


def _reported(result: TargetMatch, differences: list[Difference]) -> list[tuple[str, str]]:
    """What only one side has is like a weight that only one has, so `partial` lets it be and reports it."""
    result.missing += dict.fromkeys(alone.name for alone in differences if alone.ours)
    result.unused += dict.fromkeys(alone.name for alone in differences if alone.theirs)
    return []


def _may_be_in_use(tensor: TensorRecord) -> bool:
    """Whether the model's outputs could change if this were left behind."""
    is_counter = not tensor.shape and not dtypes.is_inexact(tensor.source.dtype)
    return tensor.role is None and tensor.kind is Kind.ARRAY and not is_counter


def candidates(source: CheckpointRecord, target: CheckpointRecord) -> dict[TensorRecord, list[TensorRecord]]:
    return Candidates(source, target).found


def _doubt_about(leaf: TensorRecord, tensors: list[TensorRecord]) -> str:
    names = sorted(tensor.name for tensor in tensors)
    found = f"matches both {' and '.join(names[:2])}" if len(names) > 1 else f"may not be {names[0]}"
    way_out = "use the model as it was built, draft rules from a trace of the export, or rename with a rule"
    if not any(tensor.identity and tensor.identity.read_as is not None for tensor in (leaf, *tensors)):
        way_out = "use the model as it was built, or rename with a rule"
    return f"{found}: neither names nor positions settle it   ({way_out})"


def _misfits(tensor: TensorRecord, leaf: TensorRecord, fit: Fit, any_shape: bool) -> Iterator[str]:
    def misfit(way_out: str) -> str:
        return f"target {leaf.signature}, checkpoint {tensor.signature}   ({way_out})"

    have = tensor.source.dtype
    want = _wanted_dtype(tensor, leaf)
    if have == dtypes.UNKNOWN:
        with reading(tensor.name):
            tensor.source.check_size()  # raises why it cannot be read, which no cast would mend
    if tensor.kind is Kind.PRNG_KEY and leaf.kind is Kind.PRNG_KEY and tensor.key_impl != leaf.key_impl:
        impls = f"target key:{leaf.key_impl}, checkpoint key:{tensor.key_impl}"
        yield f"{impls}   (make the target's key with the same impl)"
    elif len(tensor.shape) != len(leaf.shape) and not any_shape:
        yield misfit(
            "unreplicate=True drops a pmap axis" if tensor.shape[1:] == leaf.shape else "reshape it with a rule"
        )
    elif tensor.shape != leaf.shape and not (fit.resize or any_shape):
        yield misfit("resize=True crops or pads, and exclude= leaves it out")
    if have == want:
        return
    limits = dtypes.integer_range(want)
    if have in dtypes.OPAQUE or want in dtypes.OPAQUE:
        yield misfit("strings and variants cannot be cast")
    elif tensor.kind is Kind.SCALAR and have == "float64" and "float" in want and _holds_exactly(want, tensor):
        return
    elif not fit.cast and tensor.shape and have in NARROW_INTEGERS and limits is None:
        yield misfit("it may be quantized, and no scale is known for it; a rule can cast it and scale it")
    elif not fit.cast and dtypes.is_inexact(have) and tensor.shape and not dtypes.is_inexact(want):
        yield misfit("a cast would cut off the fractions; give the target floats")
    elif not fit.cast and "complex" in have and "complex" not in want:
        yield misfit("a cast would drop the imaginary parts; give the target complex numbers")
    elif not fit.cast and (limits is None or dtypes.integer_range(have) is None):
        yield misfit("cast=True converts")
    elif not fit.cast and limits is not None and not _fits(tensor, limits):
        yield misfit(f"a value does not fit {want}; widen the target")


def _wanted_dtype(tensor: TensorRecord, leaf: TensorRecord) -> str:
    """A Python float holds a float of any width, and a quantized type is the integer that it looks like."""
    have, want = tensor.source.dtype, leaf.source.dtype
    if leaf.kind is Kind.SCALAR and want == "float64" and "float" in have:
        return have
    return have if dtypes.QUANTIZED.get(have, have) == dtypes.QUANTIZED.get(want, want) else want


def _holds_exactly(dtype: str, number: TensorRecord) -> bool:
    """A Python float has no width of its own, so it fits any that keeps its value."""
    shard_regions.require_values([number.source])
    value = number.read()
    with np.errstate(over="ignore"):
        return bool(value.astype(dtypes.to_numpy(dtype)).astype(value.dtype) == value)


def _fits(tensor: TensorRecord, limits: range) -> bool:
    source = tensor.source
    shard_regions.require_values([source])
    with reading(tensor.name):
        for block in source.scan(source.blocks()):
            values = block.view(tensor.dtype)
            if int(values.min()) not in limits or int(values.max()) not in limits:
                return False
    return True


def _fitted(tensor: TensorRecord, leaf: TensorRecord, any_shape: bool) -> TensorRecord:
    source: Source = tensor.source
    if source.shape != leaf.shape and not any_shape:
        source = views.Resized(source, leaf.shape)
    if source.dtype != leaf.source.dtype:
        source = views.Converted(source, leaf.source.dtype)
    if source is tensor.source:
        return tensor
    still_fits = tensor.layout is not None and shard_shape(tensor.layout, source.shape) is not None
    return replace(tensor, source=source, layout=tensor.layout if still_fits else None)


def into_template(found: TargetMatch, template: CheckpointRecord) -> CheckpointRecord:
    """The template's keys and graph over the matched values. What did not match keeps the template's own."""
    tensors = []
    for leaf in template.tensors:
        if leaf.is_fixed:
            continue  # it comes with the copy of the template
        if value := found.values.get(leaf):
            layout = value.layout or leaf.layout
            tensors.append(replace(leaf, source=value.source, origin=value.origin or value.name, layout=layout))
        else:
            tensors.append(replace(leaf, origin="(the template)"))
    footprint = found.source.footprint + template.footprint
    filled = replace(template, path=found.source.path, tensors=tensors, footprint=footprint)
    filled.notes, filled.strays = found.source.notes, found.source.strays
    filled.metadata, filled.left_behind = found.source.metadata, found.source.left_behind
    return filled
