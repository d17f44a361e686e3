"""Drafts the rules for an optimizer's scalars: its step counts and its learning rate."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

from bridge.core.optimizer_names import ACCUMULATORS
from bridge.core.tensor import Purpose, TensorRecord
from bridge.migration.conventions.forms import State
from bridge.migration.correspondence import Correspondence
from bridge.migration.optimizer import adam_powers
from bridge.migration.sides import Side, counts_updates, leaf, parent
from bridge.rules.language import Undecided
from bridge.rules.learning_rates import value_of
from bridge.rules.name_index import ancestors
from bridge.rules.patterns import literal
from bridge.rules.rule_record import RuleRecord
from bridge.rules.slot_trees import SlotTree

Partners = Sequence[tuple[State, State]]
Tensors = Sequence[TensorRecord]
Link = tuple[list[TensorRecord], list[TensorRecord]]  # the source's counts of one optimizer, and the target's
_POWERS = ("beta1_power", "beta2_power")
_ANY_POWER = re.compile(r"beta[12]_power(_\d+)?")
_CHAINED_COUNTERS = ("count", "step")
LOOP_COUNTERS = ("step", "global_step")
_LOOP_LEFT = "no optimizer counts as this does, so it is left behind, and the reversed rules do not fill it"
_BRANCH = re.compile(r".*/inner_states/[^/]+/")


def draft(source: Side, target: Side, partners: Partners, needed: Collection[str], found: Correspondence) -> None:
    """`needed` are the scalars that the target's optimizers cannot resume without."""
    asked = _ask_of_accumulation(source, target, found)
    if not asked:
        _link_namesakes(source, target, partners, needed, found)
        asked = _ask_of_several_powers(source, target, found) or _link_powers(source, target, found)
        _link_slotless(source, target, found)
        _link_steps(source, target, partners, asked, found)
    _link_rates(source, target, found)
    left = [t for t in (*source.counters, *source.settings) if t.name not in found.sent and t not in asked]
    found.source_only.update(tensor.name for tensor in left)
    if values := [f"{t.name} = {value:g}" for t in left if t in source.settings and (value := _number(t))]:
        found.note(f"left behind, so set them in the target's optimizer. At drafting, {', '.join(values)}")
    kept = [t for t in (*target.counters, *target.settings) if t.name not in found.filled and t not in asked]
    found.target_only.update(tensor.name for tensor in kept if leaf(tensor.name) not in needed)
    for tensor in kept:
        if tensor in target.counters:
            could_be_known = _unit(tensor) == "calls" and bool(source.counters)
            say = found.assume if counts_updates(tensor) or could_be_known else found.note
            say("no count of the source's is for this, so it keeps the target's own value", tensor.name)


def link_step_alone(source: Side, target: Side, found: Correspondence) -> None:
    """Where no slots cross, the step still does. It stays out of an optimizer whose slots start afresh."""
    ours = [t for t in source.counters if counts_updates(t) or leaf(t.name) in LOOP_COUNTERS]
    ours = [tensor for tensor in ours if leaf(tensor.name) in LOOP_COUNTERS] or ours
    theirs = [t for t in target.counters if leaf(t.name) in LOOP_COUNTERS or counts_updates(t)]
    if target.optimizer_trees:
        theirs = [tensor for tensor in theirs if leaf(tensor.name) in LOOP_COUNTERS]
    namesakes = {tensor.name for tensor in ours} & {tensor.name for tensor in theirs}
    if len(ours) == 1 or (not namesakes and len(set(map(value_of, ours))) == 1):
        _link(ours, theirs, found)
        return
    for tensor in theirs:
        if tensor.name in namesakes:
            _link([source.checkpoint.by_name[tensor.name]], [tensor], found)
        elif ours:
            found.assume("the source has several step counts, so this keeps the target's own value", tensor.name)


def _link_steps(
    source: Side, target: Side, partners: Partners, asked: Collection[TensorRecord], found: Correspondence
) -> None:
    free_ours = [t for t in source.counters if t.name not in found.sent and t not in asked]
    free_theirs = [t for t in target.counters if t.name not in found.filled and t not in asked]
    ours = _clocks(free_ours, [state for state, _ in partners])
    theirs = _clocks(free_theirs, [state for _, state in partners])
    groups = _connected(partners)
    has_trained = any(map(value_of, ours))
    our_loops = [t for t in free_ours if _unit(t) == "calls" and t not in ours and (value_of(t) or not has_trained)]
    their_loops = [t for t in free_theirs if _unit(t) == "calls" and t not in theirs]
    links = [(list(ours), list(theirs))]
    if len(ours) > 1 and len(theirs) > 1 and len(groups) > 1:
        links = _by_nearness(ours, theirs, groups, found)
    if with_the_loop := _link_of_the_loop(links, our_loops):
        with_the_loop[0].extend(our_loops)
        with_the_loop[1].extend(their_loops)
    elif our_loops:
        found.assume(_LOOP_LEFT, *(tensor.name for tensor in our_loops))
    for sources, targets in links:
        _link_counts(sources, targets, source.may_skip_steps or target.may_skip_steps, found)


def _link_of_the_loop(links: Sequence[Link], loops: Tensors) -> Link | None:
    """A loop may update one of its optimizers several times, so only equal counts show which it goes with."""
    if len(links) == 1:
        return links[0]
    counted = [link for link in links if link[0]]
    wanted = {value_of(count) for count in loops or [link[0][0] for link in counted]}
    return next((link for link in counted if value_of(link[0][0]) and wanted == {value_of(link[0][0])}), None)


def _link_counts(ours: Tensors, theirs: Tensors, may_skip_steps: bool, found: Correspondence) -> None:
    units = {"from": list(map(_unit, ours)), "to": list(map(_unit, theirs))}
    is_beside_tfs_own = "calls" in units["from"] and any(count.is_for(Purpose.OPTIMIZER) for count in ours)
    do_differ = "calls" in units["from"] and len(set(map(value_of, ours))) > 1
    may_differ = may_skip_steps or do_differ or is_beside_tfs_own or all("calls" in side for side in units.values())
    are_integers = all("int" in count.source.dtype for count in (*ours, *theirs))
    needs_units = may_differ and are_integers and len(ours) + len(theirs) > 2
    _link(ours, theirs, found, {"recount": units} if needs_units else None)


def _unit(count: TensorRecord) -> str:
    """A loop also counts the batches that its optimizer skips, and those of any optimizer before it."""
    return "calls" if leaf(count.name) in LOOP_COUNTERS else "batches"


def _ask_of_accumulation(source: Side, target: Side, found: Correspondence) -> set[TensorRecord]:
    """Keras counts batches, and Optax's MultiSteps counts updates. Returns the tensors that the question is about."""
    ours = {tree.slot for tree in source.trees}.intersection(ACCUMULATORS)
    theirs = {tree.slot for tree in target.trees}.intersection(ACCUMULATORS)
    if ours == theirs:
        return set()
    why = (
        "with gradient accumulation, one side counts batches and the other updates. They pair with train= on both "
        "traces, if both accumulate as Keras and optax.MultiSteps do. Or write a recount, and list any running means"
    )
    candidates = tuple(tensor.name for tensor in target.counters)
    found.undecided += [Undecided(tensor.name, why, candidates) for tensor in source.counters]
    return {*source.counters, *target.counters}


def _number(tensor: TensorRecord) -> float | None:
    return value_of(tensor) if "int" in tensor.source.dtype or "float" in tensor.source.dtype else None


def _link(sources: Tensors, targets: Tensors, found: Correspondence, step: dict[str, Any] | None = None) -> None:
    if not sources or not targets:
        return
    (name,) = step or [""]
    steps = [step] if step else []
    if len(sources) > 1 and name not in ("count_from_powers", "recount"):
        steps.insert(0, {"same": True})
    have, want = sources[0].source.dtype, targets[0].source.dtype
    is_float_count = any(leaf(t.name) == "iterations" and "float" in t.source.dtype for t in (*sources, *targets))
    if is_float_count and have != want and not step:
        steps.append({"cast": {"from": have, "to": want}})
    if len(targets) > 1 and name not in ("powers_from_count", "recount"):
        steps.append({"copy": True})
    ours, theirs = [tensor.name for tensor in sources], [tensor.name for tensor in targets]
    fields = {"from": list(map(literal, ours)), "to": list(map(literal, theirs)), "steps": steps}
    found.settle(ours, theirs, RuleRecord.parse(fields))


def _link_namesakes(
    source: Side, target: Side, partners: Partners, needed: Collection[str], found: Correspondence
) -> None:
    theirs = {tensor.name: tensor for tensor in (*target.counters, *target.settings)}
    # Where the target has further counts and the source has not, the namesakes must fill those too.
    names = {tensor.name for tensor in source.counters}
    has_powers = any(leaf(tensor.name) in _POWERS for tensor in (*source.settings, *target.settings))
    is_short = names < {tensor.name for tensor in target.counters} and not has_powers
    scalars = source.settings if is_short else [*source.counters, *source.settings]
    for tensor in scalars:
        if tensor.name in theirs:
            _link([tensor], [theirs[tensor.name]], found)
    for state, other in partners:
        for name in (*needed, *_POWERS):
            a, b = state.scalar(name), other.scalar(name)
            if a is not None and b is not None and found.is_open([a.name], [b.name]):
                _link([a], [b], found)


def _ask_of_several_powers(source: Side, target: Side, found: Correspondence) -> set[TensorRecord]:
    """With several of TF1's Adams, only the order in which they were made says whose `beta1_power_1` is."""
    sides = ((source, found.sent), (target, found.filled))
    powers = [
        t for side, done in sides for t in side.settings if _ANY_POWER.fullmatch(leaf(t.name)) and t.name not in done
    ]
    counts = [t for side, done in sides for t in side.counters if leaf(t.name) == "count" and t.name not in done]
    if len(powers) <= len(_POWERS) or not counts:
        return set()
    why = (
        "there are several of TF1's Adams, and no file says whose step count this is. "
        "Draft with rules= that have count_from_powers, or powers_from_count, for each"
    )
    asked = [tensor for tensor in (*powers, *counts) if tensor in (*source.settings, *source.counters)]
    candidates = tuple(tensor.name for tensor in (*powers, *counts) if tensor not in asked)
    found.undecided += [Undecided(tensor.name, why, candidates) for tensor in asked]
    return {*powers, *counts}


def _link_slotless(source: Side, target: Side, found: Correspondence) -> None:
    """Plain SGD beside another optimizer has only its count, which a schedule needs."""
    ours, theirs = _slotless(source, found.sent), _slotless(target, found.filled)
    if len(ours) == len(theirs) == 1:
        (sources,), (targets,) = ours.values(), theirs.values()
        _link(sources, targets, found)
        return
    for side, counts in (("source", ours), ("target", theirs)):
        if names := [tensor.name for tensors in counts.values() for tensor in tensors]:
            found.assume(f"the {side}'s optimizer with no slots is taken not to need a step count of its own", *names)


def _slotless(side: Side, done: Collection[str]) -> dict[str, list[TensorRecord]]:
    """Counts by their optimizer: one of TF's, or a branch of Optax's `multi_transform`."""
    counts: dict[str, list[TensorRecord]] = defaultdict(list)
    if not side.optimizer_trees:
        return {}
    for tensor in side.counters:
        branch = _BRANCH.match(tensor.name)
        is_tfs = tensor.is_for(Purpose.OPTIMIZER) and leaf(tensor.name) not in _CHAINED_COUNTERS
        owner = branch[0] if branch else f"{parent(tensor.name)}/"
        has_slots = any(tree.prefix.startswith(owner) for tree in side.optimizer_trees)
        if (branch or is_tfs) and not has_slots and tensor.name not in done:
            counts[owner].append(tensor)
    return counts


def _link_powers(source: Side, target: Side, found: Correspondence) -> set[TensorRecord]:
    """TF1's Adam keeps powers of its betas in place of a count. Returns the tensors that a question is about."""
    ours = _powers(source, found.sent)
    theirs = _powers(target, found.filled)
    if sorted((len(ours), len(theirs))) != [0, 2]:
        return set()
    side, other, done = (source, target, found.filled) if ours else (target, source, found.sent)
    owners = {tree.owner for tree in other.optimizer_trees}
    counts = [t for t in other.counters if t.name not in done and (not side.counters or parent(t.name) in owners)]
    if not counts:
        return set()
    powers = ours or theirs
    step = value_of(side.counters[0]) if len(side.counters) == 1 else None
    betas = adam_powers.betas([value_of(tensor) for tensor in powers], step)
    names = " and ".join(tensor.name for tensor in powers)
    if betas is None:
        name = "count_from_powers" if ours else "powers_from_count"
        why = f"{names} do not show which betas this Adam has. Add a rule with {name} = [beta1, beta2]"
        found.undecided.append(Undecided((ours or counts)[0].name, why))
        return {*powers, *counts}
    if not betas.is_sure:
        found.assume(f"taken for powers of the betas {betas.first} and {betas.second}", names)
    if ours and betas.are_spent:
        guess = "the run is past the last step that its beta powers hold, so this gets that step and not the true one"
        found.assume(guess, *(tensor.name for tensor in counts))
        _link(powers, counts, found, {"count_from_powers": {"betas": [betas.first, betas.second], "or_more": True}})
    elif ours:
        _link(powers, counts, found, {"count_from_powers": [betas.first, betas.second]})
    else:
        _link(counts, powers, found, {"powers_from_count": [betas.first, betas.second]})
    return set()


def _powers(side: Side, done: Collection[str]) -> list[TensorRecord]:
    found = [tensor for tensor in side.settings if leaf(tensor.name) in _POWERS and tensor.name not in done]
    return sorted(found, key=lambda tensor: leaf(tensor.name))


def _clocks(counters: Tensors, states: Sequence[State]) -> Tensors:
    """All of a chain's counts are the step. In TF only the optimizer's own is: not a loop's."""
    if all(leaf(tensor.name) in _CHAINED_COUNTERS for tensor in counters):
        return counters
    counters = [tensor for tensor in counters if tensor.is_for(Purpose.OPTIMIZER)] or counters
    owners = {tree.owner for state in states for tree in state.trees}
    return [tensor for tensor in counters if parent(tensor.name) in owners] or counters


def _connected(partners: Partners) -> list[list[tuple[State, State]]]:
    groups: list[list[tuple[State, State]]] = []
    for both in partners:
        joined = [group for group in groups if any(set(both) & set(other) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([both, *chain.from_iterable(joined)])
    return groups


def _by_nearness(ours: Tensors, theirs: Tensors, groups: Sequence[Partners], found: Correspondence) -> list[Link]:
    """With several optimizers, a count goes with the slots that it sits nearest to."""

    def nearness(count: TensorRecord, trees: Sequence[SlotTree]) -> int:
        places = set(ancestors(count.name))
        return max(len(places.intersection(ancestors(tree.prefix))) for tree in trees)

    members: dict[int, Link] = defaultdict(lambda: ([], []))
    for side, counts in enumerate((ours, theirs)):
        for count in counts:
            near = [max(nearness(count, both[side].trees) for both in group) for group in groups]
            if near.count(max(near)) == 1:
                members[near.index(max(near))][side].append(count)
            elif side == 1:
                why = "it could be the step of several optimizers. Draft with rules= that fill it, or keep it"
                found.undecided.append(Undecided(count.name, why, tuple(tensor.name for tensor in ours)))
    return list(members.values())


def _link_rates(source: Side, target: Side, found: Correspondence) -> None:
    rates = []
    for side, done in ((source, found.sent), (target, found.filled)):
        if any(leaf(tensor.name) == "decay" and value_of(tensor) for tensor in side.settings):
            return  # the rate that a legacy optimizer keeps is the one before its decay
        rates.append([t for t in side.settings if leaf(t.name).endswith("learning_rate") and t.name not in done])
    if len(rates[0]) == len(rates[1]) == 1:
        _link(rates[0], rates[1], found)
