"""The steps that reorder the columns of each attention head, between the two forms of rotary embedding."""

from __future__ import annotations

from abc import abstractmethod
from math import prod

from bridge.core.sources import Source
from bridge.reads import views
from bridge.rules.steps.step import OnEachPart, Part, Step, StepContext, checked_axis
from bridge.rules.steps.step_options import COUNT, GROUPS, INTEGER

_HEADS = {"head": COUNT, "axis": INTEGER, "spans": GROUPS}


class _OnEachHead(OnEachPart):
    """A step that transposes some spans of each head, taken as matrices. A head may reach into the axes before."""

    @abstractmethod
    def matrix(self, pairs: int) -> tuple[int, int]: ...

    def change(self, part: Part, use: StepContext) -> Part:
        shape = part.source.shape
        head = self.options["head"]
        axis = checked_axis(self.options.get("axis", -1), len(shape))
        first = axis
        while first >= 0 and prod(shape[first : axis + 1]) % head:
            first -= 1
        if first < 0:
            raise ValueError(f"an axis of {shape[axis]} does not divide into heads of {head}")
        count = prod(shape[first : axis + 1]) // head
        heads = views.reshaped(part.source, (*shape[:first], count, head, *shape[axis + 1 :]))
        return Part(views.reshaped(self._reordered(heads, first + 1), shape), part.layout)

    def _reordered(self, heads: Source, axis: int) -> Source:
        head = heads.shape[axis]
        pieces: list[Source] = []
        done = 0
        for span in self.options.get("spans", [[0, head]]):
            if len(span) != 2 or not done <= span[0] < span[1] <= head or (span[1] - span[0]) % 2:
                raise ValueError(f"each span is a [start, stop] of even length in a head of {head}, in order: {span}")
            if done < span[0]:
                pieces.append(views.Sliced(heads, axis, done, span[0]))
            pieces.append(self._transposed(views.Sliced(heads, axis, *span), axis))
            done = span[1]
        if done < head:
            pieces.append(views.Sliced(heads, axis, done, head))
        return views.concatenated(pieces, axis)

    def _transposed(self, span: Source, axis: int) -> Source:
        shape = span.shape
        matrices = views.reshaped(span, (*shape[:axis], *self.matrix(shape[axis] // 2), *shape[axis + 1 :]))
        order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)]
        return views.reshaped(views.Transposed(matrices, order), shape)


class Interleave(_OnEachHead, name="interleave", takes=_HEADS):
    """Makes neighbours of the columns that are half a span apart."""

    def matrix(self, pairs: int) -> tuple[int, int]:
        return 2, pairs

    def inverse(self) -> Step:
        return Deinterleave(self.options)


class Deinterleave(_OnEachHead, name="deinterleave", takes=_HEADS):
    """Puts the even columns of a span before the odd ones."""

    def matrix(self, pairs: int) -> tuple[int, int]:
        return pairs, 2

    def inverse(self) -> Step:
        return Interleave(self.options)
