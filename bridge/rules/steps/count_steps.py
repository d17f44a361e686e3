"""The steps between the ways in which optimizers count."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.lazy import np
from bridge.core.sources import InMemory
from bridge.rules.steps.step import OnValues, Part, Step, StepContext
from bridge.rules.steps.step_options import (
    BETAS,
    TRUE,
)

_POWERS = {"betas": BETAS, "or_more": TRUE}


class CountFromPowers(OnValues, name="count_from_powers", takes=_POWERS):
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


class PowersFromCount(OnValues, name="powers_from_count", takes=_POWERS):
    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        powers = _powers(self.options["betas"], int(self._only(parts).source.read().item()))
        return [Part(InMemory(np.array(power, np.float32))) for power in powers]

    def inverse(self) -> Step:
        return CountFromPowers(self.options)


def _powers(betas: Sequence[float], count: int) -> list[float]:
    """TF1's Adam keeps beta ** (steps + 1), in float32."""
    return [float(np.float32(beta)) ** (count + 1) for beta in betas]
