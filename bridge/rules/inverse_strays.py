"""Finds the tensors that a rule's inverse would take although the rule did not make them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bridge.rules.name_index import NameIndex
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import RuleRecord


def outline(rule: RuleRecord) -> str:
    return f"{' + '.join(rule.sources)} -> {' + '.join(rule.targets)}"


def strays(rules: Sequence[RuleRecord], makers: Mapping[str, tuple[int, str]]) -> dict[str, str]:
    """For each such tensor, the outline of the inverse rule.

    `makers` has, for each tensor that the rules gave, the number of its rule, or 0, and its name before.
    """
    try:
        inverses = [rule.inverse() for rule in rules]
    except ValueError:
        return {}  # these rules have no inverse, and say so when asked for it
    index = NameIndex.of(makers)
    seen = set()
    found = {}
    for number, inverse in enumerate(inverses, 1):
        for text in inverse.sources:
            for name, values in index.matching(text).items():
                maker, before = makers[name]
                if name not in seen and maker != number:
                    steps = [(step.name, step.options) for step in inverse.steps]
                    wanted = [(step.name, step.options) for step in inverses[maker - 1].steps] if maker else []
                    if steps != wanted or inverse.unstack or pattern(inverse.targets[0]).fill(values) != before:
                        found[name] = outline(inverse)
                seen.add(name)
    return found
