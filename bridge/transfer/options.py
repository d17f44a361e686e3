"""The options that choose, name and rearrange what is read. Every entry point takes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from bridge.core.checkpoint import Naming
from bridge.core.errors import BridgeError
from bridge.core.user_warnings import warn
from bridge.runs.step_choice import StepChoice
from bridge.storage.paths import PathLike

if TYPE_CHECKING:
    from bridge.rules.language import Rules
    from bridge.rules.layout_patterns import LayoutPatterns


class SelectKeywords(TypedDict, total=False):
    """The options that also apply to live objects."""

    names: str
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    optimizer: bool
    unreplicate: bool
    rules: Rules | PathLike | None


class ReadKeywords(SelectKeywords, total=False):
    """The keyword arguments of every function that reads."""

    step: int | None
    item: str | None
    layouts: Any


@dataclass(frozen=True)
class ReadOptions:
    """The reading options, once they have been validated."""

    choice: StepChoice
    naming: Naming
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    optimizer: bool
    unreplicate: bool
    rules: Rules | None
    layouts: LayoutPatterns | None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> ReadOptions:
        refuse_unknown(keywords, ReadKeywords.__optional_keys__)
        step, item, names = keywords.get("step"), keywords.get("item"), keywords.get("names", Naming.AUTO)
        if not isinstance(item, str | None):
            raise BridgeError(f"item= is the name of a checkpoint in a folder, not {item!r}. For a number, use step=")
        if names not in list(Naming):
            raise BridgeError(f"names={names!r} is not one of {', '.join(Naming)}")
        include = _patterns("include", keywords.get("include"))
        if not include and keywords.get("include") is not None:
            warn("include= is empty, so it leaves nothing out")
        return cls(
            StepChoice(None if step is None else whole_number("step", step), item),
            Naming(names),
            include,
            _patterns("exclude", keywords.get("exclude")),
            flag("optimizer", keywords.get("optimizer", True)),
            flag("unreplicate", keywords.get("unreplicate", False)),
            _rules(keywords.get("rules")),
            _layouts(keywords.get("layouts")),
        )

    @property
    def naming_only(self) -> ReadOptions:
        """For the other side of a comparison, or a template."""
        return ReadOptions.of({"names": self.naming})


def refuse_unknown(keywords: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := keywords.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def whole_number(option: str, value: Any, at_least: int = 0) -> int:
    value = value.numpy() if hasattr(value, "numpy") else value  # TF's managers take a variable
    is_whole = value.is_integer() if isinstance(value, float) else hasattr(value, "__index__")
    if isinstance(value, bool) or not is_whole or value != int(value) or value < at_least:
        raise BridgeError(f"{option}= must be a whole number, at least {at_least}, not {value!r}")
    return int(value)


def flag(option: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise BridgeError(f"{option}= is True or False, not {value!r:.60}")
    return bool(value)


def _patterns(option: str, value: Any) -> tuple[str, ...]:
    if value is None or value == "":
        return ()
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise BridgeError(f"{option}= is a pattern or a list of patterns, not {value!r:.60}")
    return patterns


def _layouts(value: Any) -> LayoutPatterns | None:
    if value is None:
        return None
    from bridge.rules import layout_patterns

    return layout_patterns.parse(value)


def _rules(value: Any) -> Rules | None:
    if value is None:
        return None
    from bridge.rules.language import Rules

    if isinstance(value, Rules):
        return value
    if not isinstance(value, str | bytes) and not hasattr(value, "__fspath__"):
        raise BridgeError(f"rules= is a bridge.Rules or the path of a rules file, not a {type(value).__name__}")
    return Rules.load(value)
