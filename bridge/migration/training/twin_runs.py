"""Two models' training steps, taken from one state and seen under the target's names."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from bridge.migration.training.trainee import Arrays, Trainee
from bridge.rules import target_fit
from bridge.rules.application import applied
from bridge.rules.language import Rules, SlotRule, on_trial
from bridge.rules.learning_rates import LearningRate
from bridge.rules.target_fit import Fit


class TwinStep(NamedTuple):
    """The tensors that the rules fill: before a step, and after the source's and the target's."""

    before: Arrays
    ours: Arrays
    theirs: Arrays
    source_after: Arrays  # the whole state, under the source's own names


class TwinRuns:
    """Both sides, and the rules between them."""

    def __init__(self, source: Trainee, target: Trainee, rules: Rules) -> None:
        self.source = source
        self.target = target
        self.rules = on_trial(replace(rules, slots=[_at_any_step(move) for move in rules.slots]))
        self.has_rate_of_one_step = list(self.rules.slots) != list(rules.slots)
        self._template = target.holding(target.start)

    def moved(self, values: Arrays) -> Arrays:
        mapped = replace(applied(self.source.holding(values), self.rules), numbers=())
        found = target_fit.match(mapped, self._template, "checked", Fit(partial=True, cast=True))
        return {leaf.name: tensor.read() for leaf, tensor in found.values.items() if leaf.name in self.target.start}

    def step(self, values: Arrays) -> TwinStep:
        """As after a load: what the rules do not fill has the values that the target started with."""
        before = self.moved(values)
        source_after = self.source.stepped(values)
        target_after = self.target.stepped(self.target.start | before)
        return TwinStep(before, self.moved(source_after), {name: target_after[name] for name in before}, source_after)


def _at_any_step(move: SlotRule) -> SlotRule:
    """Rules refuse a schedule's rate at another step than their own. These steps go on from that one."""
    if move.divide_by_rate and move.divide_by_rate.counter:
        return move._replace(divide_by_rate=LearningRate(move.divide_by_rate.value))
    if move.multiply_by_rate and move.multiply_by_rate.counter:
        return move._replace(multiply_by_rate=LearningRate(move.multiply_by_rate.value))
    return move
