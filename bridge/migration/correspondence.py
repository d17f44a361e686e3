"""Which weights of one model are which of another, and on what evidence."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.rules.language import Undecided
from bridge.rules.rule_record import RuleRecord


class WeightGroup(NamedTuple):
    """Weights that go across together. The rule names them literally, or by a pattern that it stacks or unstacks."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    rule: RuleRecord


@dataclass
class Correspondence:
    groups: list[WeightGroup] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    source_asked: set[str] = field(default_factory=set)  # the weights that the questions are about
    target_asked: set[str] = field(default_factory=set)
    assumed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
