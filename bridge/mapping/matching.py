"""Pairs a checkpoint's tensors with a target's leaves, and reports every misfit at once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bridge.core import dtypes, views
from bridge.core.checkpoint import Checkpoint, closest
from bridge.core.errors import MismatchError, counted
from bridge.core.layout import shard_shape
from bridge.core.report import Report
from bridge.core.sources import Source
from bridge.core.tensor import Tensor, reading

# Positions in an optimizer's lists shift with frozen layers, EMA and schedules, so they are a last resort.
POSITIONAL = re.compile(r"(^|/)(_variables|_trainable_variables)/\d+($|/\.ATTRIBUTES)")
_MOST_HINTS = 20  # looking for the closest name is slow


@dataclass
class Match:
    """`values` maps a target's leaf to its tensor, already in the leaf's shape and dtype."""

    source: Checkpoint
    values: dict[Tensor, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def report(self, verb: str) -> Report:
        return Report(
            f"{verb} {counted(len(self.values), 'tensor')} from {self.source.path}",
            len(self.values),
            sum(tensor.nbytes for tensor in self.values.values()),
            tuple((tensor._origin or tensor.name, leaf.name) for leaf, tensor in self.values.items()),
            tuple(self.missing),
            tuple(self.unused),
            notes=self.source._notes,
        )


def match(source: Checkpoint, target: Checkpoint, verb: str, *, partial: bool, cast: bool, resize: bool) -> Match:
    found = candidates(source, target)
    result = Match(source)
    problems = []
    for leaf, tensors in found.items():
        if len(tensors) > 1:
            both = " and ".join(tensor.name for tensor in tensors)
            problems.append((leaf.name, f'matches both {both}   (rename one with a rule, or try names="paths")'))
        elif tensors:
            any_shape = bool(target._tf_graph) and not leaf.key.endswith("/VARIABLE_VALUE")  # a table can grow
            misfits = list(_misfits(tensors[0], leaf, cast, resize, any_shape))
            problems += [(leaf.name, misfit) for misfit in misfits]
            if not misfits:
                result.values[leaf] = _fitted(tensors[0], leaf, any_shape)
        elif not (leaf._is("bookkeeping") or source._target_only(leaf)):
            result.missing.append(leaf.name)
    used = {tensor for tensors in found.values() for tensor in tensors}
    unused = [tensor for tensor in source._tensors if tensor not in used and not tensor._is("bookkeeping")]
    result.unused = [tensor.name for tensor in unused]
    nothing_matched = all(tensor._is("bookkeeping") for tensor in used)
    if not partial or nothing_matched:
        way_out = "add a rule" if partial else "add a rule, or partial=True"
        for position, name in enumerate(result.missing):
            near = closest(name, result.unused or list(source)) if position < _MOST_HINTS else None
            problems.append((name, f"not in the checkpoint{f'; closest: {near}' if near else ''}   ({way_out})"))
        for tensor in unused:
            hint = "build the optimizer first, or optimizer=False" if tensor._is("slot", "optimizer") else way_out
            problems.append((tensor.name, f"not in the target   ({hint})"))
    if problems:
        cause = "nothing matched" if nothing_matched else counted(len(problems), "problem")
        raise MismatchError(f"{source.path} does not fit the target: {cause}, nothing was {verb}", problems)
    return result


def candidates(source: Checkpoint, target: Checkpoint) -> dict[Tensor, list[Tensor]]:
    found = {leaf: _by_names(source, leaf, _firm_names(leaf)) for leaf in target._tensors}
    claimed = {tensor for tensors in found.values() for tensor in tensors}
    for leaf, tensors in found.items():
        if not tensors and not leaf._is("slot"):
            by_position = _by_names(source, leaf, [leaf.name, leaf.key, *leaf.aliases])
            tensors += [tensor for tensor in by_position if tensor not in claimed and not tensor._is("slot")]
    slots: dict[tuple[str, str], list[Tensor]] = {}
    for tensor in source._tensors:
        if tensor._role and tensor._is("slot") and tensor not in claimed:
            slots.setdefault((tensor._role.slot, tensor._role.variable), []).append(tensor)
    for leaf, tensors in found.items() if slots else ():
        if not tensors and leaf._role and leaf._role.variable in target._by_name:
            for variable in found[target[leaf._role.variable]]:  # a slot goes where its variable went
                of_variable = slots.get((leaf._role.slot, variable.name), [])
                tensors += [
                    t for t in of_variable if t._role and t._role.optimizer in (leaf._role.optimizer, "optimizer")
                ]
    return found


def _firm_names(leaf: Tensor) -> list[str]:
    others = [name for name in (leaf.key, *leaf.aliases) if name and not POSITIONAL.search(name)]
    if leaf._role and leaf._is("slot"):
        others = [name for name in others if f"/{leaf._role.slot}/" in name]
    return [leaf.name, *others]


def _by_names(source: Checkpoint, leaf: Tensor, names: list[str]) -> list[Tensor]:
    if source._tf_graph is None and leaf.name in source._by_name and not leaf.aliases:
        return [source[leaf.name]]  # a tree has one name for each leaf; its keys are only where Orbax filed them
    for suffix in ("", "/value"):  # Orbax saves an NNX variable one level down
        if found := list(dict.fromkeys(tensor for name in names for tensor in source._candidates(name + suffix))):
            return found
    return []


def _misfits(tensor: Tensor, leaf: Tensor, cast: bool, resize: bool, any_shape: bool) -> Iterator[str]:
    def misfit(way_out: str) -> str:
        return f"target {leaf._signature}, checkpoint {tensor._signature}   ({way_out})"

    have, want = tensor._source.dtype, _wanted_dtype(tensor, leaf)
    if tensor._kind.startswith("key:") and leaf._kind.startswith("key:") and tensor._kind != leaf._kind:
        yield f"target {leaf._kind}, checkpoint {tensor._kind}   (make the target's key with the same impl)"
    elif len(tensor.shape) != len(leaf.shape) and not any_shape:
        yield misfit(
            "unreplicate=True drops a pmap axis" if tensor.shape[1:] == leaf.shape else "reshape it with a rule"
        )
    elif tensor.shape != leaf.shape and not (resize or any_shape):
        yield misfit("resize=True crops or pads")
    if have == want:
        return
    limits = dtypes.integer_range(want)
    if have in dtypes.OPAQUE or want in dtypes.OPAQUE:
        yield misfit("strings and variants cannot be cast")
    elif not cast and (limits is None or dtypes.integer_range(have) is None):
        yield misfit("cast=True converts")
    elif not cast and limits is not None and not _fits(tensor, limits):
        yield misfit(f"a value does not fit {want}; widen the target, or cast=True wraps it")


def _wanted_dtype(tensor: Tensor, leaf: Tensor) -> str:
    """A Python float holds a float of any width, and a quantized type is the integer that it looks like."""
    have, want = tensor._source.dtype, leaf._source.dtype
    if leaf._kind == "scalar" and want == "float64" and "float" in have:
        return have
    return have if dtypes.QUANTIZED.get(have, have) == dtypes.QUANTIZED.get(want, want) else want


def _fits(tensor: Tensor, limits: range) -> bool:
    source = tensor._source
    with reading(tensor.name):
        for block in source.scan(source.blocks()):
            values = block.view(tensor.dtype)
            if int(values.min()) not in limits or int(values.max()) not in limits:
                return False
    return True


def _fitted(tensor: Tensor, leaf: Tensor, any_shape: bool) -> Tensor:
    source: Source = tensor._source
    if source.shape != leaf.shape and not any_shape:
        source = views.Resized(source, leaf.shape)
    if source.dtype != leaf._source.dtype:
        source = views.Cast(source, leaf._source.dtype)
    if source is tensor._source:
        return tensor
    still_fits = tensor.layout is not None and shard_shape(tensor.layout, source.shape) is not None
    return replace(tensor, _source=source, layout=tensor.layout if still_fits else None)


def into_template(found: Match, template: Checkpoint) -> Checkpoint:
    """The template's keys and graph over the matched values. What did not match keeps the template's own."""
    tensors = [
        replace(leaf, _source=value._source, _origin=value._origin or value.name, layout=value.layout or leaf.layout)
        if (value := found.values.get(leaf))
        else replace(leaf, _origin="(the template)")
        for leaf in template._tensors
    ]
    footprint = found.source._footprint + template._footprint
    return replace(template, path=found.source.path, _tensors=tensors, _footprint=footprint, _notes=found.source._notes)
