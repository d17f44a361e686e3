"""`[trains_alike]`: the counts and rates at which a training check holds, and the refusal of checkpoints at others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError
from bridge.rules.learning_rates import value_of
from bridge.rules.verdicts import ACCEPT

Spans = Mapping[str, tuple[float, float]]  # the least and the most, for a tensor's name or for a difference of two
MINUS = " - "


def parsed(spans: Any) -> Spans:
    if not isinstance(spans, Mapping) or not all(map(_is_span, spans.values())):
        raise ValueError(f"trains_alike must give each name two numbers, the least and the most, not {spans!r}")
    return {name: (least, most) for name, (least, most) in spans.items()}


def _is_span(span: Any) -> bool:
    return isinstance(span, list | tuple) and len(span) == 2 and all(type(end) in (int, float) for end in span)


def refuse_others(
    spans: Spans, source: CheckpointRecord, result: CheckpointRecord, is_left_behind: Callable[[str], bool]
) -> None:
    """Reversed rules find the tensors in their result. A rate that the rules leave behind must be in the source."""

    def stored(name: str) -> float | None:
        return value_of(source.by_name.get(name) or result.by_name.get(name))

    for text, (least, most) in spans.items():
        first, _, second = text.partition(MINUS)
        value = stored(first)
        taken = stored(second) if second else 0
        if value is None and is_left_behind(first):
            raise RuleError(
                f"the two models train alike where {text} is {_in_words(least, most)}, and {source.path} does not hold "
                f"it. Use a TF checkpoint of the run. Or, if you know that it is so, {ACCEPT}"
            )
        if value is not None and taken is not None and not least <= value - taken <= most:
            raise RuleError(
                f"the two models train alike where {text} is {_in_words(least, most)}, and in {source.path} it is "
                f"{value - taken:,.10g}. Make the port follow that, and draft the rules from a model that has restored "
                f"this checkpoint. For the weights alone, pass optimizer=False. Or else {ACCEPT}"
            )


def _in_words(least: float, most: float) -> str:
    if least == most:
        return f"{least:,.10g}"
    return f"{least:,.10g} or more" if most == inf else f"{least:,.10g} to {most:,.10g}"
