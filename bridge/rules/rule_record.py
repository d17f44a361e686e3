"""One rule, checked and as plain data."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import RuleError
from bridge.rules.patterns import pattern
from bridge.rules.steps import STEPS, Stack, Step, Unstack


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RuleError(f"{label}: {error}") from error


def check_fields(given: Iterable[str], allowed: Collection[str]) -> None:
    for name in given:
        if name not in allowed:
            near = difflib.get_close_matches(str(name), allowed, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(allowed)}"
            raise ValueError(f"there is no field {name!r}; {hint}")


def texts(value: Any, what: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{what} must be text, or a list of texts, not {value!r}")
    return tuple(items)


@dataclass(frozen=True)
class RuleRecord:
    """One rule: the patterns that it takes and makes, and the steps between."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    drop: bool = False
    layout: tuple[tuple[str, ...], ...] | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> RuleRecord:
        check_fields(fields, ["from", "to", "drop", "layout", "steps", *STEPS])
        if "from" not in fields:
            raise ValueError("it has no from")
        sources, to, drop = texts(fields["from"], "from"), fields.get("to"), fields.get("drop", False)
        steps, layout = tuple(_steps(fields)), _layout(fields.get("layout"))
        if not isinstance(drop, bool):
            raise ValueError(f"drop must be true or false, not {drop!r}")
        if drop == (to is not None or bool(steps) or layout is not None):
            raise ValueError("it must either drop, or have a to, a layout or a step")
        if to is not None and "" in texts(to, "to") and "" not in sources:
            raise ValueError("its to is empty. Give a name or, to leave the tensor out, write drop = true")
        rule = cls(sources, sources if to is None else texts(to, "to"), steps, drop, layout)
        rule._check_placeholders()
        return rule

    @property
    def stack(self) -> Stack | None:
        return next((step for step in self.steps if isinstance(step, Stack)), None)

    @property
    def unstack(self) -> Unstack | None:
        return next((step for step in self.steps if isinstance(step, Unstack)), None)

    def label(self, number: int) -> str:
        return f"rule {number} (from {' + '.join(self.sources)!r})"

    def inverse(self) -> RuleRecord:
        if self.drop:
            raise ValueError("what it drops cannot be brought back. List those names under source_only instead")
        for target in self.targets:
            if lost := pattern(self.sources[0]).placeholders - pattern(target).placeholders - _over(self.stack):
                raise ValueError(f"to does not have {{{min(lost)}}}, so the old names cannot be told")
        return RuleRecord(self.targets, self.sources, tuple(step.inverse() for step in reversed(self.steps)))

    def fields(self) -> dict[str, Any]:
        """As a rules file has it."""
        fields: dict[str, Any] = {"from": _one_or_list(self.sources)}
        if self.drop:
            fields["drop"] = True
        else:
            fields["to"] = _one_or_list(self.targets)
        shorthand = {step.name: step.as_written for step in self.steps}
        if len(shorthand) == len(self.steps):
            fields |= shorthand
        else:
            fields["steps"] = [{step.name: step.as_written} for step in self.steps]
        if self.layout is not None:
            fields["layout"] = [_one_or_list(axes) if axes else "-" for axes in self.layout]
        return fields

    def _check_placeholders(self) -> None:
        if not self.sources or not self.targets:
            raise ValueError("from and to must not be empty")
        known = pattern(self.sources[0]).placeholders
        if any(pattern(source).placeholders != known for source in self.sources):
            raise ValueError("all its from patterns must have the same placeholders")
        if any(sum(isinstance(step, kind) for step in self.steps) > 1 for kind in (Stack, Unstack)):
            raise ValueError("it may stack once, and unstack once")
        stacked, unstacked = _over(self.stack), _over(self.unstack)
        for target in self.targets:
            used = pattern(target).placeholders
            if not stacked <= known - used or not unstacked <= used - known:
                raise ValueError(
                    "stack is over a placeholder that only from has, and unstack over one that only to has"
                )
            if unknown := used - known - unstacked:
                raise ValueError(f"to uses {{{min(unknown)}}}, which from does not have")
        if (stacked and len(self.sources) > 1) or (unstacked and len(self.targets) > 1):
            raise ValueError("stack takes one from pattern, and unstack one to pattern")


def _over(step: Stack | Unstack | None) -> set[str]:
    return set() if step is None else {step.options["over"]}


def _steps(fields: Mapping[str, Any]) -> Iterator[Step]:
    """In the order written, whether as fields or under `steps`."""
    for name, value in fields.items():
        if name in STEPS:
            yield STEPS[name](value)
        elif name == "steps":
            if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) and item for item in value):
                raise ValueError(f"steps must be a list like [{{ transpose = [1, 0] }}], not {value!r}")
            for item in value:
                check_fields(item, STEPS)
                yield from _steps(item)


def _layout(written: Any) -> tuple[tuple[str, ...], ...] | None:
    if written is None:
        return None
    if not isinstance(written, list | tuple):
        raise ValueError(f'layout must be a list like ["x", "-"], not {written!r}')
    return tuple(() if axes in (None, "", "-") else texts(axes, "layout") for axes in written)


def _one_or_list(names: Sequence[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else list(names)
