"""Rules as data, and as TOML. docs/rules.md is the reference."""

from __future__ import annotations

import difflib
import json
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError, RuleError, plain
from bridge.core.layout import Mesh
from bridge.mapping import steps
from bridge.mapping.patterns import pattern
from bridge.mapping.steps import Step
from bridge.storage.location import PathLike, locate


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except RuleError:
        raise
    except ValueError as error:
        raise RuleError(f"{label}: {error}") from error


def _check_fields(given: Iterable[str], allowed: Collection[str]) -> None:
    for name in given:
        if name not in allowed:
            near = difflib.get_close_matches(name, allowed, n=1)
            raise ValueError(
                f"there is no field {name!r}; "
                + (f"did you mean {near[0]!r}?" if near else f"there are {', '.join(allowed)}")
            )


def _texts(value: Any, what: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{what} must be text, or a list of texts, not {value!r}")
    return tuple(items)


class Rule:
    """`Rule("layer_{i}/w", "blocks/{i}/kernel", transpose=[1, 0])`. Steps run in the order in which they are given."""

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
            _check_fields(steps_in_order, ["from", "to", "drop", "layout", *steps.OPTIONS])
            self._sources = _texts(from_, "from")
            self._targets = self._sources if to is None else _texts(to, "to")
            self._steps = tuple(Step.parse(name, value) for name, value in steps_in_order.items())
            self._drop = drop
            if not isinstance(layout, list | tuple | None):
                raise ValueError(f'layout must be a list like ["x", "-"], not {layout!r}')
            self._layout = (
                None
                if layout is None
                else [() if axes in (None, "", "-") else _texts(axes, "layout") for axes in layout]
            )
            if not isinstance(drop, bool):
                raise ValueError(f"drop must be true or false, not {drop!r}")
            if drop == bool(to is not None or self._steps or layout is not None):
                raise ValueError("it must either drop, or have a to, a layout or a step")
            self._check_placeholders()

    def _over(self, step: str) -> set[str]:
        return {found.options["over"] for found in self._steps if found.name == step}

    def _check_placeholders(self) -> None:
        if not self._sources or not self._targets:
            raise ValueError("from and to must not be empty")
        known = pattern(self._sources[0]).placeholders
        if any(pattern(source).placeholders != known for source in self._sources):
            raise ValueError("all its from patterns must have the same placeholders")
        stacked, unstacked = self._over("stack"), self._over("unstack")
        for target in self._targets:
            used = pattern(target).placeholders
            if not stacked <= known - used or not unstacked <= used - known:
                raise ValueError(
                    "stack is over a placeholder that only from has, and unstack over one that only to has"
                )
            if unknown := used - known - unstacked:
                raise ValueError(f"to uses {{{min(unknown)}}}, which from does not have")
        if (stacked and len(self._sources) > 1) or (unstacked and len(self._targets) > 1):
            raise ValueError("stack takes one from pattern, and unstack one to pattern")

    def _with_names(self, sources: Sequence[str], targets: Sequence[str], in_order: Iterable[Step]) -> Rule:
        fields = {step.name: step.as_written for step in in_order}
        return Rule(sources[0] if len(sources) == 1 else sources, targets, **fields)

    def _inverse(self) -> Rule:
        if self._drop:
            raise ValueError("what it drops cannot be brought back. List those names under source_only instead")
        for target in self._targets:
            if lost := pattern(self._sources[0]).placeholders - pattern(target).placeholders - self._over("stack"):
                raise ValueError(f"to does not have {{{min(lost)}}}, so the old names cannot be told")
        return self._with_names(self._targets, self._sources, [step.opposite() for step in reversed(self._steps)])

    def _fields(self) -> dict[str, Any]:
        def written(names: Sequence[str]) -> Any:
            return names[0] if len(names) == 1 else list(names)

        fields: dict[str, Any] = {"from": written(self._sources)}
        fields |= {"drop": True} if self._drop else {"to": written(self._targets)}
        fields |= {step.name: step.as_written for step in self._steps}
        if self._layout is not None:
            fields["layout"] = [written(axes) if axes else "-" for axes in self._layout]
        return fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        (_, sources), *fields = self._fields().items()
        return f"Rule({sources!r}, {', '.join(f'{name}={value!r}' for name, value in fields)})"


class SlotRule(NamedTuple):
    """Moves a tree of optimizer slots. Each root is the part of the weights' names that the slots' names leave out."""

    source: str
    target: str
    source_root: str = ""
    target_root: str = ""
    scale: float = 1.0


class Undecided(NamedTuple):
    source: str
    why: str
    candidates: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.source}: {self.why}" + (f". Candidates: {', '.join(self.candidates)}" if self.candidates else "")


_TABLES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "slot": (SlotRule, ("from", "to", "from_root", "to_root", "scale")),
    "undecided": (Undecided, ("from", "why", "candidates")),
}


@dataclass(frozen=True)
class Rules:
    """An ordered list of rules: the first that matches a tensor wins, and one that none matches keeps its name."""

    rules: Sequence[Rule] = ()
    source_only: Sequence[str] = field(default=(), kw_only=True)
    target_only: Sequence[str] = field(default=(), kw_only=True)
    slots: Sequence[SlotRule] = field(default=(), kw_only=True)
    mesh: Mesh | None = field(default=None, kw_only=True)
    undecided: Sequence[Undecided] = field(default=(), kw_only=True)
    notes: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        with blaming("the rules"):
            for name in ("source_only", "target_only", "notes"):
                object.__setattr__(self, name, _texts(getattr(self, name), name))
            for text in (*self.source_only, *self.target_only):
                pattern(text)
        object.__setattr__(self, "rules", tuple(_rule(n, rule) for n, rule in enumerate(self.rules, 1)))
        for kind, name in (("slot", "slots"), ("undecided", "undecided")):
            object.__setattr__(self, name, tuple(_entry(kind, n, row) for n, row in enumerate(getattr(self, name), 1)))

    @classmethod
    def load(cls, path: PathLike) -> Rules:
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
        with blaming("not a rules file"):
            data = tomllib.loads(text.removeprefix("\ufeff"))
            _check_fields(data, ("rule", "slot", "undecided", "mesh", "source_only", "target_only", "notes"))
            for name in ("rule", *_TABLES):
                if not isinstance(data.get(name, []), list):
                    raise ValueError(f"each {name} starts with [[{name}]], in double brackets")
            try:
                mesh = Mesh(dict(data.pop("mesh"))) if "mesh" in data else None
            except (BridgeError, TypeError) as error:
                raise ValueError(f"[mesh] must give each axis a size: {error}") from error
        return cls(data.pop("rule", ()), slots=data.pop("slot", ()), mesh=mesh, **data)

    def to_toml(self) -> str:
        blocks = [
            f"{name} = [\n" + "".join(f"  {_toml(text)},\n" for text in texts) + "]\n"
            for name in ("notes", "source_only", "target_only")
            if (texts := getattr(self, name))
        ]
        if self.mesh is not None:
            blocks.append(_table("[mesh]", self.mesh.axes))
        if self.undecided:
            blocks.append("# Each of these is an error until a rule covers it, or you delete it.\n")
        blocks += [_table("[[undecided]]", _row_fields("undecided", row)) for row in self.undecided]
        blocks += [_table("[[rule]]", rule._fields()) for rule in self.rules]
        blocks += [_table("[[slot]]", _row_fields("slot", row)) for row in self.slots]
        return "\n".join(blocks) or "# No rules: every tensor keeps its name.\n"

    def save(self, path: PathLike) -> None:
        file = locate(path)
        file.parent.make_dir()
        file.publish(self.to_toml().encode())

    def inverse(self) -> Rules:
        """The rules that undo these. Layouts are not carried back."""
        if self.undecided:
            raise RuleError(f"the rules cannot be reversed while {self.undecided[0].source} is undecided")
        rules = []
        for number, rule in enumerate(self.rules, 1):
            with blaming(f"{label(number, rule)} cannot be reversed"):
                rules.append(rule._inverse())
        slots = [SlotRule(s.target, s.source, s.target_root, s.source_root, 1 / s.scale) for s in self.slots]
        return replace(self, rules=rules, slots=slots, source_only=self.target_only, target_only=self.source_only)

    def __str__(self) -> str:
        return self.to_toml()


def label(number: int, rule: Rule) -> str:
    return f"rule {number} (from {' + '.join(rule._sources)!r})"


def _rule(number: int, given: Any) -> Rule:
    if isinstance(given, Rule):
        return given
    with blaming(f"rule {number}"):
        if not isinstance(given, Mapping):
            raise ValueError(f"{given!r} is not a rule")
        if "from" not in given:
            _check_fields(given, ["from", "to", "drop", "layout", *steps.OPTIONS])
            raise ValueError("it has no from")
    try:
        return Rule(given["from"], **{name: value for name, value in given.items() if name != "from"})
    except (RuleError, TypeError) as error:
        raise RuleError(f"rule {number}, {error}") from error


def _entry(kind: str, number: int, given: Any) -> Any:
    row_type, names = _TABLES[kind]
    if isinstance(given, row_type):
        return given
    with blaming(f"{kind} {number}"):
        if not isinstance(given, Mapping):
            raise ValueError(f"{given!r} is not a table")
        _check_fields(given, names)
        values = {}
        for name, attribute in zip(names, row_type._fields, strict=True):
            value = given.get(name, row_type._field_defaults.get(attribute))
            if name == "scale" and (type(value) not in (int, float) or not value):
                raise ValueError("scale must be a number other than zero")
            if name not in ("scale", "candidates") and not isinstance(value, str):
                raise ValueError(f"it needs text for {name}")
            values[attribute] = _texts(value, name) if name == "candidates" else value
    return row_type(**values)


def _row_fields(kind: str, row: Any) -> dict[str, Any]:
    named = zip(_TABLES[kind][1], row._fields, row, strict=True)
    return {name: value for name, attribute, value in named if value != row._field_defaults.get(attribute)}


def _table(header: str, fields: Mapping[str, Any]) -> str:
    keys = {name: name if name.isascii() and name.isidentifier() else _toml(name) for name in fields}
    return header + "\n" + "".join(f"{keys[name]} = {_toml(value)}\n" for name, value in fields.items())


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{name} = {_toml(item)}" for name, item in value.items()) + " }"
    text = json.dumps(value, ensure_ascii=False)
    return text if plain(text) == text else "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text)
