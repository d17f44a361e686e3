"""The learning rate by which a `[[slot]]` multiplies or divides, read from the checkpoint that is being loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import isclose, isfinite
from typing import Any, NamedTuple

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import DamagedError, RuleError
from bridge.core.lazy import np
from bridge.core.sources import InMemory
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.rules.rule_record import check_fields
from bridge.rules.slot_trees import is_optimizer_state

Lookup = Callable[[str], TensorRecord | None]  # the tensor of a name, in the source or in what rules make of it


class LearningRate(NamedTuple):
    """A rate as it was at drafting, and where to read it, or to see that it still holds."""

    value: float
    tensor: str = ""  # that holds it, on either side
    counter: str = ""  # under a schedule, `value` holds only while this tensor is at `step`
    step: int = -1

    @classmethod
    def parse(cls, fields: Any) -> LearningRate:
        if not isinstance(fields, Mapping):
            raise ValueError(f'a rate is a table like {{ value = 0.1, tensor = "optimizer/rate" }}, not {fields!r}')
        check_fields(fields, cls._fields)
        if type(fields.get("value")) not in (int, float) or not _is_usable(fields["value"]):
            raise ValueError("a rate needs a value, which is a number other than zero")
        rate = cls(**fields)
        if not (isinstance(rate.tensor, str) and isinstance(rate.counter, str) and type(rate.step) is int):
            raise ValueError("a rate's tensor and counter are names, and its step is an integer")
        return rate

    def as_written(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}

    def in_source(self, lookup: Lookup, path: str) -> float | None:
        """The rate that this checkpoint has reached, or None if it does not say."""
        if self.tensor and (stored := value_of(lookup(self.tensor))) is not None:
            if not _is_usable(stored):
                raise RuleError(
                    f"momentum cannot be rescaled: the learning rate in {path} is {stored}. "
                    "Use another step, or draft with optimizer=False"
                )
            return stored
        if not self.counter:
            return None
        step = value_of(lookup(self.counter))
        if step != self.step:
            found = "counts no steps" if step is None else f"is at step {step:.0f}"
            raise RuleError(
                f"the rules rescale momentum by the rate that a schedule had at step {self.step}, and {path} {found}. "
                "Draft them again from this checkpoint"
            )
        return self.value

    def as_tensor(self) -> TensorRecord:
        source = InMemory(np.array(self.value, np.float32))
        return TensorRecord(self.tensor, source, tree.split(self.tensor), self.tensor, role=Role(Purpose.OPTIMIZER))

    def require_in_target(self, target: CheckpointRecord) -> None:
        """Where the source has no rate, training goes on at the target's."""
        if not any(map(is_optimizer_state, target.tensors)):
            return
        found = target.candidates(self.tensor) or target.candidates(f"{self.tensor}/value")
        stored = value_of(found[0]) if len(found) == 1 else None
        rescaled = f"the rules rescale momentum for the learning rate {self.value:g}"
        if stored is None:
            raise RuleError(
                f"{rescaled}, and {target.path} has no value for {self.tensor} to confirm it. Give the target the rate "
                "that training has reached as a real number, or draft the rules from this target"
            )
        if not isclose(stored, self.value, rel_tol=1e-6):
            raise RuleError(
                f"{rescaled}, and the {self.tensor} of {target.path} is {stored:g}. "
                "Set it to the rate that training has reached, and draft them again"
            )


def of_this_checkpoint(left_behind: Iterable[TensorRecord]) -> Iterator[str]:
    """Notes, since a draft's own notes have the rate of the day that it was made."""
    for tensor in left_behind:
        is_a_rate = tensor.name.endswith("learning_rate") and dtypes.is_inexact(tensor.source.dtype)
        if is_a_rate and (rate := value_of(tensor)):
            yield f"in this checkpoint, {tensor.name} is {rate:g}, and it is left behind"


def value_of(tensor: TensorRecord | None) -> float | None:
    """The number in a scalar, or None if there is none to read."""
    if tensor is None or tensor.shape:
        return None
    try:
        return float(str(tensor.read()[()]))  # 0.01, where float() would give 0.009999999776
    except DamagedError:  # a target's values may be abstract
        return None


def _is_usable(rate: float) -> bool:
    return isfinite(rate) and rate != 0
