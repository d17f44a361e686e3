"""The perspectives from which two models, however each is written, have the same layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, product

from bridge.migration.by_dataflow import expert_stacks, lone_adapters, one_hot_tables, padded_vocabulary
from bridge.migration.by_dataflow.structure import Structure
from bridge.migration.trace.layer_graph import LayerGraph
from bridge.migration.trace.layer_nodes import Cuts, Perspective, concatenation_before, halves_of
from bridge.migration.trace.operations import RankingOp
from bridge.migration.trace.places import Halves

Both = tuple[Perspective, Perspective]


def best_structure(source: LayerGraph, target: LayerGraph) -> Structure:
    """Changes one thing at a time, and keeps each change that pairs more, or pairs with fewer guesses."""
    best = Structure(source, target)
    best = _best_of(best, _of_adapters(best))
    best = _best_of(best, _of_tables(best))
    best = _best_of(best, _of_experts(best))
    best = _best_of(best, _of_joined_inputs(best))
    # Fused layers stay in parts, unless more pairs without that. Those of one width are cut alike.
    if len(widths := _widths_in_unmatched_parts(best)) > 1:
        best = _best_of(best, _of_cuts(best, widths))
    for width in _widths_in_unmatched_parts(best):
        best = _best_of(best, _of_cuts(best, [width]))
    if _rotary_forms_differ(best.source, best.target):
        ours, theirs = (replace(graph.perspective, sorts_halves=True) for graph in (best.source, best.target))
        best = _seen_from((ours, theirs), best)
    return best


def _best_of(present: Structure, proposals: Iterable[Both]) -> Structure:
    others = (_seen_from(perspectives, present) for perspectives in proposals)
    return min(chain([present], others), key=_shortfall)


def _seen_from(perspectives: Both, structure: Structure) -> Structure:
    graphs = []
    for graph, perspective in zip((structure.source, structure.target), perspectives, strict=True):
        graphs.append(graph if perspective is graph.perspective else LayerGraph(graph.uses, perspective))
    return Structure(*graphs)


def _shortfall(structure: Structure) -> tuple[int, int, int]:
    nodes = [*structure.source.nodes, *structure.target.nodes]
    unmatched = sum(node.place.size for node in nodes if node not in structure.match_of)
    guesses = sum(len(match.nodes) for match in structure.matches if match.guess)
    return structure.unmatched_size, unmatched, guesses


def _of_tables(structure: Structure) -> Iterator[Both]:
    yield from _of_padding(structure)
    source, target = structure.source, structure.target
    ours, theirs = one_hot_tables.kernels(structure, source, target), one_hot_tables.kernels(structure, target, source)
    if ours or theirs:
        both = replace(source.perspective, tables=ours), replace(target.perspective, tables=theirs)
        yield both
        yield from _of_padding(_seen_from(both, structure))


def _of_padding(structure: Structure) -> Iterator[Both]:
    ours = padded_vocabulary.real_sizes(structure, structure.source, structure.target)
    theirs = padded_vocabulary.real_sizes(structure, structure.target, structure.source)
    if ours or theirs:
        yield (
            replace(structure.source.perspective, vocabulary=ours),
            replace(structure.target.perspective, vocabulary=theirs),
        )


def _of_adapters(structure: Structure) -> Iterator[Both]:
    source, target = structure.source, structure.target
    ours, theirs = lone_adapters.offsets(source, target), lone_adapters.offsets(target, source)
    if ours or theirs:
        yield replace(source.perspective, adapters=ours), replace(target.perspective, adapters=theirs)


def _of_experts(structure: Structure) -> Iterator[Both]:
    if not any(_shortfall(structure)):
        return
    source = _with_expert_axes(structure.source, structure.target)
    target = _with_expert_axes(structure.target, structure.source)
    ours = replace(source.perspective, unstacked=expert_stacks.listed(source, target))
    theirs = replace(target.perspective, unstacked=expert_stacks.listed(target, source))
    if ours != structure.source.perspective or theirs != structure.target.perspective:
        yield ours, theirs
    if any(isinstance(op, RankingOp) for op in (*source.program.ops, *target.program.ops)):
        yield replace(ours, hides_routers=True), replace(theirs, hides_routers=True)


def _with_expert_axes(graph: LayerGraph, other: LayerGraph) -> LayerGraph:
    counts = expert_stacks.summed(graph, other)
    return LayerGraph(graph.uses, replace(graph.perspective, summed_experts=counts)) if counts else graph


def _of_joined_inputs(structure: Structure) -> Iterator[Both]:
    def cut_apart(graph: LayerGraph, other: LayerGraph) -> Perspective:
        known = {node.signature for node in other.kernels}
        lone = [node.use for node in graph.kernels if node.signature not in known and node.piece is None]
        return replace(
            graph.perspective, joined={use.offset for use in lone if concatenation_before(graph.program, use)}
        )

    source, target = structure.source, structure.target
    ours, theirs = cut_apart(source, target), cut_apart(target, source)
    if ours.joined or theirs.joined:
        yield ours, theirs


def _widths_in_unmatched_parts(structure: Structure) -> list[int]:
    widths = set()
    for node in (*structure.source.kernels, *structure.target.kernels):
        if node not in structure.match_of and (node.columns is not None or node.piece is not None):
            widths.add(len(node.use.outputs))
    return sorted(widths)


def _of_cuts(structure: Structure, widths: Collection[int]) -> Iterator[Both]:
    def recut(graph: LayerGraph, cuts: Cuts) -> Perspective:
        return replace(graph.perspective, cuts={**graph.perspective.cuts, **dict.fromkeys(widths, cuts)})

    for ours, theirs in product(Cuts, Cuts):
        yield recut(structure.source, ours), recut(structure.target, theirs)


def _rotary_forms_differ(source: LayerGraph, target: LayerGraph) -> bool:
    """Whether both turn pairs of outputs, and one pairs neighbours where the other pairs the halves of a head."""
    ours, theirs = _rotary_forms(source), _rotary_forms(target)
    return bool(ours and theirs) and ours != theirs


def _rotary_forms(graph: LayerGraph) -> Counter[Halves | None]:
    """How many of the kernels whose outputs are turned have each form."""
    return Counter(halves_of(node.use, node.columns) for node in graph.kernels if node.is_turned)
