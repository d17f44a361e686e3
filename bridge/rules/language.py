"""`bridge.Rule` and `bridge.Rules`. docs/rules.md is the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError, RuleError
from bridge.core.layout import Mesh
from bridge.rules import checked_spans, model_table, toml_text
from bridge.rules.checked_spans import Spans
from bridge.rules.learning_rates import LearningRate
from bridge.rules.model_table import ModelTable
from bridge.rules.patterns import literal, pattern
from bridge.rules.rule_record import RuleRecord, blaming, check_fields, texts
from bridge.rules.slot_trees import SlotTree
from bridge.rules.tree_outline import TreeOutline
from bridge.rules.verdicts import Verdict
from bridge.storage.paths import PathLike, locate


class Rule:
    """Renames and rearranges the tensors that a pattern matches.

    Args:
        from_: A name with placeholders, or several whose tensors are taken together.
        to: The new name, or several. Without it, the name stays.
        drop: Leaves the tensors out.
        layout: For each dimension, the mesh axes that split it, or "-".
        **steps_in_order: Steps such as `transpose=[1, 0]`, which run in the order given. To repeat one, pass
            `steps=[{"reshape": ...}, {"transpose": ...}, {"reshape": ...}]`.

    Example:
        >>> bridge.Rule("layer_{i}/w", "blocks/{i}/kernel", transpose=[1, 0])
        Rule('layer_{i}/w', to='blocks/{i}/kernel', transpose=[1, 0])
    """

    def __init__(
        self,
        from_: str | Sequence[str],
        to: str | Sequence[str] | None = None,
        *,
        drop: bool = False,
        layout: Sequence[str | Sequence[str] | None] | None = None,
        **steps_in_order: Any,
    ) -> None:
        with blaming(f"the rule from {from_!r}"):
            self._record = RuleRecord.parse({**steps_in_order, "from": from_, "to": to, "drop": drop, "layout": layout})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        (_, sources), *fields = self._record.fields().items()
        return f"Rule({sources!r}, {', '.join(f'{name}={value!r}' for name, value in fields)})"


def records_of(rules: Rules) -> list[RuleRecord]:
    return [rule._record for rule in rules.rules]


def on_trial(rules: Rules) -> Rules:
    """The rules as a check or a preview takes them, whatever they leave open."""
    return replace(rules, undecided=(), accepted=True)


def as_rule(record: RuleRecord) -> Rule:
    rule = Rule.__new__(Rule)
    rule._record = record
    return rule


class SlotRule(NamedTuple):
    """Moves a tree of optimizer slots. Each root is the part of the weights' names that the slots' names leave out."""

    source: str
    target: str = ""
    source_root: str = ""
    target_root: str = ""
    scale: float = 1.0
    # Where one tree is several on the other side, patterns of the weights whose slots this move is for.
    source_weights: tuple[str, ...] = ()
    target_weights: tuple[str, ...] = ()
    as_weights: bool = False  # the tree goes nowhere, and its values replace the weights'
    divide_by_rate: LearningRate | None = None  # for momentum that only the source keeps times its learning rate
    multiply_by_rate: LearningRate | None = None

    def inverse(self) -> SlotRule:
        return SlotRule(
            self.target,
            self.source,
            self.target_root,
            self.source_root,
            1 / self.scale,
            self.target_weights,
            self.source_weights,
            divide_by_rate=self.multiply_by_rate,
            multiply_by_rate=self.divide_by_rate,
        )


class Undecided(NamedTuple):
    source: str
    why: str
    candidates: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.source}: {self.why}" + (f". Candidates: {', '.join(self.candidates)}" if self.candidates else "")


_LISTS = ("assumed", "notes", "source_only", "target_only")
_RATES = ("divide_by_rate", "multiply_by_rate")
_MEANS = ("source_means", "target_means")
_MAPS = (*_MEANS, "trains_alike")
_TREES = ("source_tree", "target_tree")
_TABLES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "slot": (
        SlotRule,
        ("from", "to", "from_root", "to_root", "scale", "from_weights", "to_weights", "as_weights", *_RATES),
    ),
    "undecided": (Undecided, ("from", "why", "candidates")),
}


@dataclass(frozen=True)
class Rules:
    """An ordered list of rules: the first that matches a tensor wins, and one that none matches keeps its name.

    Args:
        rules: `Rule`s, or dicts with the fields of a rules file.
        source_only: Patterns of tensors to leave behind.
        target_only: Patterns of a target's leaves that keep their own values.
        slots: Dicts with the fields of `[[slot]]`, each of which moves a tree of optimizer slots.
        source_means: Patterns of the source's accumulated gradients that are running means where the target's are
            sums, each with the name of the tensor that counts them.
        target_means: The same, where the target's are the means.
        mesh: The sizes of the axes that layouts name.
        target_tree: What a drafted target has besides tensors, such as empty states. The result gets the same.
        source_tree: The same of the source, for the reversed rules.
        undecided: Open questions. The rules are an error to use while one is not covered.
        notes: Remarks for the report.
        assumed: What a draft rests on that nothing proves. With any, the rules are an error to use until accepted.
        check: What `suggest` found when it ran both models, or None. If it failed, the rules are an error to use until
            accepted. A rules file keeps its `ok` and its text.
        trains_alike: The least and the most of each count or rate at which a training check holds. A checkpoint that
            has another is an error until accepted.
        accepted: Whether the user takes the rules in spite of those three. `accept()` sets it.
        source_model: Where the weights that `suggest` saw in its source stand in their model. By this the rules find
            them in any file of that model, whatever they are called there.
        target_model: The same, for its target.
        paired: How many of the source's layers `suggest` paired, and how many there are. No file keeps this.

    Example:
        >>> rules = bridge.Rules([bridge.Rule("{layer}/w", "{layer}/kernel", transpose=[1, 0])])
        >>> bridge.open({"head": {"w": np.ones((2, 5))}}, rules=rules)["head/kernel"].shape
        (5, 2)
    """

    rules: Sequence[Rule] = ()
    source_only: Sequence[str] = field(default=(), kw_only=True)
    target_only: Sequence[str] = field(default=(), kw_only=True)
    slots: Sequence[SlotRule] = field(default=(), kw_only=True)
    source_means: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
    target_means: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
    mesh: Mesh | None = field(default=None, kw_only=True)
    source_tree: TreeOutline = field(default_factory=TreeOutline, kw_only=True)
    target_tree: TreeOutline = field(default_factory=TreeOutline, kw_only=True)
    undecided: Sequence[Undecided] = field(default=(), kw_only=True)
    notes: Sequence[str] = field(default=(), kw_only=True)
    assumed: Sequence[str] = field(default=(), kw_only=True)
    check: Any = field(default=None, kw_only=True, compare=False, repr=False)
    trains_alike: Spans = field(default_factory=dict, kw_only=True, hash=False)
    accepted: bool = field(default=False, kw_only=True)
    source_model: ModelTable = field(default=ModelTable(), kw_only=True, compare=False, repr=False)
    target_model: ModelTable = field(default=ModelTable(), kw_only=True, compare=False, repr=False)
    paired: tuple[int, int] | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        with blaming("the rules"):
            for name in _LISTS:
                object.__setattr__(self, name, texts(getattr(self, name), name))
            for name in _MEANS:
                means = getattr(self, name)
                if not isinstance(means, Mapping) or not all(
                    isinstance(text, str) for text in (*means, *means.values())
                ):
                    raise ValueError(f"{name} must give each pattern the name of a count, not {means!r}")
            for text in (*self.source_only, *self.target_only, *self.source_means, *self.target_means):
                pattern(text)
            object.__setattr__(self, "trains_alike", checked_spans.parsed(self.trains_alike))
            if not isinstance(self.accepted, bool):
                raise ValueError(f"accepted must be true or false, not {self.accepted!r}")
        object.__setattr__(self, "rules", tuple(_rule(n, rule) for n, rule in enumerate(self.rules, 1)))
        for kind, name in (("slot", "slots"), ("undecided", "undecided")):
            object.__setattr__(self, name, tuple(_entry(kind, n, row) for n, row in enumerate(getattr(self, name), 1)))
        moved = {move.source for move in self.slots if not move.as_weights}
        object.__setattr__(self, "undecided", tuple(entry for entry in self.undecided if entry.source not in moved))

    @classmethod
    def load(cls, path: PathLike) -> Rules:
        """Returns the rules in the TOML file at `path`."""
        file = locate(path)
        if not file.is_file():
            raise RuleError(f"the rules file {file} does not exist")
        data = file.read()
        if not data.strip():
            raise RuleError(f"the rules file {file} is empty. Write it again, or leave the rules out")
        try:
            return cls.from_toml(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"))
        except UnicodeDecodeError as error:
            raise RuleError(f"{file} is not UTF-8 text (byte {error.start}). Save it as UTF-8") from error
        except RuleError as error:
            raise RuleError(f"{file}: {error}") from error

    @classmethod
    def from_toml(cls, text: str) -> Rules:
        """Returns the rules that `text`, the content of a rules file, holds."""
        with blaming("not a rules file"):
            data = toml_text.parsed(text)
            known = ("rule", *_TABLES, "mesh", "check", "accepted", *_MAPS, *_TREES, *_LISTS, *model_table.SIDES)
            check_fields(data, known)
            data |= model_table.tables_in(data)
            if "check" in data:
                data["check"] = Verdict.parse(data["check"])
            for name in data.keys() & _TREES:
                data[name] = TreeOutline.parse(data[name])
            for name in ("rule", *_TABLES):
                if not isinstance(data.get(name, []), list):
                    raise ValueError(f"each {name} starts with [[{name}]], in double brackets")
            try:
                mesh = Mesh(dict(data.pop("mesh"))) if "mesh" in data else None
            except (BridgeError, TypeError) as error:
                raise ValueError(f"[mesh] must give each axis a size: {error}") from error
        return cls(data.pop("rule", ()), slots=data.pop("slot", ()), mesh=mesh, **data)

    def to_toml(self) -> str:
        """Returns the text of a rules file."""
        blocks = [toml_text.tall_list(name, items) for name in _LISTS if (items := getattr(self, name))]
        if self.accepted:
            blocks.insert(0, "accepted = true\n")
        if self.check is not None:
            found = toml_text.tall_list("found", str(self.check).split("\n"))
            blocks.append(toml_text.table("[check]", {"ok": bool(self.check.ok)}) + found)
        if self.mesh is not None:
            blocks.append(toml_text.table("[mesh]", self.mesh.axes))
        for name in _MAPS:
            if entries := getattr(self, name):
                blocks.append(toml_text.table(f"[{name}]", entries))
        for name in _TREES:
            if outline := getattr(self, name):
                blocks.append(toml_text.table(f"[{name}]", outline.as_written()))
        if self.undecided:
            blocks.append("# Each of these is an error until a rule covers it, or you delete it.\n")
        blocks += [toml_text.table("[[undecided]]", _row_fields("undecided", row)) for row in self.undecided]
        blocks += [toml_text.table("[[rule]]", rule.fields()) for rule in records_of(self)]
        blocks += [toml_text.table("[[slot]]", _row_fields("slot", row)) for row in self.slots]
        blocks += model_table.blocks(self.source_model, self.target_model)
        return "\n".join(blocks) or "# No rules: every tensor keeps its name.\n"

    def save(self, path: PathLike) -> None:
        """Writes a rules file to `path`, replacing any that is there. Returns nothing."""
        file = locate(path)
        file.parent.make_dir()
        file.publish(self.to_toml().encode())

    def accept(self) -> Rules:
        """Returns the same rules, to be used although their check failed or they rest on `assumed`.

        Read both first. This answers no question in `undecided`.
        """
        return replace(self, accepted=True)

    @property
    def failed_check(self) -> Verdict | None:
        """The verdict of `check` if that failed, and otherwise None."""
        return None if self.check is None or self.check.ok else Verdict.of(self.check)

    def inverse(self) -> Rules:
        """Returns the rules that undo these. Layouts are not carried back."""
        if self.undecided:
            raise RuleError(f"the rules cannot be reversed while {self.undecided[0].source} is undecided")
        rules = []
        for number, rule in enumerate(records_of(self), 1):
            with blaming(f"{rule.label(number)} cannot be reversed"):
                rules.append(as_rule(rule.inverse()))
        slots = [move.inverse() for move in self.slots if not move.as_weights]
        consumed = {move.source for move in self.slots} - {move.target for move in slots}
        kept = [*self.source_only, *(SlotTree(literal(prefix), "").name_for("{rest*}") for prefix in sorted(consumed))]
        return replace(
            self,
            rules=rules,
            slots=slots,
            source_only=self.target_only,
            target_only=kept,
            source_means=self.target_means,
            target_means=self.source_means,
            source_tree=self.target_tree,
            target_tree=self.source_tree,
            source_model=self.target_model,
            target_model=self.source_model,
            check=self.failed_check,
            paired=None,
        )

    def __str__(self) -> str:
        return self.to_toml()


def _rule(number: int, given: Any) -> Rule:
    if isinstance(given, Rule):
        return given
    if not isinstance(given, Mapping):
        raise RuleError(f"rule {number}: {given!r} is not a rule")
    with blaming(f"rule {number}, from {given['from']!r}" if "from" in given else f"rule {number}"):
        return as_rule(RuleRecord.parse(given))


def _entry(kind: str, number: int, given: Any) -> Any:
    row_type, names = _TABLES[kind]
    if isinstance(given, row_type):
        return given
    with blaming(f"{kind} {number}"):
        if not isinstance(given, Mapping):
            raise ValueError(f"{given!r} is not a table")
        check_fields(given, names)
        values = {
            attribute: _value(name, given.get(name, row_type._field_defaults.get(attribute)))
            for name, attribute in zip(names, row_type._fields, strict=True)
        }
        if kind == "slot" and ("to" in given) == values["as_weights"]:
            raise ValueError("it needs text for to, or as_weights = true, and not both")
    return row_type(**values)


def _value(name: str, value: Any) -> Any:
    if name in _RATES:
        return None if value is None else LearningRate.parse(value)
    if name == "candidates":
        return texts(value, name)
    if name in ("from_weights", "to_weights"):
        return tuple(pattern(text).text for text in texts(value, name))
    if name == "scale":
        if type(value) not in (int, float) or not value:
            raise ValueError("scale must be a number other than zero")
    elif name == "as_weights":
        if not isinstance(value, bool):
            raise ValueError(f"as_weights must be true or false, not {value!r}")
    elif not isinstance(value, str):
        raise ValueError(f"it needs text for {name}")
    return value


def _row_fields(kind: str, row: Any) -> dict[str, Any]:
    named = zip(_TABLES[kind][1], row._fields, row, strict=True)
    fields = {name: value for name, attribute, value in named if value != row._field_defaults.get(attribute)}
    return {name: value.as_written() if name in _RATES else value for name, value in fields.items()}
