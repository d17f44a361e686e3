"""Applies rules to a checkpoint, giving another that is just as lazy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bridge.core import tree, views
from bridge.core.checkpoint import CheckpointRecord, hint_closest
from bridge.core.errors import BridgeError, RuleError, counted, table
from bridge.core.layout import Layout, Mesh, shard_shape
from bridge.core.tensor import Kind, Purpose, Role, TensorRecord
from bridge.rules import slot_trees, steps
from bridge.rules.fitting import POSITIONAL
from bridge.rules.language import Rules, SlotRule, records_of
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import RuleRecord, blaming
from bridge.rules.slot_trees import Follows, Slot, SlotTree
from bridge.rules.steps import Part, Use


class _Hit(NamedTuple):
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
    application = _Application(checkpoint, rules)
    application.run()
    return application.result()


def destinations(checkpoint: CheckpointRecord, rules: Rules) -> dict[str, list[str]]:
    """For each tensor that the rules take or leave behind, the names that its values go to."""
    application = _Application(checkpoint, replace(rules, undecided=()))
    application.run()
    return application.sent


@dataclass(frozen=True)
class AnyOf:
    """Whether one of some patterns matches a tensor's name. A class, since a checkpoint that holds one must pickle."""

    patterns: Sequence[str]

    def matches(self, name: str) -> bool:
        return any(pattern(text).match(name) is not None for text in self.patterns)

    def __call__(self, tensor: TensorRecord) -> bool:
        return self.matches(tensor.name)


class _Application:
    def __init__(self, checkpoint: CheckpointRecord, rules: Rules) -> None:
        self.checkpoint, self.rules, self.records = checkpoint, rules, records_of(rules)
        self.moves = {move.source: move for move in rules.slots}
        self.slots = slot_trees.find(checkpoint, [SlotTree(move.source, move.source_root) for move in rules.slots])
        self.hits: dict[str, list[_Hit]] = {}
        self.made: dict[str, tuple[TensorRecord, str]] = {}
        self.work: dict[object, _Work] = {}
        self.renamed_slots: dict[TensorRecord, tuple[int, str]] = {}
        self.sent: dict[str, list[str]] = {}

    def run(self) -> None:
        self._find_hits()
        left_behind = AnyOf(self.rules.source_only).matches
        self._refuse_undecided(left_behind)
        for tensor in self.checkpoint.tensors:
            slot = self.slots.get(tensor)
            if left_behind(tensor.name) or (slot and left_behind(slot.variable)):
                self.sent[tensor.name] = []
            else:
                self._plan(tensor, slot)
        for work in self.work.values():
            rule = self.records[work.number - 1]
            with blaming(f"{rule.label(work.number)}, on {next(iter(work.inputs.values())).name}"):
                self._run(rule, work)

    def _find_hits(self) -> None:
        """A pattern goes by names. Only one that matches no name at all goes by aliases and keys."""
        names = {tensor.name: [tensor.name] for tensor in self.checkpoint.tensors}
        names |= {slot.variable: [slot.variable] for slot in self.slots.values()}
        others = {t.name: [n for n in (*t.aliases, t.key) if not POSITIONAL.search(n)] for t in self.checkpoint.tensors}
        for number, rule in enumerate(self.records, 1):
            for position, text in enumerate(rule.sources):
                exact = not pattern(text).placeholders and text in names
                found = dict(_matches(text, {text: [text]} if exact else names)) or dict(_matches(text, others))
                if not found:
                    hint = hint_closest(text, list(names))
                    raise RuleError(f"{rule.label(number)} matches nothing in {self.checkpoint.path}{hint}")
                for name, values in found.items():
                    self.hits.setdefault(name, []).append(_Hit(number, position, values))
        for number, move in enumerate(self.rules.slots, 1):
            if not any(slot.tree.prefix == move.source for slot in self.slots.values()):
                raise RuleError(f"slot {number} (from {move.source!r}) matches nothing in {self.checkpoint.path}")

    def _refuse_undecided(self, left_behind: Callable[[str], bool]) -> None:
        def is_open(source: str) -> bool:
            inside = [t for t in self.checkpoint.tensors if f"{t.name}/".startswith(f"{source}/")]
            moved = {tensor for tensor, slot in self.slots.items() if slot.tree.prefix in self.moves}
            return not inside or any(not (t.name in self.hits or left_behind(t.name) or t in moved) for t in inside)

        if still := [entry for entry in self.rules.undecided if is_open(entry.source)]:
            rows = [(entry.source, str(entry).removeprefix(f"{entry.source}: ")) for entry in still]
            raise RuleError(
                f"the rules leave {counted(len(still), 'question')} undecided. Answer with pairs= (--pair) when "
                f"drafting them, or with rules of your own{table(rows)}"
            )

    def _plan(self, tensor: TensorRecord, slot: Slot | None) -> None:
        hits = self.hits.get(tensor.name, [])
        followed = self.hits.get(slot.variable, []) if slot else []
        # A rule that is broad enough to match a slot and its weight is about the weight.
        own = next((hit for hit in hits if all(hit.number != other.number for other in followed)), None)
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
            self._emit(replace(tensor), "no rule")
        elif hit is None and slot is not None:
            self._emit_result(
                [tensor], Part(tensor.source, tensor.layout), slot.variable, slot.tree, None, "a slot rule"
            )
        elif hit is not None and self.records[hit.number - 1].drop:
            self.sent[tensor.name] = []
        elif hit is not None:
            rule = self.records[hit.number - 1]
            values, position = dict(hit.values), hit.position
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
        use = Use(len(rule.targets), work.tree.follows if work.tree else Follows.WEIGHT)
        parts = steps.run(rule.steps, [Part(tensor.source, tensor.layout) for tensor in inputs], use)
        if rule.unstack:
            over, start = rule.unstack.options["over"], rule.unstack.options.get("start", 0)
            names = [pattern(rule.targets[0]).fill(work.values | {over: str(start + n)}) for n in range(len(parts))]
        else:
            names = [pattern(target).fill(work.values) for target in rule.targets]
        if len(names) != len(parts):
            raise ValueError(f"it makes {counted(len(parts), 'tensor')} and has {counted(len(names), 'name')} for them")
        if inputs[0] in self.renamed_slots and (len(inputs), len(parts)) != (1, 1):
            number, _ = self.renamed_slots[inputs[0]]
            raise ValueError(f"rule {number} renames a slot that this rule splits or joins; move it with [[slot]]")
        for name, part in zip(names, parts, strict=True):
            self._emit_result(inputs, part, name, work.tree, rule, rule.label(work.number))

    def _emit_result(
        self,
        inputs: Sequence[TensorRecord],
        part: Part,
        name: str,
        within: SlotTree | None,
        rule: RuleRecord | None,
        by: str,
    ) -> None:
        first, (source, layout) = inputs[0], part
        role = first.role if name == first.name or first.is_for(Purpose.OPTIMIZER, Purpose.METRIC) else None
        done = [step.name for step in rule.steps] if rule else []
        if within is not None:
            move = self.moves.get(within.prefix, SlotRule(within.prefix, within.prefix, within.root, within.root))
            optimizer, _, slot = move.target.rpartition("/")
            role = Role(Purpose.SLOT, optimizer, slot, name)
            name = f"{move.target}/{name.removeprefix(move.target_root + '/') if move.target_root else name}"
            name = self.renamed_slots.get(first, (0, name))[1]
            if move.scale != 1:
                source, done = views.Scaled(source, move.scale), [*done, f"times {move.scale:g}"]
        if rule is not None and rule.layout is not None:
            layout = self._layout(rule.layout, source.shape)
        elif layout is not None and shard_shape(layout, source.shape) is None:
            layout = None
        origin = first.name
        if len(inputs) > 1:
            origin += f" and {len(inputs) - 1} more"
        if done:
            origin += f" ({', '.join(done)})"
        tensor = replace(first, source=source, layout=layout, role=role, origin=origin)
        is_still_a_key = first.kind is Kind.PRNG_KEY and set(done) <= {"stack", "unstack"}
        if source is not first.source and not is_still_a_key:
            tensor.kind, tensor.key_impl = Kind.ARRAY, ""
        if name != first.name:
            tensor.name, tensor.key, tensor.aliases, tensor.path, tensor.box = name, name, (), tree.split(name), ""
        for taken in inputs:
            self.sent.setdefault(taken.name, []).append(name)
        self._emit(tensor, by)

    def _layout(self, spec: Sequence[Sequence[str]], shape: tuple[int, ...]) -> Layout:
        """With no [mesh] in the rules, the axes get their sizes from the mesh that a load is given."""
        mesh = self.rules.mesh or Mesh({a: 1 for rule in self.records for axes in rule.layout or () for a in axes})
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
        before, tensors = self.checkpoint, [tensor for tensor, _ in self.made.values()]
        after = replace(before, tensors=tensors)
        after.target_only = (*before.target_only, AnyOf(self.rules.target_only))
        after.notes = (*before.notes, *self.rules.notes)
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


def _matches(text: str, names: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, dict[str, str]]]:
    match = pattern(text).match
    for name, spellings in names.items():
        for spelling in spellings:
            if (values := match(spelling)) is not None:
                yield name, values
                break
