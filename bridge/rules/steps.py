"""What a rule does to values. Each step is one class: its options, its lazy effect on some parts, and its inverse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, ClassVar, NamedTuple

from bridge.core import dtypes
from bridge.core.layout import Layout
from bridge.core.lazy import np
from bridge.core.optimizer_names import Follows
from bridge.core.sources import InMemory, Source
from bridge.reads import shard_regions, views
from bridge.rules import step_layouts
from bridge.rules.step_options import (
    AMOUNTS,
    BETAS,
    COUNT,
    DTYPE,
    FACTOR,
    GROUPS,
    INTEGER,
    INTEGERS,
    PLACEHOLDER,
    TRUE,
    Option,
)


class Part(NamedTuple):
    """A tensor on its way through the steps of a rule."""

    source: Source
    layout: Layout | None = None


class StepContext(NamedTuple):
    """What a step may need to know of its rule."""

    outputs: int  # how many names the rule has for its results
    follows: Follows = Follows.WEIGHT  # what the parts are: weights, or slots that follow their weights' rule


STEPS: dict[str, type[Step]] = {}


class Step(ABC):
    """One change to the values of a rule's tensors. A subclass that is given a `name` becomes a field of rules.

    Anything wrong with a step, or with what it is given, is a ValueError for the rule to put its name to.
    """

    name: ClassVar[str]
    takes: ClassVar[Mapping[str, Option]]  # the first is required, and may be written alone in place of the table

    def __init_subclass__(cls, name: str = "", takes: Mapping[str, Option] | None = None) -> None:
        if name:
            cls.name = name
            cls.takes = takes or {}
            STEPS[name] = cls

    def __init__(self, written: Any) -> None:
        required = next(iter(self.takes))
        table = written if isinstance(written, Mapping) else {required: written}
        self.options: dict[str, Any] = {option: _plain(value) for option, value in table.items()}
        if required not in self.options or not self.options.keys() <= self.takes.keys():
            raise ValueError(f"{self.name} needs {required}, and takes only {', '.join(self.takes)}")
        for option, value in self.options.items():
            if not self.takes[option].accepts(value):
                raise ValueError(f"{self.name} needs {self.takes[option].described} for its {option}, not {value!r}")

    @property
    def as_written(self) -> Any:
        return dict(self.options) if len(self.options) > 1 else next(iter(self.options.values()))

    @abstractmethod
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]: ...

    @abstractmethod
    def inverse(self) -> Step: ...

    def values_needed(self, parts: Sequence[Part], use: StepContext) -> Sequence[Part]:
        """The parts that `apply` reads. Most steps only make views, and read none."""
        return ()

    def _only(self, parts: Sequence[Part]) -> Part:
        if len(parts) != 1:
            raise ValueError(f"{self.name} takes one tensor, and got {len(parts)}")
        return parts[0]

    def _from_and_to_swapped(self) -> dict[str, Any]:
        if "from" not in self.options:
            raise ValueError(f"it does not say what it starts from; write {self.name} = {{ from = ..., to = ... }}")
        return {"from": self.options["to"], "to": self.options["from"]}


class _OnEachPart(Step):
    """A step that changes each part by itself."""

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        return [self.change(part, use) for part in parts]

    @abstractmethod
    def change(self, part: Part, use: StepContext) -> Part: ...


class _OnValues(Step):
    """A step that reads all of its parts."""

    def values_needed(self, parts: Sequence[Part], use: StepContext) -> Sequence[Part]:
        return parts


class Transpose(_OnEachPart, name="transpose", takes={"axes": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        ndim = len(part.source.shape)
        axes = [_axis(axis, ndim) for axis in self.options["axes"]]
        if sorted(axes) != list(range(ndim)):
            raise ValueError(f"transpose = {self.options['axes']} must list each of its {ndim} axes once")
        return _relaid(part, views.Transposed(part.source, axes), lambda spec: [spec[axis] for axis in axes])

    def inverse(self) -> Step:
        axes = [axis % len(self.options["axes"]) for axis in self.options["axes"]]
        return Transpose(sorted(range(len(axes)), key=axes.__getitem__))


class Flip(_OnEachPart, name="flip", takes={"axes": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        axes = {_axis(axis, len(part.source.shape)) for axis in self.options["axes"]}
        return Part(views.Flipped(part.source, sorted(axes)), part.layout)

    def inverse(self) -> Step:
        return self


class Reshape(_OnEachPart, name="reshape", takes={"to": INTEGERS, "from": INTEGERS}):
    def change(self, part: Part, use: StepContext) -> Part:
        def resolved(shape: list[int]) -> tuple[int, ...]:
            if shape.count(-1) > 1 or min(shape, default=0) < -1:
                raise ValueError(f"{shape} is not a shape")
            known = prod(dim for dim in shape if dim != -1)
            return tuple(prod(part.source.shape) // max(1, known) if dim == -1 else dim for dim in shape)

        if "from" in self.options and resolved(self.options["from"]) != part.source.shape:
            raise ValueError(f"reshape starts from {self.options['from']}, and got {list(part.source.shape)}")
        source = views.reshaped(part.source, resolved(self.options["to"]))
        return Part(source, part.layout and step_layouts.reshaped(part.layout, part.source.shape, source.shape))

    def inverse(self) -> Step:
        return Reshape(self._from_and_to_swapped())


_LENGTHS = {"to": COUNT, "from": COUNT, "axis": INTEGER}


class Pad(_OnEachPart, name="pad", takes=_LENGTHS):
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


class Trim(_OnEachPart, name="trim", takes=_LENGTHS):
    """Leaves out the end of an axis."""

    def change(self, part: Part, use: StepContext) -> Part:
        axis, length = _axis_and_length(self, part)
        if self.options["to"] >= length:
            raise ValueError(f"an axis of {length} cannot be trimmed to {self.options['to']}")
        return Part(views.Sliced(part.source, axis, 0, self.options["to"]), part.layout)

    def inverse(self) -> Step:
        return Pad(self.options | self._from_and_to_swapped())


def _axis_and_length(step: Step, part: Part) -> tuple[int, int]:
    axis = _axis(step.options.get("axis", 0), len(part.source.shape))
    length = part.source.shape[axis]
    if step.options.get("from", length) != length:
        raise ValueError(f"{step.name} starts from a length of {step.options['from']}, and got {length}")
    return axis, length


class Cast(_OnEachPart, name="cast", takes={"to": DTYPE, "from": DTYPE}):
    def change(self, part: Part, use: StepContext) -> Part:
        if self.options.get("from", part.source.dtype) != part.source.dtype:
            raise ValueError(f"cast starts from {self.options['from']}, and got {part.source.dtype}")
        return Part(views.Converted(part.source, self.options["to"]), part.layout)

    def inverse(self) -> Step:
        return Cast(self._from_and_to_swapped())


class Add(Step, name="add", takes={"amount": AMOUNTS}):
    """Adds a constant. A shifted weight has the same gradient, so its slots stay as they are."""

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        written = self.options["amount"]
        amounts = written if isinstance(written, list) else [written] * len(parts)
        if len(amounts) != len(parts):
            raise ValueError(f"add lists {len(amounts)} amounts, and got {len(parts)} parts")
        _require_known(self, use)
        return [self._shifted(part, amount, use) for part, amount in zip(parts, amounts, strict=True)]

    def inverse(self) -> Step:
        written = self.options["amount"]
        return Add([0 - amount for amount in written] if isinstance(written, list) else 0 - written)

    @staticmethod
    def _shifted(part: Part, amount: float, use: StepContext) -> Part:
        dtype = part.source.dtype
        if not (dtypes.is_inexact(dtype) or (dtypes.integer_range(dtype) and amount == int(amount))):
            raise ValueError(f"{amount} cannot be added to {dtype}; cast it first")
        return (
            Part(views.Shifted(part.source, amount), part.layout) if amount and use.follows is Follows.WEIGHT else part
        )


class Scale(_OnEachPart, name="scale", takes={"factor": FACTOR}):
    """Multiplies by a constant. A weight that is twice as large has half the gradient."""

    def change(self, part: Part, use: StepContext) -> Part:
        if not dtypes.is_inexact(part.source.dtype):
            raise ValueError(f"{part.source.dtype} cannot be scaled; cast it first")
        _require_known(self, use)
        power = {Follows.WEIGHT: 1, Follows.GRADIENT: -1, Follows.SQUARED_GRADIENT: -2}[use.follows]
        return Part(views.Scaled(part.source, self.options["factor"] ** power), part.layout)

    def inverse(self) -> Step:
        return Scale(1 / self.options["factor"])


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
        axis = _axis(self.options["axis"], len(source.shape))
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
        axis = _axis(self.options["axis"], len(parts[0].source.shape))
        sources = _alike(parts, axis)
        sizes = [source.shape[axis] for source in sources]
        # Run backwards, the rule must cut in the same places.
        if sizes != self.options.get("sizes", sizes[:1] * self.options.get("parts", len(sizes))):
            raise ValueError(f"its parts are not as it says; write concatenate = {{ axis = {axis}, sizes = {sizes} }}")
        return Part(views.concatenated(sources, axis), parts[0].layout)


_STACKING = {"over": PLACEHOLDER, "axis": INTEGER, "start": INTEGER}


class Stack(Step, name="stack", takes=_STACKING):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        axis = _axis(self.options.get("axis", 0), len(parts[0].source.shape) + 1)
        return [_relaid(parts[0], views.stacked(_alike(parts), axis), lambda spec: [*spec[:axis], None, *spec[axis:]])]

    def inverse(self) -> Step:
        return Unstack(self.options)


class Unstack(Step, name="unstack", takes=_STACKING):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        part = self._only(parts)
        axis = _axis(self.options.get("axis", 0), len(part.source.shape))
        return [
            _relaid(part, views.picked(part.source, axis, position), lambda spec: spec[:axis] + spec[axis + 1 :])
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


class Same(_OnValues, name="same", takes={"on": TRUE}):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        sources = [part.source for part in parts]
        if all(dtypes.integer_range(source.dtype) for source in sources):  # counters come in several widths
            sources = [views.Converted(source, "int64") for source in sources]
        if views.first_unlike(sources) is not None:
            raise ValueError("the tensors that it takes for copies differ; choose one with a rule of your own")
        return [parts[0]]

    def inverse(self) -> Step:
        return Copy(True)


_POWERS = {"betas": BETAS, "or_more": TRUE}


class CountFromPowers(_OnValues, name="count_from_powers", takes=_POWERS):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        betas = self.options["betas"]
        powers = [float(part.source.read().item()) for part in parts]
        if max(powers) < 1e-37 and "or_more" not in self.options:
            raise ValueError(
                "the run is too long for these powers, which have reached zero. To take the last count that they can "
                f"hold, draft from this checkpoint or write {self.name} = {{ betas = {betas}, or_more = true }}"
            )
        count = round(np.log(max(*powers, 1e-38)) / np.log(float(np.float32(max(betas))))) - 1
        if len(powers) != len(betas) or not np.allclose(powers, _powers(betas, count), rtol=2e-3, atol=1e-37):
            raise ValueError(f"{powers} are not powers of the betas {betas}; put in the betas that training used")
        return [Part(InMemory(np.array(count, np.int64)))]

    def inverse(self) -> Step:
        return PowersFromCount(self.options)


class PowersFromCount(_OnValues, name="powers_from_count", takes=_POWERS):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        powers = _powers(self.options["betas"], int(self._only(parts).source.read().item()))
        return [Part(InMemory(np.array(power, np.float32))) for power in powers]

    def inverse(self) -> Step:
        return CountFromPowers(self.options)


def run(steps: Sequence[Step], parts: Sequence[Part], use: StepContext) -> list[Part]:
    for step in steps:
        if any(part.source.dtype in dtypes.OPAQUE for part in parts):
            raise ValueError(f"{step.name} works on numbers, not on strings or variants")
        shard_regions.require_values([part.source for part in step.values_needed(parts, use)])
        parts = step.apply(parts, use)
    return list(parts)


def _plain(value: Any) -> Any:
    """As TOML would give it."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return axis % ndim


def _relaid(part: Part, source: Source, change: Callable[[list[Any]], list[Any]]) -> Part:
    return Part(source, step_layouts.rearranged(part.layout, len(part.source.shape), change))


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


def _require_known(step: Step, use: StepContext) -> None:
    if use.follows is Follows.UNKNOWN:
        raise ValueError(f"what {step.name} does to this kind of slot is not known; give the slot a rule of its own")


def _members(options: Mapping[str, Any]) -> int:
    listed = sorted([*(n for group in options["groups"] for n in group), *options.get("zero", ())])
    if listed != list(range(len(listed))):
        raise ValueError("groups and zero together must list each part once, counting from 0")
    return len(listed)


def _powers(betas: Sequence[float], count: int) -> list[float]:
    """TF1's Adam keeps beta ** (steps + 1), in float32."""
    return [float(np.float32(beta)) ** (count + 1) for beta in betas]
