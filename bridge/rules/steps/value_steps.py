"""The steps that change each value of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core import dtypes
from bridge.core.lazy import np
from bridge.core.optimizer_names import Follows
from bridge.core.sources import InMemory
from bridge.reads import views
from bridge.rules.steps.step import OnEachPart, OnValues, Part, Step, StepContext
from bridge.rules.steps.step_options import AMOUNTS, DTYPE, FACTOR, TRUE


class Cast(OnEachPart, name="cast", takes={"to": DTYPE, "from": DTYPE}):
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


class Scale(OnEachPart, name="scale", takes={"factor": FACTOR}):
    """Multiplies by a constant. A weight that is twice as large has half the gradient."""

    def change(self, part: Part, use: StepContext) -> Part:
        if not dtypes.is_inexact(part.source.dtype):
            raise ValueError(f"{part.source.dtype} cannot be scaled; cast it first")
        _require_known(self, use)
        power = {Follows.WEIGHT: 1, Follows.GRADIENT: -1, Follows.SQUARED_GRADIENT: -2}[use.follows]
        return Part(views.Scaled(part.source, self.options["factor"] ** power), part.layout)

    def inverse(self) -> Step:
        return Scale(1 / self.options["factor"])


class AppendMean(OnValues, name="append_mean", takes={"on": TRUE}):
    """Gives a tensor, and its mean as a vector of one number."""

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        part = self._only(parts)
        values = part.source.read()
        return [part, Part(InMemory(np.array([values.mean(dtype=np.float64)], values.dtype)))]

    def inverse(self) -> Step:
        return DropMean(True)


class DropMean(Step, name="drop_mean", takes={"on": TRUE}):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        if len(parts) != 2 or parts[1].source.shape != (1,):
            raise ValueError("drop_mean takes a tensor, and its mean as a vector of one number")
        return [parts[0]]

    def inverse(self) -> Step:
        return AppendMean(True)


def _require_known(step: Step, use: StepContext) -> None:
    if use.follows is Follows.UNKNOWN:
        raise ValueError(f"what {step.name} does to this kind of slot is not known; give the slot a rule of its own")
