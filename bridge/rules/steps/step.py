"""What a rule does to values. Each step is one class: its options, its lazy effect on some parts, and its inverse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from bridge.core import dtypes
from bridge.core.layout import Layout
from bridge.core.optimizer_names import Follows
from bridge.core.sources import Source
from bridge.reads import shard_regions
from bridge.rules.steps.step_layouts import rearranged
from bridge.rules.steps.step_options import (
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


class OnEachPart(Step):
    """A step that changes each part by itself."""

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        return [self.change(part, use) for part in parts]

    @abstractmethod
    def change(self, part: Part, use: StepContext) -> Part: ...


class OnValues(Step):
    """A step that reads all of its parts."""

    def values_needed(self, parts: Sequence[Part], use: StepContext) -> Sequence[Part]:
        return parts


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


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return axis % ndim


def relaid(part: Part, source: Source, change: Callable[[list[Any]], list[Any]]) -> Part:
    return Part(source, rearranged(part.layout, len(part.source.shape), change))
