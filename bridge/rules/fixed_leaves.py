"""A target's leaves that no write can change, such as a SavedModel's vocabulary. They must equal the source's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bridge.core import dtypes, static_state
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.static_state import KEYS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.reads import views
from bridge.rules.known_weights import stem

_STATIC_DIFFERS = (
    "the target has another {what} than {theirs}, and keeps it outside its variables. Build or export the target "
    "with the checkpoint's {what}"
)
_CONSTANT_DIFFERS = (
    "it is a constant of the target's graph, and cannot be given other values. Use a target with variables"
)

Group = dict[str, TensorRecord]  # one layer's static state, by part


def problems(source: CheckpointRecord, found: Mapping[TensorRecord, Sequence[TensorRecord]]) -> list[tuple[str, str]]:
    """`found` has the source's tensors for each of the target's leaves."""
    fixed = [leaf for leaf in found if leaf.is_fixed]
    if not fixed:
        return []
    result = []
    for leaf in fixed:
        if not static_state.is_static(leaf) and found[leaf] and not _are_identical(found[leaf][0], leaf):
            result.append((leaf.name, _CONSTANT_DIFFERS))
    for ours, theirs in _counterparts(source, found):
        if not _hold_the_same(ours, theirs):
            what = " and ".join(dict.fromkeys("vocabulary" if part in (KEYS, VALUES) else part for part in ours))
            name = next(iter(theirs.values())).name
            result.append((_owner(next(iter(ours.values()))), _STATIC_DIFFERS.format(what=what, theirs=name)))
    return result


def _are_identical(tensor: TensorRecord, leaf: TensorRecord) -> bool:
    if tensor.source.dtype in dtypes.OPAQUE or tensor.source.dtype != leaf.source.dtype:
        return tensor.dtype == leaf.dtype and np.array_equal(tensor.read(), leaf.read())
    return views.first_unlike([tensor.source, leaf.source]) is None


def _counterparts(
    source: CheckpointRecord, found: Mapping[TensorRecord, Sequence[TensorRecord]]
) -> list[tuple[Group, Group]]:
    """Each layer's static state in the target, and in the source. Names come first, and order settles the rest."""
    claimed = {tensor for tensors in found.values() for tensor in tensors}
    spare = _grouped(tensor for tensor in source.tensors if tensor not in claimed)
    pairs = []
    unnamed = {}
    for owner, ours in _grouped(leaf for leaf in found if leaf.is_fixed).items():
        if theirs := {part: found[leaf][0] for part, leaf in ours.items() if found[leaf]}:
            pairs.append((ours, theirs))
        else:
            unnamed[owner] = ours
    for owner in list(unnamed):
        namesakes = [other for other in spare if _stem(other) == _stem(owner)]
        if len(namesakes) == 1 and sum(_stem(other) == _stem(owner) for other in unnamed) == 1:
            pairs.append((unnamed.pop(owner), spare.pop(namesakes[0])))
    for kind in {_kind(group) for group in unnamed.values()}:
        left = [group for group in unnamed.values() if _kind(group) == kind]
        others = [group for group in spare.values() if _kind(group) == kind]
        pairs += _in_order(left, others)
    return pairs


def _in_order(ours: Sequence[Group], theirs: Sequence[Group]) -> list[tuple[Group, Group]]:
    """Where one side has more, those that nothing on the other equals may be its own, until the other runs out."""
    if len(ours) == len(theirs):
        return list(zip(ours, theirs, strict=True))
    ours_alone = [group for group in ours if not any(_hold_the_same(group, other) for other in theirs)]
    theirs_alone = [other for other in theirs if not any(_hold_the_same(group, other) for group in ours)]
    return list(zip(ours_alone, theirs_alone, strict=False))


def _grouped(tensors: Iterable[TensorRecord]) -> dict[str, Group]:
    groups: dict[str, Group] = defaultdict(dict)
    for tensor in filter(static_state.is_static, tensors):
        groups[_owner(tensor)][tensor.name.rpartition(static_state.PREFIX)[2]] = tensor
    return groups


def _owner(tensor: TensorRecord) -> str:
    return tensor.name.rpartition("/")[0] or tensor.name


def _stem(owner: str) -> str:
    """A graph may number a layer's name, and rules may put it under another root."""
    return stem(owner.rpartition("/")[2])


def _is_table(group: Group) -> bool:
    return KEYS in group or VALUES in group


def _kind(group: Group) -> str:
    return KEYS if _is_table(group) else min(group)


def _hold_the_same(ours: Group, theirs: Group) -> bool:
    shared = [part for part in ours if part in theirs]
    columns = [[_items(group[part]) for part in shared] for group in (ours, theirs)]
    if set(shared) == {KEYS, VALUES}:  # a table's rows are in no order
        return set(zip(*columns[0], strict=False)) == set(zip(*columns[1], strict=False))
    return columns[0] == columns[1]


def _items(tensor: TensorRecord) -> list[Any]:
    """Alike for all the ways in which files hold one value: a vocabulary file has integers as text."""
    values = tensor.read().reshape(-1)
    if dtypes.is_inexact(tensor.source.dtype):
        return list(values.astype(np.float32).view(np.uint32).tolist())
    return [item if isinstance(item, bytes) else str(item).encode() for item in values.tolist()]
