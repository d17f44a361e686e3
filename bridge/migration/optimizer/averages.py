"""Drafts what becomes of moving averages of the weights."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.core.errors import RuleError
from bridge.migration.correspondence import Correspondence
from bridge.migration.sides import Side
from bridge.rules import slot_trees
from bridge.rules.language import SlotRule, Undecided
from bridge.rules.slot_trees import SlotTree

_DEBIASED = (
    "optax.ema with debias=True keeps the average times 1 - decay ** count, and no file says if it has that option. "
    "Answer with a [[slot]], whose scale is that factor towards Optax and its inverse from there, or 1"
)


def draft(
    source: Side, target: Side, given: Sequence[SlotRule], optimizer: bool, ema: bool, found: Correspondence
) -> None:
    """With `ema`, the source's averages are also taken for its weights."""
    ours = [tree for tree in source.averages if all(tree.prefix != move.source for move in given)]
    theirs = [tree for tree in target.averages if all(tree.prefix != move.target for move in given)]
    taken = _as_weights(source, found) if ema and not any(move.as_weights for move in given) else []
    for tree in ours:
        reached = {name for weight in source.trees[tree] for name in found.sent.get(weight, ())}
        others = [other for other in theirs if found.undecided or not reached.isdisjoint(target.trees[other])]
        others = [other for other in others if other.prefix == tree.prefix] or others
        if not optimizer:
            others = [
                other for other in others if not (_is_in_optimizer(source, tree) or _is_in_optimizer(target, other))
            ]
        theirs = [other for other in theirs if other not in others]
        if len(others) > 1 or (others and _counts(source, tree) != _counts(target, others[0])):
            why = _DEBIASED if len(others) == 1 else "the target has several moving averages. Answer with a [[slot]]"
            found.undecided.append(Undecided(tree.prefix, why, tuple(other.prefix for other in others)))
        elif others:
            found.moves.append(SlotRule(tree.prefix, others[0].prefix, tree.root, others[0].root))
            held = target.trees[others[0]]
            spare = (t.name for w, t in source.trees[tree].items() if any(n not in held for n in found.sent.get(w, ())))
            found.source_only.update(spare)
        elif tree not in taken:
            found.source_only.update(tensor.name for tensor in source.trees[tree].values())
            is_lost_state = optimizer and target.has_optimizer and _is_in_optimizer(source, tree)
            say = found.assume if is_lost_state else found.note
            say("this moving average is left behind; ema=True takes it for the weights", tree.prefix)
    for other in theirs:
        if _is_in_optimizer(target, other) or not optimizer:
            found.target_only.update(tensor.name for tensor in target.trees[other].values())
            starts_afresh = _is_in_optimizer(target, other) and not (optimizer and source.has_optimizer)
            say = found.note if starts_afresh else found.assume
            say("the target keeps its own moving average, which is not of these weights", other.prefix)
        else:
            found.note(f"nothing fits the target's {other.prefix}: add rules or, if it is new, load with partial=True")


def _as_weights(source: Side, found: Correspondence) -> list[SlotTree]:
    trees = source.averages
    if not trees:
        raise RuleError(f"{source.checkpoint.path} has no moving average of its weights. Leave out ema=True")
    weights = [weight for tree in trees for weight in source.trees[tree]]
    if len(set(weights)) < len(weights):
        names = " and ".join(tree.prefix for tree in trees)
        raise RuleError(f"{names} are averages of the same weights. Leave all but one out with exclude=")
    for tree in trees:
        if _counts(source, tree):
            raise RuleError(f"{tree.prefix} cannot be taken for the weights: {_DEBIASED}, with as_weights = true")
        found.moves.append(SlotRule(tree.prefix, source_root=tree.root, as_weights=True))
    return trees


def _counts(side: Side, tree: SlotTree) -> bool:
    return tree.slot == "ema" and any(f"{tree.owner}/count{box}" in side.checkpoint for box in ("", "/value"))


def _is_in_optimizer(side: Side, tree: SlotTree) -> bool:
    return slot_trees.is_optimizer_state(next(iter(side.trees[tree].values())))
