"""Why two stretches differ, from the first values that one computes and the other does not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from bridge.migration.check import attention_causes, known_functions, thresholds
from bridge.migration.check.distances import SMALLEST_MASK, distance, short
from bridge.migration.check.stretch_values import Attempt, Fork, StretchValues
from bridge.migration.trace.operations import ContractionOp, GatherOp, Op, Pointwise, WindowKind, WindowOp, applies

_POOLS = {WindowKind.MAX_POOL: "max pooling", WindowKind.AVERAGE_POOL: "average pooling"}
_RESIZES = (WindowKind.RESIZE_NEAREST, WindowKind.RESIZE_LINEAR)
_ARITHMETIC = (Pointwise.ADD, Pointwise.SUBTRACT, Pointwise.MULTIPLY, Pointwise.DIVIDE)
_SAME = 1e-5
_MOST_FORKS = 8
_MOST_STEPS = 24  # that one function is spelled in


class ValueExplainer:
    """Each method gives a cause or nothing. A cause that is only likely is confirmed by running with it mended."""

    def __init__(self, values: Sequence[StretchValues], sides: Sequence[str], attempt: Attempt) -> None:
        self.values, self.sides, self.attempt = values, sides, attempt
        self.forks = [list(side.forks())[:_MOST_FORKS] for side in values]

    def cause(self, is_padded: bool) -> str:
        """Models that agree until their input is padded have the same functions and norms."""
        explanations = [
            self._attention, self._window, self._pooling, self._activation, self._arithmetic, self._norm, self._lookup,
            self._constants, self._skip, self._scores,
        ]  # fmt: skip
        if is_padded:
            explanations = [self._attention, self._pooling, self._arithmetic, self._lookup]
        for explain in explanations:
            if cause := explain():
                return cause
        return ""

    def _attention(self) -> str:
        ours, theirs = map(attention_causes.attention_in, self.values)
        return attention_causes.cause(ours, theirs, self.sides, self.attempt) if ours and theirs else ""

    def _scores(self) -> str:
        ours, theirs = map(attention_causes.attention_in, self.values)
        return attention_causes.vaguer_cause(ours, theirs) if ours and theirs else ""

    def _window(self) -> str:
        windows = [[fork.op for fork in forks if isinstance(fork.op, WindowOp)] for forks in self.forks]
        if any(op.kind in _RESIZES for ops in windows for op in ops) or any(map(self._interpolates, (0, 1))):
            return "resizing differs: its method (nearest, linear, cubic), its alignment or its antialiasing"
        ours, theirs = (next((op for op in ops if op.kind in _POOLS), None) for ops in windows)
        if ours is None or theirs is None:
            return ""
        if ours.kind is not theirs.kind:
            return f"it is {_POOLS[ours.kind]} in {self.sides[0]} and {_POOLS[theirs.kind]} in {self.sides[1]}"
        for name, settings in (
            ("window is", (ours.window, theirs.window)),
            ("strides are", (ours.strides, theirs.strides)),
            ("padding is", (ours.padding, theirs.padding)),
        ):
            a, b = (_without_idle_axes(setting or ()) for setting in settings)
            if a != b:
                return f"the pooling's {name} {a or 'none'} in {self.sides[0]} and {b or 'none'} in {self.sides[1]}"
        if ours.kind is WindowKind.AVERAGE_POOL and ours.padding and any(map(any, ours.padding)):
            return "average pooling divides by other counts: one side counts the padding, and one does not"
        return ""

    def _interpolates(self, side: int) -> bool:
        """JAX resizes an image by multiplying it with constant matrices."""
        values = self.values[side]
        for op in values.ops:
            if isinstance(op, ContractionOp) and op.output in values.lost and values.constant_in(op) is not None:
                for value in values.shared.intersection(op.inputs):
                    if values.arrays[value].ndim == 4 and values.arrays[value].size != values.size_of(op.output):
                        return True
        return False

    def _functions(self, side: int, recognise: Callable[[np.ndarray, np.ndarray], str]) -> list[str]:
        """What a side does to the last values that it shares. Of a function and a part of it, the whole is named."""
        values, found = self.values[side], []
        for start in dict.fromkeys(fork.shared for fork in self.forks[side]):
            later = [value for value in values.made_from(start) if value in values.lost and value in values.arrays]
            names = (recognise(values.arrays[start], values.arrays[value]) for value in later[_MOST_STEPS::-1])
            found.append(next(filter(None, names), ""))
        return list(dict.fromkeys(filter(None, found)))

    def _pooling(self) -> str:
        ours, theirs = (self._functions(side, known_functions.pooling) for side in (0, 1))
        if ours and theirs and ours[0] != theirs[0]:
            return f"pooling takes {ours[0]} in {self.sides[0]} and {theirs[0]} in {self.sides[1]}"
        return self._other_pooling(0) or self._other_pooling(1)

    def _other_pooling(self, side: int) -> str:
        """For when the other side never has all the positions in one array, as a recurrent layer may not."""
        values = self.values[side]
        end = values.stretch.ends[0]
        for op in values.ops[: -_MOST_FORKS - 1 : -1]:
            positions = values.arrays.get(op.inputs[0]) if op.inputs else None
            if positions is None or end not in values.lost or end not in values.arrays:
                continue
            if own := known_functions.pooling(positions, values.arrays[end]):
                for name, pooled in known_functions.poolings(positions):
                    if name != own and self.attempt(side, end, partial(_replaced, pooled)):
                        return f"pooling takes {own} in {self.sides[side]} and {name} in {self.sides[1 - side]}"
                break
        return ""

    def _activation(self) -> str:
        found = [self._functions(side, known_functions.activation) for side in (0, 1)]
        ours = [name for name in found[0] if name not in found[1]]
        theirs = [name for name in found[1] if name not in found[0]]
        for name, (own, other) in zip(self.sides, ((ours, theirs), (theirs, ours)), strict=True):
            if own and own[0].startswith("a soft cap") and other[:1] == ["softmax"]:
                return f"only {name} has {own[0]} before its softmax"
        if ours and theirs:
            if {ours[0], theirs[0]} == {"tanh", "sigmoid"} and all(map(_has_gates, self.values)):
                return ""  # each side has parted at another of its gates
            if ours[0].partition(" over ")[0] == theirs[0].partition(" over ")[0]:
                return f"the axis differs: it is {ours[0]} in {self.sides[0]} and {theirs[0]} in {self.sides[1]}"
            return f"the activation is {ours[0]} in {self.sides[0]} and {theirs[0]} in {self.sides[1]}"
        for side, names in enumerate((ours, theirs)):
            instead = self._what_mends(side, names[0]) if names else None
            if instead:
                return f"the activation is {names[0]} in {self.sides[side]} and {instead} in {self.sides[1 - side]}"
            if instead is not None:
                kind = "a step" if "normalis" in names[0] else "an activation"
                return f"{kind} is missing: {self.sides[side]} has {names[0]}, and {self.sides[1 - side]} does not"
        return ""

    def _what_mends(self, side: int, name: str) -> str | None:
        """A part of an activation that the other side has in its place, as sigmoid is of silu. Empty for none."""
        values = self.values[side]
        for fork in self.forks[side]:
            before = values.arrays[fork.shared]
            parts = {"": before}
            for value in filter(values.arrays.__contains__, values.made_from(fork.shared)[:_MOST_STEPS]):
                found = known_functions.activation(before, values.arrays[value])
                if found == name:
                    mending = (part for part in parts if self.attempt(side, value, partial(_replaced, parts[part])))
                    return next(mending, None)
                if found and value in values.shared:
                    parts[found] = values.arrays[value]
        return None

    def _arithmetic(self) -> str:
        for side, forks in enumerate(self.forks):
            for fork in forks:
                for cause, replacement in self._alternatives(side, fork):
                    if self.attempt(side, fork.op.output, partial(_replaced, replacement)):
                        return cause
        return ""

    def _alternatives(self, side: int, fork: Fork) -> Iterator[tuple[str, np.ndarray]]:
        """What else the operation at a fork might have given, with what it would mean if that mends the fault."""
        values, op = self.values[side], fork.op
        name, other = self.sides[side], self.sides[1 - side]
        before = values.arrays[fork.shared]
        if op.output not in values.arrays or values.arrays[op.output].size != before.size:
            return
        if factor := self._factor(side, fork):
            number = short(factor, 4)
            yield f"a scale differs: {name} multiplies by the factor {number} here, and {other} does not", before
            for own in filter(None, (self._factor(1 - side, fork) for fork in self.forks[1 - side])):
                yield f"a scale differs: a factor is {number} in {name} and {short(own, 4)} in {other}", before * own
        elif self._shift(side, fork):
            shift = short(self._shift(side, fork), 3)
            yield f"{name} shifts values by {shift}, and {other} does not", before
            for own in filter(None, (self._shift(1 - side, fork) for fork in self.forks[1 - side])):
                yield f"values are shifted by {shift} in {name} and by {short(own, 3)} in {other}", before + own
        elif applies(op, *_ARITHMETIC) and (constant := values.constant_in(op)) is not None:
            yield f"only {name} applies {_constant_name(op, constant)} here", before
        elif applies(op, Pointwise.ADD) and all(map(values.graph.has_data, op.inputs)):
            if not all(map(values.is_of_inputs, op.inputs)):
                yield f"only {name} adds rows of a table here, such as embeddings or a bias by position", before
            elif not values.graph.starting_at(op.output):
                yield f"only {name} adds another value here, as a skip (residual) connection does", before
        elif applies(op, Pointwise.MULTIPLY, Pointwise.SELECT) and (values.arrays[op.output] == 0).any():
            yield f"only {name} masks values here", before

    def _constants(self) -> str:
        """Both apply a constant array to the same values."""
        found = []
        for values, forks in zip(self.values, self.forks, strict=True):
            ops = [fork.op for fork in forks if applies(fork.op, *_ARITHMETIC)]
            found.append([(op, array) for op in ops if (array := values.constant_in(op)) is not None])
        if not all(found):
            return ""
        (op, ours), (other, theirs) = found[0][0], found[1][0]
        result = self.values[0].arrays.get(op.output)
        if result is None or result.shape != self.values[1].graph.program.shapes[other.output]:
            return ""
        if not self.attempt(1, other.output, partial(_replaced, result)):
            return ""
        is_reordered = ours.size == theirs.size and distance(np.sort(ours, None), np.sort(theirs, None)) < _SAME
        how = "the same values in another order" if is_reordered else "other values"
        return f"both apply {_constant_name(op, ours)}, with {how}"

    def _skip(self) -> str:
        """Both add something from an earlier layer to the same values, and not the same thing."""
        added = []
        for values, forks in zip(self.values, self.forks, strict=True):
            sums = [fork.op for fork in forks if applies(fork.op, Pointwise.ADD)]
            operands = {value for op in sums if len(op.inputs) == 2 for value in op.inputs}
            earlier = filter(values.is_of_inputs, operands.intersection(values.prints) - values.shared - values.lost)
            added.append([value for value in earlier if not any(n.is_kernel for n in values.graph.starting_at(value))])
        return "a skip (residual) connection adds another value on each side" if all(added) else ""

    def _shift(self, side: int, fork: Fork) -> float:
        program = self.values[side].graph.program
        if applies(fork.op, Pointwise.SUBTRACT):
            return -(thresholds.scalar_at(program, fork.op.inputs[1]) or 0)
        return sum(thresholds.scalars_of(program, [fork.op])) if applies(fork.op, Pointwise.ADD) else 0

    def _factor(self, side: int, fork: Fork) -> float | None:
        number = thresholds.scalar_at(self.values[side].graph.program, fork.op.inputs[-1])
        if applies(fork.op, Pointwise.DIVIDE) and number:
            return 1 / number
        if applies(fork.op, Pointwise.MULTIPLY):
            return number or thresholds.scalar_at(self.values[side].graph.program, fork.op.inputs[0])
        return None

    def _norm(self) -> str:
        """A norm takes one root for each group of values that it standardises."""
        ours, theirs = self._first_root(0), self._first_root(1)
        if ours is None or theirs is None:
            return ""
        counts = len(np.unique(ours)), len(np.unique(theirs))
        if counts[0] != counts[1] and ours.size != theirs.size:
            return (
                f"a norm has other groups or axes: it takes {counts[0]} variances in {self.sides[0]} "
                f"and {counts[1]} in {self.sides[1]}"
            )
        if cause := self._variance(ours, theirs):
            return cause
        centres = self._centres(0, ours), self._centres(1, theirs)
        if set(centres) == {True, False}:
            return f"a norm subtracts the mean only in {self.sides[centres.index(True)]}: the other is an RMS norm"
        return ""

    def _variance(self, ours: np.ndarray, theirs: np.ndarray) -> str:
        """Either root may be one over the deviation."""
        sizes = {self.values[0].arrays[value].size // ours.size for value in self.values[0].shared} - {0, 1}
        for count, power in product(sizes if ours.size == theirs.size else (), (1, -1)):
            ratios = np.abs(np.log(ours.ravel() / theirs.ravel() ** power))
            if np.allclose(ratios, np.log(count / (count - 1)) / 2, rtol=0.05):
                return f"a norm's variance is unbiased on one side: it divides by {count - 1}, and not by {count}"
        return ""

    def _first_root(self, side: int) -> np.ndarray | None:
        values = self.values[side]
        roots = (op.output for op in values.ops if applies(op, Pointwise.ROOT) and op.output in values.lost)
        return values.arrays.get(next(roots, -1))

    def _centres(self, side: int, root: np.ndarray) -> bool | None:
        """Whether a root is that of a variance or of a mean square. None if it is not clearly either."""
        for value in sorted(self.values[side].shared):
            data = self.values[side].arrays[value]
            if data.size == root.size * data.shape[-1]:
                spreads = (data.std(-1).ravel(), np.sqrt(np.square(data).mean(-1)).ravel())
                fits = [min(distance(root.ravel() ** power, spread) for power in (1, -1)) for spread in spreads]
                if min(fits) < 0.01 and min(fits) < max(fits) / 3:
                    return fits[0] < fits[1]
        return None

    def _lookup(self) -> str:
        """The tables are known to hold the same values."""
        tables = []
        for values in self.values:
            lookups = [op.output for op in values.ops if isinstance(op, GatherOp) and op.output in values.lost]
            tables.append([node.layer for value in lookups for node in values.graph.starting_at(value)])
        if not all(tables):
            ours, theirs = (values.tables_added_at_a_fork() for values in self.values)
            if any(np.array_equal(a.ravel(), b.ravel()) for a, b in product(ours.values(), theirs.values())):
                return "a table is added to the same values in another order: a reshape or a transpose differs"
            tables = [list(ours), list(theirs)]
        if all(tables):
            return f"the table {tables[0][0]} is read at other rows: the ids or the positions differ"
        return ""


def _has_gates(values: StretchValues) -> bool:
    return all(any(applies(op, function) for op in values.ops) for function in (Pointwise.TANH, Pointwise.SIGMOID))


def _constant_name(op: Op, constant: np.ndarray) -> str:
    """By what such a constant usually is."""
    if constant.squeeze().ndim < 2:
        return "a constant for each feature, such as the mean or the scale that normalises an input"
    if not applies(op, Pointwise.ADD) or constant.min() <= -SMALLEST_MASK:
        return "a constant array, such as a mask"
    return "a constant array, such as a position encoding or a bias by position"


def _without_idle_axes(setting: Sequence[object]) -> list[object]:
    return [entry for entry in setting if entry not in (1, (0, 0))]


def _replaced(replacement: np.ndarray, array: np.ndarray) -> np.ndarray:
    return replacement.reshape(array.shape)
