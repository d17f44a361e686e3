"""Pairs slots one by one: those in no tree, and those of their own shapes, such as Adafactor's rows and columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from bridge.migration.training.fresh_runs import SAME_DECAY, FreshRun
from bridge.migration.training.step_sizes import factor_between, size
from bridge.migration.training.trainee import Arrays
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.steps import AppendMean, DropMean, Reshape, Scale, Step, Transpose

_MOST_AXES = 5  # that are tried in every order
_MOST_UNCLEAR = 256  # slots that each cost a step


class Partner(NamedTuple):
    """The source's slot for one of the target's. `axes` is the order of those of its axes that are longer than 1."""

    name: str
    axes: tuple[int, ...]
    factor: float


class LooseSlots:
    """Those of one side's slots that are still to be paired."""

    def __init__(self, run: FreshRun, values: Arrays, names: Collection[str]) -> None:
        self.run = run
        self.values = values
        self.left = dict.fromkeys(names)
        self.idle: set[str] = set()
        self.means: dict[str, str] = {}  # a slot, and another that is only its mean
        self.weights: dict[str, set[str]] = {}
        self.families = {name: re.sub(r"\d+", "", name) for name in names}
        for tree, slots in run.side.parts.trees(names).items():
            for weight, name in slots.items():
                self.weights[name] = {weight}
                self.families[name] = tree.prefix
        self.outline = cache(self._outline)
        self._decays: dict[str, float] = {}

    def decay(self, name: str) -> float:
        if name not in self._decays:
            self._decays |= self.run.decays(
                [other for other in self.left if self.families[other] == self.families[name]]
            )
        return self._decays[name]

    def set_idle_aside(self) -> None:
        self.idle |= self.run.idle(self.left)
        self.left = {name: None for name in self.left if name not in self.idle}

    def try_each(self) -> None:
        """Shows whose slot each is where its name does not, and which of them are idle."""
        for name in list(self.left):
            affected = self.run.affected_by([name])
            self.weights.setdefault(name, affected.intersection(self.run.side.parts.weights))
            if not affected:
                self.idle.add(name)
                del self.left[name]

    def set_means_aside(self, paired: Collection[str]) -> None:
        """A kernel of one column has a slot for that column in Keras's Adafactor, and none in Optax's."""
        for name in [name for name in self.left if self.values[name].shape == (1,)]:
            vectors = [other for other in paired if self.values[other].ndim == 1 and other not in self.means]
            whole = [v for v in vectors if np.isclose(self.values[v].mean(), self.values[name][0], atol=0)]
            if len(whole) == 1:
                self.means[whole[0]] = name
                del self.left[name]

    def _outline(self, name: str) -> float:
        """A number that no factor and no order of axes changes."""
        return float(np.abs(self.values[name]).max(initial=0)) / (size(self.values[name]) or 1)


class SingleSlotPairer:
    """`sent` has the target's weights for each of the source's. `partners` are by the target's names."""

    def __init__(self, ours: LooseSlots, theirs: LooseSlots, sent: Mapping[str, Sequence[str]]) -> None:
        self.ours = ours
        self.theirs = theirs
        self.sent = sent
        self.partners: dict[str, Partner] = {}

    def pair(self) -> bool:
        """Whether each slot that either side reads has found one partner."""
        found = {name: fitting[0] for name in self.theirs.left if len(fitting := self._fitting(name)) == 1}
        uses = Counter(partner.name for partner in found.values())
        for name, partner in found.items():
            if uses[partner.name] == 1:
                self._settle(name, partner)
        self.ours.set_idle_aside()
        self.theirs.set_idle_aside()
        for name in list(self.theirs.left):
            is_tied = name in self.theirs.weights and all(other in self.ours.weights for other in self._alike(name))
            if is_tied and not self._fitting(name):
                self._settle_by_its_weight(name)
        if len(self.ours.left) + len(self.theirs.left) > _MOST_UNCLEAR:
            return False
        self.ours.try_each()
        self.theirs.try_each()
        for name in list(self.theirs.left):
            self._settle_by_its_weight(name)
        self.ours.set_means_aside([partner.name for partner in self.partners.values()])
        self.theirs.set_means_aside(self.partners)
        return not self.theirs.left and not self.ours.left

    def rules(self) -> Iterator[RuleRecord]:
        for name, partner in self.partners.items():
            sources = [partner.name]
            targets = [name]
            steps = list(_steps(partner, self.ours.values[partner.name].shape, self.theirs.values[name].shape))
            if partner.name in self.ours.means:
                sources.append(self.ours.means[partner.name])
                steps.insert(0, DropMean(True))
            if name in self.theirs.means:
                targets.append(self.theirs.means[name])
                steps.append(AppendMean(True))
            yield RuleRecord(tuple(map(literal, sources)), tuple(map(literal, targets)), tuple(steps))

    def _settle(self, name: str, partner: Partner) -> None:
        self.partners[name] = partner
        del self.ours.left[partner.name], self.theirs.left[name]

    def _alike(self, name: str) -> list[str]:
        """The source's slots of its size that are not known to be another weight's."""
        alike = []
        for other in self.ours.left:
            if self.ours.values[other].size != self.theirs.values[name].size:
                continue
            if other in self.ours.weights and name in self.theirs.weights:
                reached = {sent for weight in self.ours.weights[other] for sent in self.sent.get(weight, [weight])}
                if reached.isdisjoint(self.theirs.weights[name]):
                    continue
            alike.append(other)
        return alike

    def _fitting(self, name: str) -> list[Partner]:
        """Two slots of one weight may be nearly multiples, and one number is a multiple of any other."""
        wanted = self.theirs.values[name].squeeze()
        fitting = []
        for other in self._alike(name):
            if not np.isclose(self.ours.outline(other), self.theirs.outline(name), 0.05):
                continue
            values = self.ours.values[other].squeeze()
            if values.ndim > _MOST_AXES:
                continue
            for axes in permutations(range(values.ndim)):
                moved = values.transpose(axes)
                if moved.shape == wanted.shape and (factor := factor_between(moved, wanted)):
                    fitting.append(Partner(other, axes, factor))
        exact = [partner for partner in fitting if abs(partner.factor) == 1]
        fitting = exact if exact or wanted.size == 1 else fitting
        if len(fitting) > 1:
            decay = self.theirs.decay(name)
            fitting = [partner for partner in fitting if abs(self.ours.decay(partner.name) - decay) < SAME_DECAY]
        return fitting

    def _settle_by_its_weight(self, name: str) -> None:
        """A gradient that is zero but for rounding shows nothing, so such a slot does as its kin do."""
        fitting = self._fitting(name)
        if len(fitting) == 1:
            self._settle(name, fitting[0])
            return
        kin = {}
        for paired, partner in self.partners.items():
            if self.theirs.families[paired] == self.theirs.families[name]:
                kin[self.ours.families[partner.name]] = partner.factor
        alike = self._alike(name)
        if len(alike) > 1:
            alike = [other for other in alike if self.ours.families[other] in kin]
        if len(alike) != 1:
            return
        shape = self.ours.values[alike[0]].squeeze().shape
        if shape == self.theirs.values[name].squeeze().shape and len(set(shape)) == len(shape):
            self._settle(name, Partner(alike[0], tuple(range(len(shape))), kin.get(self.ours.families[alike[0]], 1.0)))


def _steps(partner: Partner, start: tuple[int, ...], end: tuple[int, ...]) -> Iterator[Step]:
    """With a step of its own, however idle, a slot does not take its weight's."""
    if list(partner.axes) == sorted(partner.axes):
        yield Reshape({"from": start, "to": end})
    else:
        squeezed = tuple(length for length in start if length != 1)
        moved = tuple(squeezed[axis] for axis in partner.axes)
        if squeezed != start:
            yield Reshape({"from": start, "to": squeezed})
        yield Transpose(partner.axes)
        if moved != end:
            yield Reshape({"from": moved, "to": end})
    if partner.factor != 1:
        yield Scale(partner.factor)
