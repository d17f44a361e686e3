"""Why two attentions differ, from the values that each computes on the way."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from bridge.migration.check.distances import distance, short
from bridge.migration.check.stretch_values import Attempt, StretchValues, are_alike, fingerprint
from bridge.migration.trace.input_kinds import upstream
from bridge.migration.trace.operations import ContractionOp, Pointwise, Value, applies

_SAME = 1e-4


class AttentionValues:
    """The arrays of one attention: two products, with a softmax between them."""

    def __init__(self, values: StretchValues, scores: ContractionOp, mix: ContractionOp, side: int) -> None:
        """`side` is the operand of `mix` that holds the softmax's result."""
        self.values = values
        self.scores_at: Value = scores.output
        self.scores = values.arrays[scores.output]
        self.operands = [values.arrays[value] for value in scores.inputs]  # queries and keys, in either order
        self.mixed = values.arrays[mix.inputs[1 - side]]
        self.softmax = values.arrays[mix.inputs[side]]
        self.key_axes = tuple(axis for axis, label in enumerate(mix.labels(side)) if label not in mix.result)
        summed = [axis for axis, label in enumerate(scores.left) if label not in scores.result]
        self.head_size = prod(self.operands[0].shape[axis] for axis in summed)
        self._before = upstream(values.graph.program, scores.inputs)

    @property
    def turned_parts(self) -> set[str]:
        parents = self.values.graph.frontiers.get(self.values.stretch.ends[0], ())
        return {node.attends_as for node in parents if node.is_turned}

    def width(self, part: str) -> int:
        parents = self.values.graph.frontiers.get(self.values.stretch.ends[0], ())
        return sum(node.width for node in parents if node.attends_as == part)

    def sharpness(self, counted: np.ndarray) -> float:
        """The spread of the logits, which grows with the factor on the scores."""
        logits = np.ma.log(np.ma.masked_where(~counted, self.softmax.astype(float)))
        return float(logits.std(self.key_axes).sum())

    def rotary_tables(self) -> np.ndarray:
        """The sizes of the sines and cosines that queries and keys are multiplied by, in order. Maybe none."""
        graph, tables = self.values.graph, [np.zeros(0)]
        for op in self.values.ops:
            if applies(op, Pointwise.MULTIPLY) and op.output in self._before and graph.frontiers[op.output]:
                for value in op.inputs:
                    table = self.values.arrays.get(value)
                    is_free = not graph.frontiers.get(value) and not graph.starting_at(op.output)
                    if table is not None and is_free and np.abs(table).max() <= 1 and np.ptp(table):
                        tables.append(np.abs(table).ravel())
        return np.unique(np.concatenate(tables))

    def rotary_base(self) -> str:
        """From the smallest angle, which is that of the slowest pair at position 1. Empty if it is no round number."""
        tables = self.rotary_tables()
        if self.head_size < 4 or not (tables > 0).any():
            return ""
        base = float(np.arcsin(tables[tables > 0][0])) ** (self.head_size / (2 - self.head_size))
        rounded = float(f"{base:.2g}")
        return f"{rounded:,.0f}" if abs(base / rounded - 1) < 1e-3 else ""


def attention_in(values: StretchValues) -> AttentionValues | None:
    products = [op for op in values.ops if isinstance(op, ContractionOp) and all(map(values.graph.has_data, op.inputs))]
    if len(products) < 2:
        return None
    scores, mix = products[0], products[-1]
    made = values.made_from(scores.output)
    sides = [side for side in (0, 1) if mix.inputs[side] in made]
    if len(sides) != 1 or not values.arrays.keys() >= {*scores.inputs, scores.output, *mix.inputs}:
        return None
    return AttentionValues(values, scores, mix, sides[0])


def cause(a: AttentionValues, b: AttentionValues, sides: Sequence[str], attempt: Attempt) -> str:
    """Empty if the softmaxes agree and the fault is a later one, or if the values show no cause."""
    if a.head_size != b.head_size and a.width("query") and b.width("query"):
        heads = [side.width("query") // side.head_size for side in (a, b)]
        return f"the number of attention heads is {heads[0]} in {sides[0]} and {heads[1]} in {sides[1]}"
    if not all(any(_are_proportional(ours, theirs) for theirs in b.operands) for ours in a.operands):
        return _rotary_cause(a, b, sides)
    if not _are_proportional(a.scores, b.scores):
        if 0 < a.width("key") < a.width("query") and a.scores.size == b.scores.size:
            return "key heads are repeated in another order: one side tiles them (0, 1, 0, 1), and one repeats each"
        return ""
    if are_alike(fingerprint(a.softmax), fingerprint(b.softmax), _SAME):
        return _mask_cause(a, b, sides)  # a long window hides too few scores to move a fingerprint
    for name, side in zip(sides, (a, b), strict=True):
        sums = [side.softmax.sum(axis) for axis in range(side.softmax.ndim) if axis not in side.key_axes]
        if not np.allclose(side.softmax.sum(side.key_axes), 1, atol=0.01) and any(np.allclose(s, 1) for s in sums):
            return f"in {name}, attention's softmax is over another axis than the keys'"
    return _scale_cause(a, b, sides, attempt) or _mask_cause(a, b, sides)


def vaguer_cause(a: AttentionValues, b: AttentionValues) -> str:
    """The step of attention at which the values part, if nothing more exact is known."""
    if not all(any(_are_proportional(ours, theirs) for theirs in b.operands) for ours in a.operands):
        return ""
    if not _are_proportional(a.scores, b.scores):
        return "attention has the same queries and keys, and other scores: they are split into heads in another order"
    if not are_alike(fingerprint(a.softmax), fingerprint(b.softmax), _SAME):
        return "attention has the same scores, and other weights: a mask, a position bias or a cap on them differs"
    return ""


def _are_proportional(a: np.ndarray, b: np.ndarray) -> bool:
    ours, theirs = (fingerprint(array / max(float(np.abs(array).max()), 1e-30)) for array in (a, b))
    return bool(are_alike(ours, theirs, _SAME))


def _rotary_cause(a: AttentionValues, b: AttentionValues, sides: Sequence[str]) -> str:
    ours, theirs = a.rotary_tables(), b.rotary_tables()
    if not ours.size and not theirs.size:
        return ""
    if not ours.size or not theirs.size:
        if bool(a.turned_parts) == bool(b.turned_parts):
            return ""  # one side turns them without a table of its own, as a product of complex numbers does
        return f"only {sides[0] if a.turned_parts else sides[1]} applies a rotary embedding to queries and keys"
    if _are_among(ours, theirs) and _are_among(theirs, ours):
        lengths = [sorted(float(np.linalg.norm(array)) for array in side.operands) for side in (a, b)]
        if not any(np.isclose(x, y, rtol=_SAME) for x in lengths[0] for y in lengths[1]):
            return ""  # more than a rotation has changed
        turned = [side.turned_parts for side in (a, b)]
        if all(turned) and turned[0] != turned[1] and "" not in turned[0] | turned[1]:
            parts = [" and ".join(sorted(side)) for side in turned]
            return f"the rotary embedding turns the {parts[0]} in {sides[0]}, and the {parts[1]} in {sides[1]}"
        return "the rotary embedding has the same angles in another form: interleaved pairs against halves, or a sign"
    if a.rotary_base() and b.rotary_base() and a.rotary_base() != b.rotary_base():
        return f"the rotary base is {a.rotary_base()} in {sides[0]} and {b.rotary_base()} in {sides[1]}"
    return "the rotary embedding has other angles: its base, its positions or its share of each head differs"


def _are_among(numbers: np.ndarray, ordered: np.ndarray) -> bool:
    nearest_above = ordered[np.minimum(np.searchsorted(ordered, numbers - _SAME), len(ordered) - 1)]
    return bool((np.abs(nearest_above - numbers) <= _SAME).all())


def _scale_cause(a: AttentionValues, b: AttentionValues, sides: Sequence[str], attempt: Attempt) -> str:
    counted = [side.softmax > 1e-30 for side in (a, b)]
    if a.softmax.shape == b.softmax.shape and counted[0].sum() != counted[1].sum():
        counted = [counted[0] & counted[1]] * 2
    if not (a.sharpness(counted[0]) > 0 and b.sharpness(counted[1]) > 0):
        return ""
    factor = a.sharpness(counted[0]) / b.sharpness(counted[1])
    if not attempt(1, b.scores_at, lambda scores: scores * factor):
        return ""
    larger, smaller = sides if factor > 1 else sides[::-1]
    times = short(max(factor, 1 / factor), 3)
    return f"the attention scale differs: scores are {times} times as large in {larger} as in {smaller}"


def _mask_cause(a: AttentionValues, b: AttentionValues, sides: Sequence[str]) -> str:
    """A weight counts as masked only where the other side's is far from underflowing."""
    if a.softmax.size != b.softmax.size:
        return ""
    ours, theirs = a.softmax.ravel(), b.softmax.ravel()
    if distance(*(side.scores.ravel() / np.abs(side.scores).max() for side in (a, b))) > _SAME:
        ours, theirs = np.sort(ours), np.sort(theirs)  # the layouts differ, so only the counts can be compared
    if not (((ours == 0) & (theirs > 1e-9)) | ((theirs == 0) & (ours > 1e-9))).any():
        return ""
    hidden = [int((weights == 0).sum()) for weights in (ours, theirs)]
    if hidden[0] == hidden[1]:
        return "the attention masks differ: they hide other positions"
    counts = f"{sides[0]} hides {hidden[0]:,} of {ours.size:,} scores, and {sides[1]} {hidden[1]:,}"
    return f"the attention masks differ: {counts}"
