"""Shortens a list of literal rules with patterns that mean exactly the same, in both directions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from bridge.mapping.patterns import pattern
from bridge.mapping.rules import Rule

_NUMBER = re.compile(r"(?<!\d)\d+(?![\dd])")


def condensed(rules: Sequence[Rule], sources: Collection[str], targets: Collection[str]) -> list[Rule]:
    """A pattern is used only if it matches nothing, among all names of either side, but the rules that it replaces."""
    covered: dict[Rule, set[int]] = defaultdict(set)
    for position, rule in enumerate(rules):
        for general in _generalisations(rule):
            covered[general].add(position)
    chosen: dict[int, Rule] = {}
    left = set(range(len(rules)))
    for general, positions in sorted(covered.items(), key=lambda item: -len(item[1])):
        replaced = [rules[position] for position in positions]
        if len(positions) > 1 and positions <= left and _is_exact(general, replaced, sources, targets):
            chosen[min(positions)] = general
            left -= positions
    return [chosen.get(position, rule) for position, rule in enumerate(rules) if position in left or position in chosen]


def _is_exact(general: Rule, replaced: Sequence[Rule], sources: Collection[str], targets: Collection[str]) -> bool:
    for texts, names in ((general._sources, sources), (general._targets, targets)):
        if any(sum(pattern(text).match(name) is not None for name in names) != len(replaced) for text in texts):
            return False
    for rule in replaced:
        values = pattern(general._sources[0]).match(rule._sources[0])
        filled = [pattern(text).fill(values) for text in (*general._sources, *general._targets)] if values else None
        if filled != [*rule._sources, *rule._targets]:
            return False
    return True


def _generalisations(rule: Rule) -> Iterator[Rule]:
    names = [*rule._sources, *rule._targets]
    if any("{" in name or "}" in name for name in names):
        return
    for numbered in _numbered(names):
        for texts in _with_shared_ending(numbered):
            if texts != names:
                yield rule._with_names(texts[: len(rule._sources)], texts[len(rule._sources) :], rule._steps)


def _numbered(names: list[str]) -> Iterator[list[str]]:
    """The names as they are, then with the first few of the numbers that they all start with as placeholders."""
    yield names
    for placeholder in ("{i}", "{j}", "{k}"):
        found = [_NUMBER.search(name) for name in names]
        if len({number and number[0] for number in found}) > 1 or not found[0]:
            return
        names = [_NUMBER.sub(placeholder, name, count=1) for name in names]
        yield names


def _with_shared_ending(names: list[str]) -> Iterator[list[str]]:
    yield names
    parts = [name.split("/") for name in names]
    for count in range(1, min(map(len, parts))):
        if len({segments[-count] for segments in parts}) > 1:
            return
        ending = "{weight}" if count == 1 else "{rest*}"
        general = ["/".join([*segments[:-count], ending]) for segments in parts]
        if len({frozenset(pattern(text).placeholders) for text in general}) == 1:
            yield general
