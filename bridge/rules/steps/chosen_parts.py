"""The step that applies another to only some of a rule's parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.rules.steps.step import STEPS, Part, Step, StepContext, run
from bridge.rules.steps.step_options import INTEGERS

_OF_WHOLE_RULES = ("stack", "unstack", "copy", "on")


class On(Step, name="on", takes={"parts": INTEGERS, "into": INTEGERS}):
    """`on = { parts = [0, 1], flip = [0] }`. The results take the positions `into`, or else those of the parts."""

    def __init__(self, written: Any) -> None:
        names = [name for name in written if name in STEPS] if isinstance(written, Mapping) else []
        if len(names) != 1 or names[0] in _OF_WHOLE_RULES:
            raise ValueError(f"on needs parts, and one step other than {', '.join(_OF_WHOLE_RULES)}")
        (name,) = names
        super().__init__({option: value for option, value in written.items() if option != name})
        self.step = STEPS[name](written[name])
        self.options[name] = self.step.as_written
        self.parts: list[int] = self.options["parts"]
        self.into: list[int] = self.options.get("into", self.parts)

    @classmethod
    def of(cls, step: Step, parts: Sequence[int], into: Sequence[int]) -> On:
        positions = {"parts": list(parts)} if parts == into else {"parts": list(parts), "into": list(into)}
        return cls({**positions, step.name: step.as_written})

    def apply(self, parts: Sequence[Part], use: StepContext) -> list[Part]:
        _require_positions(self.parts, len(parts))
        results = run([self.step], [parts[position] for position in self.parts], use._replace(outputs=len(self.into)))
        if len(results) != len(self.into):
            raise ValueError(f"{self.step.name} makes {len(results)} parts, so on needs as many positions in into")
        _require_positions(self.into, len(parts) - len(self.parts) + len(results))
        arranged = [part for position, part in enumerate(parts) if position not in self.parts]
        result_at = dict(zip(self.into, results, strict=True))
        for position in sorted(result_at):
            arranged.insert(position, result_at[position])
        return arranged

    def inverse(self) -> Step:
        return On.of(self.step.inverse(), self.into, self.parts)


def _require_positions(positions: Sequence[int], count: int) -> None:
    if not positions or len(set(positions)) < len(positions) or not 0 <= min(positions) <= max(positions) < count:
        raise ValueError(f"on needs different positions among {count} parts, counting from 0, not {positions}")
