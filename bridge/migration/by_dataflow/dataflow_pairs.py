"""From two traces to the correspondence between their weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from bridge.core.errors import RuleError
from bridge.migration.answers import Answer, literal_first
from bridge.migration.by_dataflow import matched_weights, ports, ties
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.correspondence import Correspondence, TensorNames
from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.traces import Traced
from bridge.migration.trace.weight_use import WeightRole
from bridge.rules.language import Undecided
from bridge.rules.name_index import NameIndex

_UNSEEN_ROTARY = "the traces do not show that a rotary embedding pairs its columns alike"
_MERGED_BIASES = "one side trains two biases where the other has their sum. Outputs agree; further training drifts"


class DataflowPairing:
    """The matches between two traces' layers. The caller's `answers` come first, where they name traced layers."""

    def __init__(self, source: Traced, target: Traced, answers: Sequence[Answer]) -> None:
        self.can_run = source.can_run and target.can_run
        self.structure: Structure = ties.structure_of(source, target)
        self._carried = TensorNames(_carried_by(source), _carried_by(target))
        self.used_answers: set[Answer] = set()
        self._answered: set[Node] = set()
        if answers:
            self._follow([answer for answer in answers if not answer.variant])
        ties.Settler(self.structure, source, target).settle()

    @property
    def answered_tensors(self) -> set[str]:
        return {node.place.tensor for node in self.structure.source.nodes if node in self._answered}

    def _follow(self, answers: Sequence[Answer]) -> None:
        sources = _by_layer(self.structure.source)
        targets = _by_layer(self.structure.target)
        layers = NameIndex.of(dict.fromkeys(node.layer for node in self.structure.source.nodes))
        every_name = NameIndex.of(sources)
        for answer in literal_first(answers, sources):
            if answer.source in sources:
                names = {answer.source: answer.target}
            else:
                names = answer.pairs_among(layers) or answer.pairs_among(every_name)
            for name, other in names.items():
                for node in sources[name]:
                    if node in self._answered or self._force(node, targets.get(other, ())):
                        self.used_answers.add(answer)

    def _force(self, node: Node, candidates: Iterable[Node]) -> bool:
        alike = [other for other in candidates if _could_be(node, other)]
        if not alike:
            return False
        partner = next((other for other in self._in_turn(node, alike) if other not in self._answered), None)
        if partner is None:
            if self.structure.match_of[alike[0]].sources[0].layer == node.layer:
                return False  # this layer has more such parts than the other
            raise RuleError(f"{node.layer} cannot be paired with {alike[0].layer}: another pair has taken one of them")
        self.structure.force(node, partner)
        self._answered.update((node, partner))
        return True

    def _in_turn(self, node: Node, slices: Sequence[Node]) -> Sequence[Node]:
        """Of the slices of a stack, that at a numbered layer's own position first, in whatever order answers come."""
        if len(slices) < 2:
            return slices
        name = re.sub(r"\d+", "", node.place.tensor)
        series = [other for other in self.structure.source.nodes if re.sub(r"\d+", "", other.place.tensor) == name]
        return [slices[series.index(node)], *slices] if len(series) == len(slices) else slices

    def _add_guesses(self, found: Correspondence) -> None:
        for node in (*self.structure.source.kernels, *self.structure.target.kernels):
            if self._could_be_an_earlier_one(node):
                guess = f"{node.layer} is the layer that the other side lacks, and not one like it before it"
                found.assume(guess, about=TensorNames())
        for match in self.structure.matches:
            about = matched_weights.tensors_of(match)
            subject = f"{match.sources[0].layer} = {match.targets[0].layer}"
            if match.guess and not match.is_tie:
                found.assume(f"paired by {match.guess}", subject, about=about)
            if not match.is_tie and any(map(_has_unseen_layout, match.nodes)):
                found.assume("a trace does not show how this is laid out, so it goes as it is", subject, about=about)
            if any(node.use.has_guessed_experts for node in match.nodes):
                found.assume("of two axes of one size, the first is taken for the experts'", subject, about=about)
            if not match.is_tie and _may_turn_other_pairs(*match.nodes):
                found.assume(_UNSEEN_ROTARY, subject, about=about)
            if all(match.place_of(node) == node.place for node in match.nodes):
                for layer in filter(None, (node.use.flattened_after for node in match.nodes)):
                    found.assume(f"it goes as it is, rightly only if {layer} transposes nothing", subject, about=about)
                continue
            for node in match.nodes:
                if node.behind:
                    condition = f"{node.behind} leaves each value in its place"
                    found.assume(f"{node.place.tensor} is reordered, rightly only if {condition}", about=about)

    def _could_be_an_earlier_one(self, node: Node) -> bool:
        """Whether a kernel with no partner follows one of its size that has one."""
        matched = self.structure.match_of
        return node not in matched and any(p.signature == node.signature and p in matched for p in node.parents)

    @property
    def has_constants(self) -> bool:
        """Whether one model adds a constant to a weight, and the other does not."""
        return any(map(matched_weights.constant_between, self.structure.matches))

    def correspondence(
        self, source_names: Collection[str], target_names: Collection[str], with_constants: bool = True
    ) -> Correspondence:
        settled = [match for match in self.structure.matches if _is_settled(match)]
        found = matched_weights.correspondence(self.structure, settled, source_names, target_names, with_constants)
        for match in settled:
            if len(match.sources) != len(match.targets):
                found.note(_MERGED_BIASES, match.sources[0].layer)
        asked: dict[str, Undecided] = {}
        for match in self.structure.matches:
            if _is_settled(match):
                continue
            if not any(len(node.calls) > 1 and not node.place.is_whole for node in _with_sums(match.nodes)):
                # The gates of a fused cell have no names to ask by, and are left to its library's convention.
                found.source_asked.update(node.place.tensor for node in match.sources)
                found.target_asked.update(node.place.tensor for node in match.targets)
                for node in match.sources:
                    asked.setdefault(node.layer, Undecided(node.layer, self._why(match), _layers(match.targets)))
        found.source_only.update(self._carried.sources)
        found.target_only.update(self._carried.targets)
        for name in (*self._carried.sources, *self._carried.targets):
            found.note("the model keeps it from one call to the next, so it is no weight", name)
        found.undecided = list(asked.values())
        self._add_guesses(found)
        return found

    def _why(self, match: NodeMatch) -> str:
        if not self.can_run:
            return "structure does not tell these layers apart. With real inputs and weights, a trial would"
        if len(match.sources) != len(match.targets):
            return "one side has more layers of this size in this place than the other"
        if ports.outputs_of(self.structure).guessed:
            return "they make outputs whose names differ between the two models. Give those the same names"
        return "on the traced input, nothing depends on which is which. Trace a longer or more varied one"


def _carried_by(traced: Traced) -> list[str]:
    return [tensor.name for tensor in traced.state.tensors if tensor.key in traced.program.carried]


def _is_settled(match: NodeMatch) -> bool:
    return not match.is_tie or ties.is_one_sum(match)


def _could_be(node: Node, other: Node) -> bool:
    if node.role is not other.role or node.place.size != other.place.size:
        return False
    return not node.is_kernel or node.width == other.width


def _may_turn_other_pairs(node: Node, other: Node) -> bool:
    """Also where the columns are reordered, and a weight that follows them is not seen to be turned with them."""
    if not node.is_kernel or (node.use.partners is None and other.use.partners is None):
        return False
    if not np.array_equal(node.rotary_distances, other.rotary_distances):
        return True
    later = [weight for kernel in (node, other) for weight in kernel.attached if weight.parents == {kernel}]
    return node.place.halves != other.place.halves and any(weight.use.partners is None for weight in later)


def _has_unseen_layout(node: Node) -> bool:
    return node.role is WeightRole.OTHER and sum(size > 1 for size in node.place.shape) > 1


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
