"""Applies rules to a checkpoint, giving another that is just as lazy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.errors import BridgeError, RuleError, counted, some
from bridge.core.layout import Layout, Mesh, shard_shape
from bridge.core.optimizer_names import AVERAGE, Follows
from bridge.core.static_state import is_static
from bridge.core.tensor import Kind, Purpose, Role, TensorRecord
from bridge.keras_model import model_numbers
from bridge.reads import views
from bridge.rules import (
    checked_spans,
    drafted_names,
    fixed_leaves,
    fixed_numbers,
    inverse_strays,
    learning_rates,
    open_questions,
    running_means,
    slot_scales,
    slot_trees,
    steps,
    verdicts,
)
from bridge.rules.language import Rules, SlotRule, records_of
from bridge.rules.name_index import AnyOf, NameIndex, unboxed
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import RuleRecord, blaming
from bridge.rules.slot_trees import Slot, SlotTree
from bridge.rules.steps import Part, StepContext

_KEEP_LAYOUT = ("cast", "stack", "unstack", "copy", "same", "count_from_powers", "powers_from_count", "recount")


class _Hit(NamedTuple):
    """A match of one of a rule's patterns."""

    number: int  # of the rule, from 1
    position: int  # of the pattern, in its `from`
    values: dict[str, str]


@dataclass
class _Work:
    """One application of one rule: to weights, or to one tree of their slots."""

    number: int
    values: dict[str, str]
    tree: SlotTree | None
    inputs: dict[int, TensorRecord] = field(default_factory=dict)


def applied(checkpoint: CheckpointRecord, rules: Rules) -> CheckpointRecord:
    checkpoint = drafted_names.as_drafted(checkpoint, rules.source_model, AnyOf(rules.source_only).matches)
    _require_as_drafted(checkpoint, rules)
    checkpoint, rules = slot_scales.with_rates(checkpoint, rules, partial(_results, checkpoint, rules))
    checkpoint = running_means.as_sums(checkpoint, rules.source_means)
    application = _Application(checkpoint, rules)
    application.run()
    if not rules.accepted:
        verdicts.refuse_unproved(rules.check, rules.assumed)
    result = running_means.as_means(application.result(), rules.target_means)
    if rules.target_model.numbers and (rules.check or not result.numbers):  # a check proves another formula equal
        numbers = fixed_numbers.not_among(rules.target_model.numbers, filter(is_static, result.tensors))
        result.numbers = model_numbers.marked(numbers, model_numbers.BORROWED)
    if not rules.accepted:
        checked_spans.refuse_others(rules.trains_alike, checkpoint, result, application.source_only.matches)
    drafted_names.give_identities(result, rules.target_model)
    return rules.target_tree.imposed_on(result)


def destinations(checkpoint: CheckpointRecord, rules: Rules) -> dict[str, list[str]]:
    """For each tensor that the rules take or leave behind, the names that its values go to.

    Slots that only follow their weights are not among them, and no move of a whole tree is made.
    """
    return _of_what_is_taken(checkpoint, rules).sent


def _require_as_drafted(checkpoint: CheckpointRecord, rules: Rules) -> None:
    """The other model has in its code whatever static state the rules do not carry."""
    source, target = rules.source_model, rules.target_model
    if not (source.static or source.numbers):
        return
    taken = AnyOf([text for rule in records_of(rules) for text in rule.sources])
    if source.static and not target.static:
        fixed_leaves.require_as_drafted(checkpoint, source.static, taken.matches)
    if source.numbers and (rules.check or not target.numbers):
        carried = [tensor for tensor in checkpoint.tensors if is_static(tensor) and taken.matches(tensor.name)]
        fixed_numbers.require_as_drafted(checkpoint, fixed_numbers.not_among(source.numbers, carried), source.static)


def _results(checkpoint: CheckpointRecord, rules: Rules) -> dict[str, TensorRecord]:
    return {name: tensor for name, (tensor, _) in _of_what_is_taken(checkpoint, rules).made.items()}


def _of_what_is_taken(checkpoint: CheckpointRecord, rules: Rules) -> _Application:
    application = _Application(checkpoint, replace(rules, undecided=(), slots=()))
    application.run(only_taken=True)
    return application


def _with_averages_for_weights(checkpoint: CheckpointRecord, rules: Rules) -> CheckpointRecord:
    for move in rules.slots:
        if not move.as_weights:
            continue
        wanted = SlotTree(move.source, move.source_root)
        found = slot_trees.find(checkpoint, [wanted])
        found = {t: slot for t, slot in found.items() if slot.tree == wanted and slot.variable in checkpoint.by_name}
        averages = {slot.variable: tensor for tensor, slot in found.items()}
        if not averages:
            raise RuleError(
                f"the weights are to come from {move.source!r}, which matches nothing in {checkpoint.path}. "
                "If that is in the optimizer, load without optimizer=False"
            )
        is_moved = any(other.source == move.source and not other.as_weights for other in rules.slots)
        tensors = []
        for tensor in checkpoint.tensors:
            if average := averages.get(tensor.name):
                source = average.source if move.scale == 1 else views.Scaled(average.source, move.scale)
                tensors.append(replace(tensor, source=source, origin=average.name))
            elif is_moved or tensor not in found:
                tensors.append(tensor)
        checkpoint = replace(checkpoint, tensors=tensors)
    return checkpoint


class _Application:
    """One run of rules over one checkpoint."""

    def __init__(self, checkpoint: CheckpointRecord, rules: Rules) -> None:
        self.before = checkpoint
        self.checkpoint = _with_averages_for_weights(checkpoint, rules)
        self.rules = rules
        self.records = records_of(rules)
        self.moves: dict[str, list[SlotRule]] = {}
        for move in rules.slots:
            if not move.as_weights:
                self.moves.setdefault(move.source, []).append(move)
        self.holds = {move: (AnyOf(move.source_weights), AnyOf(move.target_weights)) for move in rules.slots}
        declared = [SlotTree(prefix, moves[-1].source_root) for prefix, moves in self.moves.items()]
        self.slots = slot_trees.find(self.checkpoint, declared)
        self.names = list(dict.fromkeys([*self.checkpoint, *(slot.variable for slot in self.slots.values())]))
        self.unboxed = unboxed(self.names)
        self.source_only = AnyOf(rules.source_only)
        self.hits: dict[str, list[_Hit]] = {}
        self.made: dict[str, tuple[TensorRecord, str]] = {}
        self.makers: dict[str, tuple[int, str]] = {}  # of what is no slot: its rule's number, and its old name
        self.work: dict[object, _Work] = {}
        self.renamed_slots: dict[TensorRecord, tuple[int, str]] = {}
        self.sent: dict[str, list[str]] = {}

    def run(self, only_taken: bool = False) -> None:
        self._find_hits()
        open_questions.refuse(self.rules.undecided, self.checkpoint.tensors, self.slots, self._is_answered)
        for tensor in self.checkpoint.tensors:
            if self._is_left_behind(tensor):
                self.sent[tensor.name] = []
            elif not only_taken or self._own_hit(tensor, self.slots.get(tensor)):
                self._refuse_stray(tensor.name)
                self._plan(tensor, self.slots.get(tensor))
        for work in self.work.values():
            rule = self.records[work.number - 1]
            with blaming(f"{rule.label(work.number)}, on {next(iter(work.inputs.values())).name}"):
                self._run(rule, work)

    def _find_hits(self) -> None:
        """A pattern goes by names. Only one that matches no name at all goes by aliases and keys."""
        names, boxes = NameIndex.of(self.names), NameIndex((box, name) for name, box in self.unboxed.items())
        others = NameIndex(
            (spelling, tensor.name)
            for tensor in self.checkpoint.tensors
            for spelling in (*tensor.aliases, tensor.key)
            if not self.checkpoint.is_list_position(spelling)
        )
        boxed_hits = []
        for number, rule in enumerate(self.records, 1):
            for position, text in enumerate(rule.sources):
                found, boxed = names.matching(text), boxes.matching(text)
                if not found and not boxed and not (found := others.matching(text)):
                    hint = hint_closest(text, self.names)
                    raise RuleError(f"{rule.label(number)} matches nothing in {self.checkpoint.path}{hint}")
                for name, values in found.items():
                    self.hits.setdefault(name, []).append(_Hit(number, position, values))
                boxed_hits += [(name, _Hit(number, position, values)) for name, values in boxed.items()]
        for name, hit in boxed_hits:  # last, so that a rule which spells the level out wins
            self.hits.setdefault(name, []).append(hit)
        trees = {slot.tree.prefix for slot in self.slots.values()}
        for number, move in enumerate(self.rules.slots, 1):
            if move.source not in trees and not move.as_weights:
                raise RuleError(f"slot {number} (from {move.source!r}) matches nothing in {self.checkpoint.path}")

    def _is_left_behind(self, tensor: TensorRecord) -> bool:
        names = [tensor.name, self.slots[tensor].variable] if tensor in self.slots else [tensor.name]
        names += [self.unboxed[name] for name in names if name in self.unboxed]
        return any(map(self.source_only.matches, names)) or self._is_spare_bookkeeping(tensor)

    def _is_spare_bookkeeping(self, tensor: TensorRecord) -> bool:
        """Some files of a model hold metrics and seeds that its draft never saw, and a pytree has no place for them."""
        if not tensor.is_for(Purpose.BOOKKEEPING) or is_static(tensor) or tensor.name in self.hits:
            return False
        return bool(self.records and self.rules.source_model.weights) and not self.rules.target_model.weights

    def _is_answered(self, tensor: TensorRecord) -> bool:
        is_moved = tensor in self.slots and self.slots[tensor].tree.prefix in self.moves
        return is_moved or tensor.name in self.hits or self._is_left_behind(tensor)

    def _refuse_stray(self, name: str) -> None:
        if name in self.checkpoint.strays and name in self.hits:
            number = self.hits[name][0].number
            rule = self.records[number - 1]
            if inverse_strays.outline(rule) == self.checkpoint.strays[name]:
                raise RuleError(
                    f"{rule.label(number)} would change {name}, which the rule that it reverses did not make. "
                    f"Put a rule of its own for {name} first; one with the same from and to leaves it alone"
                )

    def _own_hit(self, tensor: TensorRecord, slot: Slot | None) -> _Hit | None:
        """A rule that is broad enough to match a slot and its weight is about the weight."""
        followed = {hit.number for hit in self.hits.get(slot.variable, ())} if slot else set()
        return next((hit for hit in self.hits.get(tensor.name, ()) if hit.number not in followed), None)

    def _plan(self, tensor: TensorRecord, slot: Slot | None) -> None:
        own = self._own_hit(tensor, slot)
        followed = self.hits.get(slot.variable, []) if slot else []
        if slot is None or not (followed or slot.tree.prefix in self.moves):
            self._add(tensor, own, None)
        elif own is None:
            self._add(tensor, followed[0] if followed else None, slot)
        elif self._only_renames(own.number) and followed and self.records[followed[0].number - 1].steps:
            rule = self.records[own.number - 1]
            self.renamed_slots[tensor] = (own.number, pattern(rule.targets[0]).fill(own.values))
            self._add(tensor, followed[0], slot)
        else:
            self._add(tensor, own, None)

    def _only_renames(self, number: int) -> bool:
        rule = self.records[number - 1]
        return not (rule.drop or rule.steps) and len(rule.sources) == len(rule.targets) == 1

    def _add(self, tensor: TensorRecord, hit: _Hit | None, slot: Slot | None) -> None:
        if hit is None and slot is None:
            self.makers[tensor.name] = (0, tensor.name)
            self._emit(replace(tensor), "no rule")
        elif hit is None and slot is not None:
            self._emit_result(
                [tensor], Part(tensor.source, tensor.layout), slot.variable, slot.tree, None, "a slot rule"
            )
        elif hit is not None and self.records[hit.number - 1].drop:
            self.sent[tensor.name] = []
        elif hit is not None:
            rule = self.records[hit.number - 1]
            values = dict(hit.values)
            position = hit.position
            if rule.stack:
                if not (text := values.pop(rule.stack.options["over"])).isdecimal():
                    raise RuleError(f"{rule.label(hit.number)} stacks by number, and in {tensor.name} that is {text!r}")
                position = int(text)
            where = slot and slot.tree
            work = self.work.setdefault((hit.number, where, *sorted(values.items())), _Work(hit.number, values, where))
            if work.inputs.setdefault(position, tensor) is not tensor:
                raise RuleError(
                    f"{rule.label(hit.number)} takes {work.inputs[position].name} and {tensor.name} for one"
                )

    def _run(self, rule: RuleRecord, work: _Work) -> None:
        start = rule.stack.options.get("start", 0) if rule.stack else 0
        wanted = range(start, start + (len(work.inputs) if rule.stack else len(rule.sources)))
        if absent := [position for position in wanted if position not in work.inputs]:
            what = f"number {absent[0]}" if rule.stack else pattern(rule.sources[absent[0]]).fill(work.values)
            raise ValueError(f"{what} is missing, or an earlier rule took it")
        inputs = [work.inputs[position] for position in wanted]
        use = StepContext(len(rule.targets), work.tree.follows if work.tree else Follows.WEIGHT)
        parts = steps.run(rule.steps, [Part(tensor.source, tensor.layout) for tensor in inputs], use)
        if rule.unstack:
            over = rule.unstack.options["over"]
            start = rule.unstack.options.get("start", 0)
            names = [pattern(rule.targets[0]).fill(work.values | {over: str(start + n)}) for n in range(len(parts))]
        else:
            names = [pattern(target).fill(work.values) for target in rule.targets]
        if len(names) != len(parts):
            raise ValueError(f"it makes {counted(len(parts), 'tensor')} and has {counted(len(names), 'name')} for them")
        if inputs[0] in self.renamed_slots and (len(inputs), len(parts)) != (1, 1):
            number, _ = self.renamed_slots[inputs[0]]
            raise ValueError(f"rule {number} renames a slot that this rule splits or joins; move it with [[slot]]")
        for name, part in zip(names, parts, strict=True):
            if work.tree is None:
                self.makers[name] = (work.number, inputs[0].name)
            self._emit_result(inputs, part, name, work.tree, rule, rule.label(work.number))

    def _move(self, within: SlotTree, slot: TensorRecord, weight: str) -> SlotRule:
        """`weight` is the name that the slot's weight gets. With no move for it, a slot stays in its tree."""
        for move in reversed(self.moves.get(within.prefix, ())):
            ours, theirs = self.holds[move]
            is_from = not move.source_weights or ours.matches(self.slots[slot].variable)
            if is_from and (not move.target_weights or theirs.matches(weight)):
                return move
        return SlotRule(within.prefix, within.prefix, within.root, within.root)

    def _emit_result(
        self,
        inputs: Sequence[TensorRecord],
        part: Part,
        name: str,
        within: SlotTree | None,
        rule: RuleRecord | None,
        by: str,
    ) -> None:
        first = inputs[0]
        source, layout = part
        role = first.role if name == first.name or first.is_for(Purpose.OPTIMIZER, Purpose.METRIC) else None
        done = [step.name for step in rule.steps] if rule else []
        if within is not None:
            move = self._move(within, first, name)
            into = SlotTree(move.target, move.target_root)
            role = Role(Purpose.SLOT, into.owner, into.slot, name)
            if into.is_suffix or AVERAGE.fullmatch(into.slot):
                role = None  # its name says what it is
            name = into.name_for(name)
            name = self.renamed_slots.get(first, (0, name))[1]
            if move.scale != 1:
                source = views.Scaled(source, move.scale)
                done.append(f"times {move.scale:g}")
        if rule is not None and rule.layout is not None:
            layout = self._layout(rule.layout, source.shape)
        elif layout is not None and shard_shape(layout, source.shape) is None:
            layout = None
        origin = first.origin or first.name
        if len(inputs) > 1:
            origin += f" and {len(inputs) - 1} more"
        if done:
            origin += f" ({', '.join(done)})"
        tensor = replace(first, source=source, layout=layout, role=role, origin=origin)
        is_still_a_key = first.kind is Kind.PRNG_KEY and set(done) <= {"stack", "unstack"}
        if source is not first.source and not is_still_a_key:
            tensor.kind, tensor.key_impl = Kind.ARRAY, ""
        if name != first.name:
            tensor.name = tensor.key = name
            tensor.path = tree.split(name)
            tensor.aliases = ()
            tensor.box = ""
            tensor.identity = None
        for taken in inputs:
            self.sent.setdefault(taken.name, []).append(name)
        self._emit(tensor, by)

    @cached_property
    def _mesh(self) -> Mesh:
        """With no [mesh] in the rules, the axes get their sizes from the mesh that a load is given."""
        sizes: dict[str, int] = {}
        for rule in self.records:
            for axes in rule.layout or ():
                sizes |= dict.fromkeys(axes, 1)
        return self.rules.mesh or Mesh(sizes)

    def _layout(self, spec: Sequence[Sequence[str]], shape: tuple[int, ...]) -> Layout:
        mesh = self._mesh
        try:
            layout = Layout(mesh, [*spec, *[None] * (len(shape) - len(spec))])
        except BridgeError as error:
            raise ValueError(str(error)) from error
        if shard_shape(layout, shape) is None:
            raise ValueError(f"the layout {layout} does not split the shape {list(shape)} evenly")
        return layout

    def _emit(self, tensor: TensorRecord, by: str) -> None:
        if tensor.name in self.made:
            other, other_by = self.made[tensor.name]
            raise RuleError(
                f"two tensors land on {tensor.name!r}: {other.origin or other.name}, by {other_by}, and "
                f"{tensor.origin or tensor.name}, by {by}. Give one of them another name"
            )
        self.made[tensor.name] = (tensor, by)

    def result(self) -> CheckpointRecord:
        before = self.before
        tensors = [tensor for tensor, _ in self.made.values()]
        after = replace(before, tensors=tensors)
        after.target_only = (*before.target_only, AnyOf(self.rules.target_only))
        after.strays = inverse_strays.strays(self.records, self.makers) if self.records else before.strays
        after.notes = (*before.notes, *self.rules.notes, *verdicts.remarks(self.rules.check, self.rules.assumed))
        left_behind = [tensor for tensor in before.tensors if self.sent.get(tensor.name) == []]
        after.notes += tuple(learning_rates.of_this_checkpoint(left_behind))
        if after.strays and self.records:
            after.notes += (f"reversed, these rules would wrongly take {some(list(after.strays))} as well",)
        if any(step.name not in _KEEP_LAYOUT for rule in self.records for step in rule.steps):
            after.convention = ""
        if any(tensor.name not in before.by_name or tensor.key != before[tensor.name].key for tensor in tensors):
            # An old alias must not answer to a name that now means another tensor.
            after.native = None
            for tensor in tensors:
                tensor.aliases = tuple(alias for alias in tensor.aliases if alias not in self.made)
                tensor.path = tensor.path if tree.join(tensor.path) == tensor.name else tree.split(tensor.name)
        elif len(tensors) == len(before):
            return after
        after.containers = tree.arrange(tensors, before.path, before.containers)
        return after
