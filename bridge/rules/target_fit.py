"""Pairs a checkpoint's tensors with a target's leaves, and reports every misfit at once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.composites import NARROW_INTEGERS
from bridge.core.errors import MismatchError, counted
from bridge.core.layout import shard_shape
from bridge.core.report import Report
from bridge.core.sources import Source
from bridge.core.static_state import is_static
from bridge.core.tensor import Kind, Purpose, TensorRecord, reading
from bridge.core.user_warnings import warn
from bridge.reads import shard_regions, views
from bridge.rules import composite_weights, fixed_leaves, layer_numbers, positions

# Positions in an optimizer's lists shift with frozen layers, EMA and schedules, so they are a last resort.
POSITIONAL = re.compile(r"(^|/)(_variables|_trainable_variables)/\d+($|/\.ATTRIBUTES)")
_MOST_HINTS = 20  # looking for the closest name is slow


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
    layer_numbers.heed_caveats(source.notes, target)
    for require in source.requirements:
        require(target)
    found = candidates(source, target)
    result = TargetMatch(source)
    problems = fixed_leaves.problems(source, found)
    used = {tensor for tensors in found.values() for tensor in tensors}
    resolver = composite_weights.Resolver(source, target, used, fit.cast)
    for leaf, tensors in found.items():
        if len(tensors) > 1:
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
        elif not (leaf.is_for(Purpose.BOOKKEEPING) or is_static(leaf) or source.spares(leaf)):
            result.missing.append(leaf.name)
    used.update(tensor for tensor in source.tensors if tensor.source in resolver.absorbed or is_static(tensor))
    unused = [tensor for tensor in source.tensors if tensor not in used and not tensor.is_for(Purpose.BOOKKEEPING)]
    result.unused = [tensor.name for tensor in unused]
    nothing_matched = all(tensor.is_for(Purpose.BOOKKEEPING) or is_static(tensor) for tensor in used)
    if not fit.partial or nothing_matched:
        way_out = "add a rule"
        if not fit.partial and not any(map(_may_be_in_use, unused)):
            way_out = "add a rule, or partial=True"
        if positions.apply(source, target):
            way_out = f"leaves pair by position, and the file has {len(source)} where the target has {len(found)}"
        elif positions.are_all_it_has(source):
            way_out = positions.HINT
        for position, name in enumerate(result.missing):
            hint = hint_closest(name, result.unused or list(source)) if position < _MOST_HINTS else ""
            problems.append((name, f"not in the checkpoint{hint}   ({way_out})"))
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


def _may_be_in_use(tensor: TensorRecord) -> bool:
    """Whether the model's outputs could change if this were left behind."""
    is_counter = not tensor.shape and not dtypes.is_inexact(tensor.source.dtype)
    return tensor.role is None and tensor.kind is Kind.ARRAY and not is_counter


def candidates(source: CheckpointRecord, target: CheckpointRecord) -> dict[TensorRecord, list[TensorRecord]]:
    if positions.apply(source, target):
        return positions.paired(source, target)
    found = {leaf: _by_names(source, leaf, _firm_names(leaf)) for leaf in target.tensors}
    moved = layer_numbers.moved_layers(source, target)
    for leaf in found if moved else ():
        layer, _, rest = (leaf.role.variable if leaf.role else leaf.name).partition("/")
        if layer in moved:
            found[leaf] = [] if leaf.role else list(source.candidates(f"{moved[layer]}/{rest}"))
    claimed = {tensor for tensors in found.values() for tensor in tensors}
    for leaf, tensors in found.items():
        if not tensors and not leaf.is_for(Purpose.SLOT):
            by_position = _by_names(source, leaf, [leaf.name, leaf.key, *leaf.aliases])
            tensors += [tensor for tensor in by_position if tensor not in claimed and not tensor.is_for(Purpose.SLOT)]
    slots: dict[tuple[str, str], list[TensorRecord]] = {}
    for tensor in source.tensors:
        if tensor.role and tensor.is_for(Purpose.SLOT) and tensor not in claimed:
            slots.setdefault((tensor.role.slot, tensor.role.variable), []).append(tensor)
    for leaf, tensors in found.items() if slots else ():
        if not tensors and leaf.role and leaf.role.variable in target.by_name:
            for variable in found[target[leaf.role.variable]]:  # a slot goes where its variable went
                of_variable = slots.get((leaf.role.slot, variable.name), [])
                tensors += [t for t in of_variable if t.role and t.role.optimizer in (leaf.role.optimizer, "optimizer")]
    return found


def _firm_names(leaf: TensorRecord) -> list[str]:
    others = [name for name in (leaf.key, *leaf.aliases) if name and not POSITIONAL.search(name)]
    if leaf.role and leaf.is_for(Purpose.SLOT):
        others = [name for name in others if f"/{leaf.role.slot}/" in name]
    return [leaf.name, *others]


def _by_names(source: CheckpointRecord, leaf: TensorRecord, names: list[str]) -> list[TensorRecord]:
    if source.native is None and leaf.name in source.by_name and not leaf.aliases:
        return [source[leaf.name]]  # a tree has one name for each leaf; its keys are only where Orbax filed them
    for suffix in ("", "/value"):  # Orbax saves an NNX variable one level down
        if found := list(dict.fromkeys(tensor for name in names for tensor in source.candidates(name + suffix))):
            return found
    return []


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
        yield misfit("resize=True crops or pads")
    if have == want:
        return
    limits = dtypes.integer_range(want)
    if have in dtypes.OPAQUE or want in dtypes.OPAQUE:
        yield misfit("strings and variants cannot be cast")
    elif not fit.cast and tensor.shape and have in NARROW_INTEGERS and limits is None:
        yield misfit("it may be quantized, and no scale is known for it; a rule can cast it and scale it")
    elif not fit.cast and dtypes.is_inexact(have) and tensor.shape and not dtypes.is_inexact(want):
        yield misfit("a cast would cut off the fractions; give the target floats")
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
