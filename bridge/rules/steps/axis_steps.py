"""The steps that rearrange the axes of each tensor."""

from __future__ import annotations

from math import prod

from bridge.reads import views
from bridge.rules.steps.step import OnEachPart, Part, Step, StepContext, checked_axis, relaid
from bridge.rules.steps.step_layouts import reshaped
from bridge.rules.steps.step_options import COUNT, INTEGER, INTEGERS


class Transpose(OnEachPart, name="transpose", takes={"axes": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        ndim = len(part.source.shape)
        axes = [checked_axis(axis, ndim) for axis in self.options["axes"]]
        if sorted(axes) != list(range(ndim)):
            raise ValueError(f"transpose = {self.options['axes']} must list each of its {ndim} axes once")
        return relaid(part, views.Transposed(part.source, axes), lambda spec: [spec[axis] for axis in axes])

    def inverse(self) -> Step:
        axes = [axis % len(self.options["axes"]) for axis in self.options["axes"]]
        return Transpose(sorted(range(len(axes)), key=axes.__getitem__))


class Flip(OnEachPart, name="flip", takes={"axes": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        axes = {checked_axis(axis, len(part.source.shape)) for axis in self.options["axes"]}
        return Part(views.Flipped(part.source, sorted(axes)), part.layout)

    def inverse(self) -> Step:
        return self


class Reshape(OnEachPart, name="reshape", takes={"to": INTEGERS, "from": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        def resolved(shape: list[int]) -> tuple[int, ...]:
            if shape.count(-1) > 1 or min(shape, default=0) < -1:
                raise ValueError(f"{shape} is not a shape")
            known = prod(dim for dim in shape if dim != -1)
            return tuple(prod(part.source.shape) // max(1, known) if dim == -1 else dim for dim in shape)

        if "from" in self.options and resolved(self.options["from"]) != part.source.shape:
            raise ValueError(f"reshape starts from {self.options['from']}, and got {list(part.source.shape)}")
        source = views.reshaped(part.source, resolved(self.options["to"]))
        return Part(source, part.layout and reshaped(part.layout, part.source.shape, source.shape))

    def inverse(self) -> Step:
        return Reshape(self._from_and_to_swapped())


_LENGTHS = {"to": COUNT, "from": COUNT, "axis": INTEGER}


class Pad(OnEachPart, name="pad", takes=_LENGTHS):
    """Lengthens an axis with zeros."""

    def change(self, part: Part, use: StepContext) -> Part:
        axis, length = _axis_and_length(self, part)
        if self.options["to"] <= length:
            raise ValueError(f"an axis of {length} cannot be padded to {self.options['to']}")
        shape = list(part.source.shape)
        shape[axis] = self.options["to"] - length
        return Part(views.concatenated([part.source, views.zeros_like(part.source, tuple(shape))], axis), part.layout)

    def inverse(self) -> Step:
        return Trim(self.options | self._from_and_to_swapped())


class Trim(OnEachPart, name="trim", takes=_LENGTHS):
    """Leaves out the end of an axis."""

    def change(self, part: Part, use: StepContext) -> Part:
        axis, length = _axis_and_length(self, part)
        if self.options["to"] >= length:
            raise ValueError(f"an axis of {length} cannot be trimmed to {self.options['to']}")
        return Part(views.Sliced(part.source, axis, 0, self.options["to"]), part.layout)

    def inverse(self) -> Step:
        return Pad(self.options | self._from_and_to_swapped())


def _axis_and_length(step: Step, part: Part) -> tuple[int, int]:
    axis = checked_axis(step.options.get("axis", 0), len(part.source.shape))
    length = part.source.shape[axis]
    if step.options.get("from", length) != length:
        raise ValueError(f"{step.name} starts from a length of {step.options['from']}, and got {length}")
    return axis, length
