"""The steps between the ways in which optimizers count."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.lazy import np
from bridge.core.sources import InMemory
from bridge.rules.steps.step import OnValues, Part, Step, StepContext
from bridge.rules.steps.step_options import BETAS, COUNT, TRUE, UNITS


class Recount(OnValues, name="recount", takes={"to": UNITS, "from": UNITS, "every": COUNT}):
    """Turns counts of some units into counts of others, where an update takes `every` batches.

    "pending" are the batches since the last update. "calls" are a loop's steps, some of which may have been skipped.
    """

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        units = self.options.get("from", ["batches"] * len(parts))
        if len(units) != len(parts) or any(part.source.shape for part in parts):
            raise ValueError(f"recount takes one number for each of {units}")
        given = [(unit, int(part.source.read().item())) for unit, part in zip(units, parts, strict=True)]
        counts = self._counts(dict(given))
        if any(counts[unit] != count for unit, count in given):
            listed = ", ".join(f"{count} {unit}" for unit, count in given)
            raise ValueError(
                f"{listed} are not the counts of one run that updates every {self.options.get('every', 1)} batches. "
                "Draft the rules from this run"
            )
        return [Part(InMemory(np.array(counts[unit], np.int64))) for unit in self.options["to"]]

    def inverse(self) -> Step:
        return Recount(self.options | self._from_and_to_swapped())

    def _counts(self, given: dict[str, int]) -> dict[str, int]:
        every = self.options.get("every", 1)
        if "batches" in given:
            batches = given["batches"]
        elif "updates" in given and ("pending" in given or every == 1):
            batches = given["updates"] * every + given.get("pending", 0)
        elif "calls" in given:
            batches = given["calls"]
        else:
            raise ValueError("recount needs a count of batches, or one of updates and one of pending batches")
        updates, pending = divmod(batches, every)
        return {"batches": batches, "updates": updates, "pending": pending, "calls": given.get("calls", batches)}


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
