"""The steps that make several tensors of one, or one of several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from bridge.core import dtypes
from bridge.core.optimizer_names import Follows
from bridge.core.sources import Source
from bridge.reads import views
from bridge.rules.steps.step import OnValues, Part, Step, StepContext, checked_axis, relaid
from bridge.rules.steps.step_options import COUNT, GROUPS, INTEGER, INTEGERS, PLACEHOLDER, TRUE

_CUT = {"axis": INTEGER, "parts": COUNT, "sizes": INTEGERS}


class Split(Step, name="split", takes=_CUT):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        """Several tensors are each cut alike, if it says into how many parts."""
        if not self.options.keys() & {"parts", "sizes"}:
            self._only(parts)
        count = self.options.get("parts", use.outputs)
        return [piece for part in parts for piece in self._pieces(part, count)]

    def inverse(self) -> Step:
        return Concatenate(self.options)

    def _pieces(self, part: Part, count: int) -> list[Part]:
        source, layout = part
        axis = checked_axis(self.options["axis"], len(source.shape))
        length = source.shape[axis]
        sizes = self.options.get("sizes", [length // count] * count)
        if sum(sizes) != length or min(sizes, default=-1) < 0:
            wanted = self.options.get("sizes", f"{count} equal parts")
            raise ValueError(f"an axis of {length} does not split into {wanted}")
        return [Part(views.Sliced(source, axis, *span), layout) for span in pairwise(accumulate(sizes, initial=0))]


class Concatenate(Step, name="concatenate", takes=_CUT):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        """Given more tensors than `parts` or `sizes` says, it joins each run of that many."""
        count = len(self.options.get("sizes", ())) or self.options.get("parts", len(parts))
        return [self._joined(parts[start : start + count]) for start in range(0, len(parts), count)]

    def inverse(self) -> Step:
        return Split(self.options)

    def _joined(self, parts: Sequence[Part]) -> Part:
        axis = checked_axis(self.options["axis"], len(parts[0].source.shape))
        sources = _alike(parts, axis)
        sizes = [source.shape[axis] for source in sources]
        # Run backwards, the rule must cut in the same places.
        if sizes != self.options.get("sizes", sizes[:1] * self.options.get("parts", len(sizes))):
            raise ValueError(f"its parts are not as it says; write concatenate = {{ axis = {axis}, sizes = {sizes} }}")
        return Part(views.concatenated(sources, axis), parts[0].layout)


_STACKING = {"over": PLACEHOLDER, "axis": INTEGER, "start": INTEGER}


class Stack(Step, name="stack", takes=_STACKING):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        axis = checked_axis(self.options.get("axis", 0), len(parts[0].source.shape) + 1)
        return [relaid(parts[0], views.stacked(_alike(parts), axis), lambda spec: [*spec[:axis], None, *spec[axis:]])]

    def inverse(self) -> Step:
        return Unstack(self.options)


class Unstack(Step, name="unstack", takes=_STACKING):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        part = self._only(parts)
        axis = checked_axis(self.options.get("axis", 0), len(part.source.shape))
        return [
            relaid(part, views.picked(part.source, axis, position), lambda spec: spec[:axis] + spec[axis + 1 :])
            for position in range(part.source.shape[axis])
        ]

    def inverse(self) -> Step:
        return Stack(self.options)


_GROUPING = {"groups": GROUPS, "zero": INTEGERS}


class Regroup(Step, name="regroup", takes=_GROUPING):
    """Adds up groups of parts. Biases that are added have one gradient, so their slots are equal, and are not added."""

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        if _members(self.options) != len(parts):
            raise ValueError(f"regroup lists {_members(self.options)} parts, and got {len(parts)}")
        groups = [[parts[position] for position in group] for group in self.options["groups"]]
        if use.follows is not Follows.WEIGHT:
            return [group[0] for group in groups]
        for position in self.options.get("zero", ()):
            if views.any_nonzero(parts[position].source):
                raise ValueError(f"part {position} is not zero, and the target has no place for it")
        return [group[0] if len(group) == 1 else Part(views.Summed(_alike(group)), group[0].layout) for group in groups]

    def values_needed(self, parts: Sequence[Part], use: StepContext) -> Sequence[Part]:
        if use.follows is not Follows.WEIGHT:
            return ()
        return [part for position, part in enumerate(parts) if position in self.options.get("zero", ())]

    def inverse(self) -> Step:
        return Ungroup(self.options)


class Ungroup(Step, name="ungroup", takes=_GROUPING):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        groups = self.options["groups"]
        if len(groups) != len(parts):
            raise ValueError(f"ungroup lists {len(groups)} groups, and got {len(parts)} parts")
        results = [_zeros_like(parts[0])] * _members(self.options)
        for part, (first, *others) in zip(parts, groups, strict=True):
            results[first] = part
            for position in others:
                results[position] = _zeros_like(part) if use.follows is Follows.WEIGHT else part
        return results

    def inverse(self) -> Step:
        return Regroup(self.options)


class Copy(Step, name="copy", takes={"on": TRUE}):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        return [self._only(parts)] * use.outputs

    def inverse(self) -> Step:
        return Same(True)


class Same(OnValues, name="same", takes={"on": TRUE}):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        sources = [part.source for part in parts]
        if all(dtypes.integer_range(source.dtype) for source in sources):  # counters come in several widths
            sources = [views.Converted(source, "int64") for source in sources]
        if views.first_unlike(sources) is not None:
            raise ValueError("the tensors that it takes for copies differ; choose one with a rule of your own")
        return [parts[0]]

    def inverse(self) -> Step:
        return Copy(True)


def _zeros_like(part: Part) -> Part:
    return Part(views.zeros_like(part.source), part.layout)


def _alike(parts: Sequence[Part], but_axis: int | None = None) -> list[Source]:
    sources = [part.source for part in parts]
    kinds = set()
    for source in sources:
        sizes = [None if axis == but_axis else size for axis, size in enumerate(source.shape)]
        kinds.add((source.dtype, *sizes))
    if len(kinds) > 1:
        found = dict.fromkeys(dtypes.describe(source.dtype, source.shape) for source in sources)
        raise ValueError(f"its parts do not go together: {', '.join(found)}")
    return sources


def _members(options: Mapping[str, Any]) -> int:
    listed = sorted([*(n for group in options["groups"] for n in group), *options.get("zero", ())])
    if listed != list(range(len(listed))):
        raise ValueError("groups and zero together must list each part once, counting from 0")
    return len(listed)
