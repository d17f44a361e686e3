"""Few patterns for a set of names."""

from __future__ import annotations

from collections.abc import Collection

from bridge.rules.name_index import ancestors
from bridge.rules.patterns import literal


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
