"""From two traces to the correspondence between their weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import isnan

from bridge.core.errors import some
from bridge.migration.by_dataflow import ports, rearrangements, ties
from bridge.migration.by_dataflow.rearrangements import PlacePair
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.correspondence import Correspondence
from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.traces import Traced
from bridge.rules.language import Undecided
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import blaming


class DataflowPairing:
    """`answers` are the caller's pairs. Those that name no traced layers are left in `unused_answers`."""

    def __init__(self, source: Traced, target: Traced, answers: Mapping[str, str]) -> None:
        self.can_run = source.can_run and target.can_run
        self.structure: Structure = ties.structure_of(source, target)
        self.unused_answers = {name: choice for name, choice in answers.items() if not self._take(name, choice)}
        ties.Settler(self.structure, source, target).settle()

    def _guesses(self) -> list[str]:
        pairs: dict[str, dict[str, None]] = defaultdict(dict)
        for match in self.structure.matches:
            if match.guess and not match.is_tie:
                pairs[match.guess][f"{match.sources[0].layer} = {match.targets[0].layer}"] = None
        guesses = [f"paired by {guess}: {some(list(layers))}" for guess, layers in pairs.items()]
        for node in (*self.structure.source.kernels, *self.structure.target.kernels):
            alike = [p for p in node.parents if p.signature == node.signature and p in self.structure.match_of]
            if alike and node not in self.structure.match_of:
                guesses.append(f"{node.layer} is the layer that the other side lacks, and not one like it before it")
        for match in self.structure.matches:
            if any(match.place_of(node) != node.place for node in match.nodes):
                guesses += [
                    f"{node.place.tensor} is reordered, rightly only if {node.behind} leaves each value in its place"
                    for node in match.nodes
                    if node.behind
                ]
        return guesses

    def _take(self, name: str, choice: str) -> bool:
        sources, targets = _by_layer(self.structure.source), _by_layer(self.structure.target)
        with blaming(f"the pair {name!r}"):
            if not pattern(choice).placeholders <= pattern(name).placeholders:
                return False
        is_taken = False
        for layer, nodes in sources.items():
            if (values := pattern(name).match(layer)) is not None:
                free = list(targets.get(pattern(choice).fill(values), ()))
                for node in nodes:
                    alike = (o for o in free if (o.role, o.place.size) == (node.role, node.place.size))
                    if partner := next((o for o in alike if not o.is_kernel or o.width == node.width), None):
                        free.remove(partner)
                        self.structure.force(node, partner)
                        is_taken = True
        return is_taken

    def correspondence(self, source_names: Collection[str], target_names: Collection[str]) -> Correspondence:
        found, links = Correspondence(), []
        asked: dict[str, Undecided] = {}
        for match in self.structure.matches:
            if not match.is_tie or ties.is_one_sum(match):
                links += _links(match)
            elif not any(len(node.calls) > 1 and not node.place.is_whole for node in _with_sums(match.nodes)):
                # The gates of a fused cell have no names to ask by, and are left to its library's convention.
                found.source_asked.update(node.place.tensor for node in match.sources)
                found.target_asked.update(node.place.tensor for node in match.targets)
                for node in match.sources:
                    asked.setdefault(node.layer, Undecided(node.layer, self._why(match), _layers(match.targets)))
        found.groups = rearrangements.groups(links, source_names, target_names)
        found.undecided = list(asked.values())
        found.assumed = self._guesses()
        return found

    def _why(self, match: NodeMatch) -> str:
        if not self.can_run:
            return "structure does not tell these layers apart. With real inputs and weights, a trial would"
        if len(match.sources) != len(match.targets):
            return "one side has more layers of this size in this place than the other"
        if ports.outputs_of(self.structure).guessed:
            return "they make outputs whose names differ between the two models. Give those the same names"
        return "on the traced input, nothing depends on which is which. Trace a longer or more varied one"


def _links(match: NodeMatch) -> list[PlacePair]:
    shift = sum(node.shift for node in match.sources) - sum(node.shift for node in match.targets)
    shift = 0.0 if isnan(shift) else shift
    sources, targets = (tuple(map(match.place_of, nodes)) for nodes in (match.sources, match.targets))
    if len(sources) == len(targets) > 1:
        return [
            PlacePair((a,), (b,), 0.0 if number else shift)
            for number, (a, b) in enumerate(zip(sources, targets, strict=True))
        ]
    return [PlacePair(sources, targets, shift)]


def _with_sums(nodes: Iterable[Node]) -> list[Node]:
    return [other for node in nodes for other in (node, *node.summed_with)]


def _layers(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.layer for node in nodes))[:20]


def _by_layer(graph: LayerGraph) -> dict[str, list[Node]]:
    """By tensor too, for layers that share a folder."""
    found = defaultdict(list)
    for node in graph.nodes:
        for name in {node.layer, node.place.tensor}:
            found[name].append(node)
    return found
