"""Which tensors of one model are which of another, and on what evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.core.errors import some
from bridge.migration.conventions.forms import Layer
from bridge.rules.language import SlotRule, Undecided
from bridge.rules.rule_record import RuleRecord


class WeightGroup(NamedTuple):
    """Tensors that go across together. With no targets they stay behind, and with no sources they keep their values."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    rule: RuleRecord | None = None  # None where the draft need not write one


class TensorNames(NamedTuple):
    """Some tensors of the source, and some of the target."""

    sources: Collection[str] = ()
    targets: Collection[str] = ()


class Note(NamedTuple):
    """A remark on something that cannot make a tensor wrong."""

    text: str
    subject: str = ""


class Guess(NamedTuple):
    """Something that a draft rests on and that nothing has proved."""

    text: str
    subject: str = ""
    about: TensorNames | None = None  # what a check must test to prove it; None if no check of outputs can
    shows_in_training: bool = False  # then a few training steps that agree prove it

    def is_proved_by(self, tested: TensorNames, trains_the_same: bool) -> bool:
        if self.about is None:
            return self.shows_in_training and trains_the_same
        has_sources = all(name in tested.sources for name in self.about.sources)
        return has_sources and all(name in tested.targets for name in self.about.targets)


@dataclass
class Correspondence:
    """What one kind of evidence says: the user's rules or answers, dataflow, names, or optimizers' slots."""

    groups: list[WeightGroup] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    source_asked: set[str] = field(default_factory=set)  # the weights that the questions are about
    target_asked: set[str] = field(default_factory=set)
    guesses: list[Guess] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    moves: list[SlotRule] = field(default_factory=list)
    layers: list[tuple[Layer, Layer]] = field(default_factory=list)  # those that a convention's recipe joined
    source_only: set[str] = field(default_factory=set)
    target_only: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.sent: dict[str, Sequence[str]] = {}  # each settled tensor of the source: where it goes
        self.filled: dict[str, Sequence[str]] = {}  # each of the target: where it comes from
        for group in self.groups:
            self._index(group)

    def settle(self, sources: Iterable[str], targets: Iterable[str], rule: RuleRecord | None = None) -> None:
        group = WeightGroup(tuple(sources), tuple(targets), rule)
        self.groups.append(group)
        self._index(group)

    def is_open(self, sources: Iterable[str], targets: Iterable[str]) -> bool:
        return not any(name in self.sent for name in sources) and not any(name in self.filled for name in targets)

    def note(self, text: str, *subjects: str) -> None:
        self.notes += [Note(text, subject) for subject in subjects or [""]]

    def assume(self, text: str, *subjects: str, about: TensorNames | None = None) -> None:
        self.guesses += [Guess(text, subject, about) for subject in subjects or [""]]

    def assume_until_trained(self, text: str, subject: str) -> None:
        self.guesses.append(Guess(text, subject, shows_in_training=True))

    def _index(self, group: WeightGroup) -> None:
        self.sent.update(dict.fromkeys(group.sources, group.targets))
        self.filled.update(dict.fromkeys(group.targets, group.sources))


def merged(*findings: Correspondence) -> Correspondence:
    """The first to settle a tensor has it. What later ones pair, ask or guess about that tensor is dropped."""
    total = Correspondence()
    for found in findings:
        answered = {source.name for source, _ in total.layers}
        total.undecided += [question for question in found.undecided if question.source not in answered]
        total.guesses += [guess for guess in found.guesses if _still_matters(guess, total)]
        open_groups = [group for group in found.groups if total.is_open(group.sources, group.targets)]
        for group in open_groups:
            total.settle(*group)
        total.source_asked |= found.source_asked
        total.target_asked |= found.target_asked
        total.notes += found.notes
        total.moves += found.moves
        total.layers += found.layers
        total.source_only |= found.source_only
        total.target_only |= found.target_only
    return total


def _still_matters(guess: Guess, earlier: Correspondence) -> bool:
    if guess.about is None or not guess.about.sources:
        return True
    return not all(name in earlier.sent for name in guess.about.sources)


def as_lines(remarks: Iterable[Note | Guess], most_subjects: int) -> list[str]:
    """Subjects with the same remark share a line."""
    subjects: dict[str, dict[str, None]] = defaultdict(dict)
    for remark in remarks:
        subjects[remark.text][remark.subject] = None
    lines = []
    for text, named in subjects.items():
        names = [name for name in named if name]
        lines.append(f"{some(names, most_subjects)}: {text}" if names else text)
    return lines
