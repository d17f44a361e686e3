"""The few patterns that mean exactly what a long list of literal rules, or of names, means."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from bridge.rules.name_index import NameIndex, ancestors, unboxed
from bridge.rules.patterns import literal, pattern
from bridge.rules.rule_record import RuleRecord

_NUMBER = re.compile(r"(?<!\d)\d+(?![\dd])")


def condensed(rules: Sequence[RuleRecord], sources: Collection[str], targets: Collection[str]) -> list[RuleRecord]:
    """A pattern is used only if it matches nothing, among all names of either side, but the rules that it replaces."""
    covered: dict[str, set[int]] = defaultdict(set)
    generals: dict[str, RuleRecord] = {}
    for position, rule in enumerate(rules):
        for general in _generalisations(rule):
            text = repr(general.fields())
            generals[text] = general
            covered[text].add(position)
    chosen: dict[int, RuleRecord] = {}
    left = set(range(len(rules)))
    indexes = _index(sources), _index(targets)
    for text, positions in sorted(covered.items(), key=lambda item: -len(item[1])):
        general = generals[text]
        if len(positions) > 1 and positions <= left and _is_exact(general, [rules[at] for at in positions], *indexes):
            chosen[min(positions)] = general
            left -= positions
    return [chosen.get(position, rule) for position, rule in enumerate(rules) if position in left or position in chosen]


def _index(names: Collection[str]) -> NameIndex:
    """By every spelling that a rule can match."""
    return NameIndex([*((name, name) for name in names), *((box, name) for name, box in unboxed(names).items())])


def _is_exact(general: RuleRecord, replaced: Sequence[RuleRecord], sources: NameIndex, targets: NameIndex) -> bool:
    for texts, names in ((general.sources, sources), (general.targets, targets)):
        if any(len(names.matching(text)) != len(replaced) for text in texts):
            return False
    for rule in replaced:
        values = pattern(general.sources[0]).match(rule.sources[0])
        filled = [pattern(text).fill(values) for text in (*general.sources, *general.targets)] if values else None
        if filled != [*rule.sources, *rule.targets]:
            return False
    return True


def _generalisations(rule: RuleRecord) -> Iterator[RuleRecord]:
    names = [*rule.sources, *rule.targets]
    if any("{" in name or "}" in name for name in names):
        return
    suffixes = [":0" if name.endswith(":0") else "" for name in names]
    for numbered in _numbered([name.removesuffix(":0") for name in names]):
        for stems in _with_shared_ending(numbered):
            texts = [stem + suffix for stem, suffix in zip(stems, suffixes, strict=True)]
            if texts != names:
                yield replace(
                    rule, sources=tuple(texts[: len(rule.sources)]), targets=tuple(texts[len(rule.sources) :])
                )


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


def covering(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """Patterns that match exactly the chosen ones among all the names: the largest subtrees that hold nothing else."""
    if not chosen:
        return []
    mixed = {place for name in names if name not in chosen for place in ancestors(name)}
    patterns = []
    for name in names:
        if name in chosen:
            subtree = next((place for place in ancestors(name)[:-1] if place and place not in mixed), None)
            patterns.append(literal(name) if subtree is None else f"{literal(subtree)}/{{rest*}}")
    return list(dict.fromkeys(patterns))
