"""The rules for matched layers, with the guesses that they rest on where they change a value."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import isnan

from bridge.migration.by_dataflow import padded_vocabulary, rearrangements
from bridge.migration.by_dataflow.padded_vocabulary import PaddedTensors
from bridge.migration.by_dataflow.rearrangements import PlacePair
from bridge.migration.by_dataflow.structure import NodeMatch, Structure
from bridge.migration.correspondence import Correspondence, TensorNames

_OTHER_ROTARY = "its columns are reordered, since the two models' rotary embeddings pair them differently"


def correspondence(
    structure: Structure,
    matches: Sequence[NodeMatch],
    source_names: Collection[str],
    target_names: Collection[str],
    with_constants: bool,
) -> Correspondence:
    """`with_constants` moves into a weight any constant that only one model adds to it, as in `1 + scale`."""
    found = Correspondence()
    ours = PaddedTensors(structure.source)
    theirs = PaddedTensors(structure.target)
    links = []
    for match in matches:
        shift = constant_between(match) if with_constants else 0.0
        sources = tuple(ours.without_padding(match.place_of(node)) for node in match.sources)
        targets = tuple(theirs.without_padding(match.place_of(node)) for node in match.targets)
        if len(sources) == len(targets):
            shifts = [shift] + [0.0] * (len(sources) - 1)
            links += [PlacePair((a,), (b,), own) for a, b, own in zip(sources, targets, shifts, strict=True)]
        else:
            links.append(PlacePair(sources, targets, shift))
            found.assume(
                "only the sum of these biases counts, so it goes to one", _subject(match), about=tensors_of(match)
            )
        if sources[0].halves != targets[0].halves:
            found.note(_OTHER_ROTARY, targets[0].tensor)
        if shift:
            found.assume(
                f"{shift:g} is added, since only one model adds it itself", _subject(match), about=tensors_of(match)
            )
    for sources_named, targets_named, rule in rearrangements.groups(links, source_names, target_names):
        before = ours.trims(sources_named)
        after = [trim.inverse() for trim in theirs.trims(targets_named)]
        if rule is None or (before and len(sources_named) > 1) or (after and len(targets_named) > 1):
            continue  # a step would cut them all alike
        found.settle(sources_named, targets_named, replace(rule, steps=(*before, *rule.steps, *after)))
        about = TensorNames(sources_named, targets_named)
        if after:
            found.assume("the target's vocabulary is padded, and gets zeros there", *targets_named, about=about)
        if before:
            # Unless the model itself never reads them, they may be tokens that the input did not happen to have.
            is_shown = padded_vocabulary.slices_padding_away(structure.source)
            text = "the end of its vocabulary is padding, and is left out"
            found.assume(text, *sources_named, about=about if is_shown else None)
    return found


def constant_between(match: NodeMatch) -> float:
    """What the source adds to these weights and the target does not. Zero if an unknown layer may add it."""
    shift = sum(node.shift for node in match.sources) - sum(node.shift for node in match.targets)
    return 0.0 if isnan(shift) else shift


def tensors_of(match: NodeMatch) -> TensorNames:
    return TensorNames({node.place.tensor for node in match.sources}, {node.place.tensor for node in match.targets})


def _subject(match: NodeMatch) -> str:
    sides = [" + ".join(node.place.tensor for node in nodes) for nodes in (match.sources, match.targets)]
    return " = ".join(sides)
