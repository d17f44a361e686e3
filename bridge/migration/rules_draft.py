"""Drafts the rules from one checkpoint to another: layers first, then optimizer state, then what is left over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.user_warnings import warn
from bridge.migration.by_name.layers import Settings
from bridge.migration.correspondence import Correspondence
from bridge.migration.findings import Findings
from bridge.migration.optimizer import averages
from bridge.migration.optimizer.optimizers import OptimizerDrafter
from bridge.migration.short_patterns import condensed, covering
from bridge.migration.sides import Side
from bridge.migration.weight_rules import LayerDrafter
from bridge.rules import slot_trees
from bridge.rules.application import destinations
from bridge.rules.language import Rules, SlotRule, as_rule
from bridge.rules.name_index import AnyOf
from bridge.rules.selection import selected
from bridge.rules.slot_trees import SlotTree


def draft(
    source: CheckpointRecord,
    target: CheckpointRecord,
    settings: Sequence[Settings],
    pairs: Mapping[str, str],
    optimizer: bool,
    given: Rules | None = None,
    traced: Correspondence | None = None,
    ema: bool = False,
) -> Rules:
    """`given` is kept and comes first, then `pairs`, then what `traced` has settled. Names pair the rest."""
    given, traced = given or Rules(), traced or Correspondence()
    found = _covered_by(given, source, target)
    ours = Side(
        source,
        settings[0],
        [SlotTree(move.source, move.source_root) for move in given.slots],
        traced.source_asked.union(*(group.sources for group in traced.groups)),
        dict(found.sent),
        pairs.keys(),
    )
    theirs = Side(
        target,
        settings[1],
        [SlotTree(move.target, move.target_root) for move in given.slots if not move.as_weights],
        traced.target_asked.union(*(group.targets for group in traced.groups)),
        dict(found.filled),
        list(pairs.values()),
    )
    LayerDrafter(ours, theirs, found).draft(pairs, traced)
    averages.draft(ours, theirs, given.slots, optimizer, ema, found)
    if optimizer and ours.has_optimizer and theirs.has_optimizer:
        drafter = OptimizerDrafter(ours, theirs, given.slots, found)
        drafter.draft()
        drafter.leave_spare_slots()
    else:
        _leave_optimizers(ours, theirs, given.slots, optimizer, found)
    found.source_only.update(tensor.name for tensor in ours.incidental if tensor.name not in target.by_name)
    found.target_only.update(tensor.name for tensor in theirs.incidental if tensor.name not in source.by_name)
    return _assembled(found, given, traced, ours, theirs)


def leaving_out(rules: Rules, source: CheckpointRecord, include: Sequence[str], exclude: Sequence[str]) -> Rules:
    """The rules, with what a selection leaves out, and the slots of that, as `source_only`."""
    if not include and not exclude:
        return rules
    kept, slots = selected(source, include, exclude, optimizer=True).by_name, slot_trees.find(source)
    left = {t.name for t in source.tensors if t.name not in kept or (t in slots and slots[t].variable not in kept)}
    return replace(rules, source_only=[*rules.source_only, *covering(left, source.by_name)])


def _covered_by(given: Rules, source: CheckpointRecord, target: CheckpointRecord) -> Findings:
    found = Findings()
    if given.rules or given.source_only:
        found.sent.update(destinations(source, given))
    for name, others in found.sent.items():
        for other in others:
            found.filled[other] = [*found.filled.get(other, ()), name]
    spared = AnyOf(given.target_only)
    found.filled.update({tensor.name: () for tensor in target.tensors if spared(tensor)})
    return found


def _leave_optimizers(ours: Side, theirs: Side, given: Sequence[SlotRule], is_wanted: bool, found: Findings) -> None:
    moved = ({move.source for move in given}, {move.target for move in given})
    for side, prefixes, kept in zip((ours, theirs), moved, (found.source_only, found.target_only), strict=True):
        slots = [t for tree in side.optimizer_trees if tree.prefix not in prefixes for t in side.trees[tree].values()]
        state = (*side.counters, *side.settings, *side.unlinked, *slots)
        kept.update(tensor.name for tensor in state if tensor.name not in side.covered)
    if is_wanted and theirs.has_optimizer:
        remark = "the source has no optimizer state, so the target keeps its own"
        found.notes.add(remark)
        warn(remark)


def _assembled(found: Findings, given: Rules, traced: Correspondence, ours: Side, theirs: Side) -> Rules:
    sources, targets = ours.checkpoint.by_name, theirs.checkpoint.by_name
    changing = [rule for rule in found.rules if rule.steps or rule.sources != rule.targets]
    rules = [*given.rules, *map(as_rule, condensed(changing, sources, targets))]
    # A tree that stays needs no move, unless its names and shapes may not show that it follows the weights' rules.
    unclear = {tree.prefix for tree in (ours.trees if given.source_only else ours.averages)} if rules else set()
    moves = [move for move in found.moves if move != move.inverse() or move.scale != 1 or move.source in unclear]
    layers = [[tensor.name for tensor in layer.weights.values()] for layer in ours.layers]
    layers = [names for names in layers if any(ours.covered.get(name, True) for name in names)]
    return Rules(
        rules,
        slots=[*given.slots, *moves],
        source_only=[*given.source_only, *covering(found.source_only, sources)],
        target_only=[*given.target_only, *covering(found.target_only, targets)],
        mesh=given.mesh,
        undecided=found.undecided,
        notes=list(dict.fromkeys([*given.notes, *traced.notes, *found.notes.lines(6)])),
        assumed=list(dict.fromkeys([*given.assumed, *traced.assumed, *found.assumed.lines(20)])),
        paired=(sum(any(found.sent.get(name) for name in names) for names in layers), len(layers)),
    )
