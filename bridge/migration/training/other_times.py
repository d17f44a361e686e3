"""Whether two models also train alike at other times of a run, and within which counts and rates."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import inf

import numpy as np

from bridge.core.errors import RuleError
from bridge.migration.sides import leaf
from bridge.migration.training.step_faults import FaultKind
from bridge.migration.training.step_judge import StepFailure, StepJudge
from bridge.migration.training.trainee import Arrays
from bridge.rules.application import destinations
from bridge.rules.checked_spans import MINUS, Spans
from bridge.rules.learning_rates import value_of

_AHEAD = 60  # updates: soon enough for a warm-up, and a multiple of the usual periods
_CREEPING = 0.01  # of the largest update
_SURELY_REACHED = 300
_CALLBACK = "A callback that sets the rate between steps is not seen. If one makes up for this, accept the rules"


class OtherTimes:
    """Moves the counts of a state on and back."""

    def __init__(self, judge: StepJudge, state: Arrays) -> None:
        self.judge = judge
        self.clocks = judge.clocks
        self.state = state
        self.done = self.clocks.updates_done(state)
        numbers = judge.runs.source.step.numbers() | judge.runs.target.step.numbers()
        self.updates = self.clocks.updates_to_try(numbers)
        self.reached = self.done  # the last update that agreed
        self.notes: list[str] = []  # on differences that a run from the present step need not meet
        self._until: dict[str, int] = {}

    def later_failure(self) -> StepFailure | None:
        self.reached, failure = self._agreement([update for update in self.updates if update > self.done])
        if failure is None:
            return None
        text = f"{failure.text}\nThey agree up to update {self.reached:,}."
        if self.reached < max(_SURELY_REACHED, 3 * self.done) or not self._may_lie_past_the_run(failure):
            has_rate = any(leaf(name) == "learning_rate" for name in self.judge.ours.numbers)
            return failure._replace(text=f"{text} {_CALLBACK}" if has_rate else text)
        self.notes.append(f"if the run gets that far, {text}")
        self._until = self.clocks.counts_after(self.state, self.reached - 1)
        return None

    def spans(self) -> Spans:
        """An earlier difference is no failure: a port may well leave out a warm-up that is over."""
        traced = self.clocks.updates_done(self.judge.runs.source.start)
        first, failure = self._agreement([update for update in reversed(self.updates) if update < traced])
        since: dict[str, int] = {}
        if failure is not None:
            self.notes.append(f"earlier in the run, {failure.text}\nThey agree from update {first:,}.")
            since = self.clocks.counts_after(self.state, first - 1)
        counts = {name: (since.get(name, 0), self._until.get(name, inf)) for name in since | self._until}
        return {**counts, **self._counts_in_step(), **self._rates_left_behind()}

    def _agreement(self, updates: Sequence[int]) -> tuple[int, StepFailure | None]:
        """The farthest update that agrees, going from the present one through these, and the failure beyond it."""
        agreed = self.done
        for update in updates:
            if failure := self._failure_at(update):
                between = range(agreed, update, 1 if update > agreed else -1)
                beyond = bisect_left(between, True, lo=1, key=lambda at: self._failure_at(at) is not None)
                return between[beyond - 1], failure
            agreed = update
        return agreed, None

    def _failure_at(self, update: int) -> StepFailure | None:
        return self.judge.probed(self.clocks.set_before(self.state, update), f"at update {update:,}")

    def _may_lie_past_the_run(self, failure: StepFailure) -> bool:
        """Right ports part where Keras caps a rate, or where a schedule has run out and a formula creeps on."""
        if failure.kind is not FaultKind.ONE_RESTS:
            return failure.kind is FaultKind.CAPPED_RATE
        steps = self.judge.up_to_an_update(self.clocks.set_before(self.state, self.reached + 1))
        return max(self.judge.update_size(step) for _, step in steps) < _CREEPING * self.judge.largest_update

    def _counts_in_step(self) -> Spans:
        """Each side's schedule may follow another count, and a new optimizer sets only its own to zero."""
        paces = self.clocks.paces
        if len(paces) < 2:
            return {}
        bound = []
        for name, pace in paces.items():
            ahead = np.asarray(self.state[name] + _AHEAD * pace, self.state[name].dtype)
            with suppress(RuleError):  # the rules themselves refuse counts that disagree
                if self.judge.probed(self.state | {name: ahead}, ""):
                    bound.append(name)
        spans = {}
        for one, other in pairwise(bound):
            if paces[one] == paces[other]:
                lead = int(self.state[one]) - int(self.state[other])
                spans[f"{one}{MINUS}{other}"] = (lead, lead)
        return spans

    def _rates_left_behind(self) -> Spans:
        """The port has them in its code, and a callback may change them."""
        source = self.judge.runs.source
        sent = destinations(source.state, self.judge.runs.rules)
        spans = {}
        for name in source.parts.rates:
            if sent.get(name) == [] and (rate := value_of(source.state[name])):
                doubled = np.asarray(2 * self.state[name])
                if source.stepped(self.state | {name: doubled})[name] == doubled:  # so no schedule sets it
                    spans[name] = (rate, rate)
        return spans
