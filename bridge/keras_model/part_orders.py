"""The order of the parts of a concatenation or a difference, in terms that every form of a model has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model.architecture_steps import ArchitectureStep
from bridge.keras_model.architecture_traits import Formula, Trait

_KINDS = {Formula.CONCATENATION: "concatenation", Formula.MINUS: "difference"}
_MOST_WALKS = 100  # each may go over all steps


class PartOrders:
    """Those of one function."""

    def __init__(self) -> None:
        self.walks = 0

    def of(self, given: Sequence[Trait], parts: Sequence[ArchitectureStep]) -> Iterator[Trait]:
        """One part may have led to another, as in a skip. Those that ran side by side go by their last layers."""
        kinds = [_KINDS[formula] for formula in given if formula in _KINDS]
        ways = [part.way for part in parts if part.way]
        if not kinds or len(ways) < 2 or self.walks >= _MOST_WALKS:
            return
        names = list(map(_poolings_of, parts))
        if len(set(ways)) > 1 or kinds == ["concatenation"]:  # a norm has the difference of a value and its mean
            self.walks += 1
            starts_early = _comes_of(parts[-1], parts[0])
            if starts_early or _comes_of(parts[0], parts[-1]):
                yield traits.of_a_skip(kinds[0], starts_early)
                return
        if len(set(ways)) > 1:
            names = [f"{way.layer} {name}".strip() for way, name in zip(ways, names, strict=True)]
        if all(names) and len(set(names)) == len(names) <= limits.RANK:
            yield traits.of_an_order(names)


def _poolings_of(part: ArchitectureStep) -> str:
    marks = (traits.MEANS.get(mark, mark) for mark in part.trail.marks if mark.kind == traits.GLOBAL_POOLING)
    return " ".join(sorted({mark.value for mark in marks}))


def _comes_of(step: ArchitectureStep, earlier: ArchitectureStep) -> bool:
    """Or of another step on its way, if the two have other ways."""
    start = earlier.way.start if earlier.way else 0
    pending = [step]
    seen = set()
    while pending:
        for operand in pending.pop().operands:
            if operand is earlier or operand.way == earlier.way != step.way:
                return True
            if operand.way and operand.way.start >= start and operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return False
