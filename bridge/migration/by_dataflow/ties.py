"""Settles the ties that structure leaves: by trial where both models run, and otherwise by hints."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from bridge.migration.by_dataflow import longer_traces, perspectives, ports
from bridge.migration.by_dataflow.structure import Key, NodeMatch, Structure
from bridge.migration.by_dataflow.trial import Outcome, Trial
from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.program import BranchChangedError
from bridge.migration.trace.traces import Traced


def structure_of(source: Traced, target: Traced) -> Structure:
    return perspectives.best_structure(source.graph, target.graph)


def is_one_sum(match: NodeMatch) -> bool:
    """Biases that are all added in one place, so that only their total counts."""
    return all(
        nodes[0].summed_with and len({n.summed_with for n in nodes}) == 1 for nodes in (match.sources, match.targets)
    )


class Settler:
    """A splitter of ties. `preferred` chooses among layers that no trial tells apart, before any other hint."""

    def __init__(self, structure: Structure, source: Traced, target: Traced, preferred: Key | None = None):
        self.structure, self.source, self.target, self.preferred = structure, source, target, preferred
        self._hopeless: set[NodeMatch] = set()
        self.may_retrace = True

    def settle(self) -> None:
        """Later kernels first: a trial watches those, and each answer may settle earlier ties by structure."""
        for node in [*reversed(self.structure.source.kernels), *self.structure.source.others]:
            match = self.structure.match_of.get(node)
            if match and match.is_tie and match not in self._hopeless:
                self._settle(match)

    @cached_property
    def _trial(self) -> Trial:
        return Trial(self.structure, self.source, self.target)

    @cached_property
    def _on_more_data(self) -> dict[Node, int]:
        """For each node that pairs with no guess once the models are traced on more data, its match's number."""
        graphs = (self.structure.source, self.structure.target)
        experts = max((node.expert + 1 for g in graphs for node in g.kernels if node.expert is not None), default=0)
        traces = longer_traces.retraced(self.source, self.target, experts) if self.may_retrace else None
        if traces is None:
            return {}
        longer = Structure(*(LayerGraph(trace.uses, g.perspective) for trace, g in zip(traces, graphs, strict=True)))
        settler = Settler(longer, *traces)
        settler.may_retrace = False
        settler.settle()
        numbers = {}
        for graph, other in zip(graphs, (longer.source, longer.target), strict=True):
            match_at = {node.place: longer.match_of.get(node) for node in other.nodes}
            for node in graph.nodes:
                if (match := match_at.get(node.place)) and not match.guess:
                    numbers[node] = match.number
        return numbers

    def _ties_among(self, nodes: Sequence[Node]) -> Iterator[NodeMatch]:
        """Lazily, since settling one may settle the next."""
        seen: set[NodeMatch] = set()
        for node in nodes:
            match = self.structure.match_of.get(node)
            if match and match.is_tie and match not in seen:
                seen.add(match)
                yield match

    def _settle(self, match: NodeMatch) -> None:
        nodes = match.nodes
        if is_one_sum(match):
            if len(match.sources) == len(match.targets):
                self.structure.split(match, lambda node: self.structure.numbers(node.parents))
            return
        outcome = self._tried(match)
        for tie in self._ties_among(outcome.silent if outcome else ()):
            self.structure.split(tie, self._on_more_data.get)
        for tie in self._ties_among(nodes):
            self.structure.split(tie, self._by_inputs(tie), "" if outcome else "the inputs that they read")
        for tie in self._ties_among(nodes):
            # Layers that read the same inputs and respond alike to the very end are interchangeable, and choosing
            # among them is no guess.
            is_tried = outcome is not None and all(
                len({n.inputs for n in side}) == 1 for side in (tie.sources, tie.targets)
            )
            if outcome is None or not is_tried:
                self._hint(tie, are_alike=False, may_go_by_order=False)
            else:
                are_alike = len({outcome.groups.get(node, node) for node in tie.nodes}) == 1
                self._hint(tie, are_alike, may_go_by_order=not any(node in outcome.silent for node in tie.nodes))
        self._hopeless.update(self._ties_among(nodes))

    def _by_inputs(self, match: NodeMatch) -> Key:
        """Two inputs may have had equal values, or one may have been equal to a constant, by chance."""
        pairs = ports.paired(self.source.program.inputs, self.target.program.inputs).sure
        sources = [tuple(ours in node.inputs for ours, _ in pairs) for node in match.sources]
        targets = [tuple(theirs in node.inputs for _, theirs in pairs) for node in match.targets]
        return _on_both_sides(match, sources, targets)

    def _tried(self, match: NodeMatch) -> Outcome | None:
        if not (self.source.can_run and self.target.can_run):
            return None
        nodes = match.nodes
        groups: dict[Node, int] = {}
        silent: list[Node] = []
        with suppress(BranchChangedError):
            self.structure.split(match, self._trial.run(match, to_the_end=False).groups.get)
            for number, tie in enumerate(self._ties_among(nodes)):
                outcome = self._trial.run(tie, to_the_end=True)
                groups |= {node: number * len(nodes) + group for node, group in outcome.groups.items()}
                silent += outcome.silent
                self.structure.split(tie, groups.get)
            return Outcome(groups, silent)
        return None

    def _hint(self, match: NodeMatch, are_alike: bool, may_go_by_order: bool) -> None:
        nodes = match.nodes
        if self.preferred is not None:
            self.structure.split(match, self.preferred)
        for tie in self._ties_among(nodes):
            self.structure.split(tie, lambda node: node.attends_as or None)
        for hint, guess in (
            (_by_names, "their names"),
            (_by_outputs, "the outputs that they feed"),
            (_by_depth, "their order"),
        ):
            for tie in self._ties_among(nodes):
                self.structure.split(tie, hint(tie), "" if are_alike else guess)
        if not may_go_by_order:
            return
        for node in nodes:
            tie_left = self.structure.match_of.get(node)
            if tie_left and tie_left.is_tie and len(tie_left.sources) == len(tie_left.targets):
                first = {tie_left.sources[0]: True, tie_left.targets[0]: True}
                self.structure.split(
                    tie_left, first.get, "" if are_alike else "their order, since a trial could not tell"
                )


def _on_both_sides(match: NodeMatch, sources: Sequence[object], targets: Sequence[object]) -> Key:
    """A hint counts only if it describes the two sides alike. `fc1, fc2` against `fc0, fc1` says nothing."""
    keys = dict(zip(match.nodes, [*sources, *targets], strict=True))
    return keys.get if sorted(map(str, sources)) == sorted(map(str, targets)) else lambda node: None


def _by_names(match: NodeMatch) -> Key:
    def telling(nodes: Sequence[Node]) -> list[tuple[str, ...]]:
        words = [re.findall(r"[^\W\d_]+|\d+", node.place.tensor.lower()) for node in nodes]
        common = set(words[0]).intersection(*words)
        return [tuple(word for word in own if word not in common) for own in words]

    sources, targets = telling(match.sources), telling(match.targets)
    if not any(word.isalpha() for words in sources for word in words):
        return lambda node: None  # numbers only say in which order layers were made
    return _on_both_sides(match, sources, targets)


def _by_outputs(match: NodeMatch) -> Key:
    sources, targets = ([tuple(sorted(node.outputs)) for node in nodes] for nodes in (match.sources, match.targets))
    return _on_both_sides(match, sources, targets)


def _by_depth(match: NodeMatch) -> Key:
    """For weights that follow one another between the same two kernels."""

    def ranks(nodes: Sequence[Node]) -> list[int]:
        depths = sorted({node.depth for node in nodes})
        return [0 if node.is_kernel else depths.index(node.depth) for node in nodes]

    return _on_both_sides(match, ranks(match.sources), ranks(match.targets))
