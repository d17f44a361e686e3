"""What a draft has come to so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bridge.core.errors import some
from bridge.rules.language import SlotRule, Undecided
from bridge.rules.rule_record import RuleRecord


class Remarks:
    """Layers with the same remark share a line."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, remark: str, *names: str) -> None:
        self._names[remark] += names

    def lines(self, most: int) -> list[str]:
        return [f"{some(names, most)}: {remark}" if names else remark for remark, names in self._names.items()]


@dataclass
class Findings:
    rules: list[RuleRecord] = field(default_factory=list)
    moves: list[SlotRule] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    assumed: Remarks = field(default_factory=Remarks)
    notes: Remarks = field(default_factory=Remarks)
    sent: dict[str, Sequence[str]] = field(default_factory=dict)  # each settled tensor of the source: where it goes
    filled: dict[str, Sequence[str]] = field(default_factory=dict)  # each of the target: where it comes from
    source_only: set[str] = field(default_factory=set)
    target_only: set[str] = field(default_factory=set)

    def settle(self, sources: Sequence[str], targets: Sequence[str], rule: RuleRecord) -> None:
        self.rules.append(rule)
        self.sent.update(dict.fromkeys(sources, targets))
        self.filled.update(dict.fromkeys(targets, sources))

    def is_open(self, sources: Sequence[str], targets: Sequence[str]) -> bool:
        return not any(name in self.sent for name in sources) and not any(name in self.filled for name in targets)
