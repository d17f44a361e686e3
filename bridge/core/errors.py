"""The errors and the warning that callers can catch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_SCREEN_ROWS, _LAST_ROWS, _LONGEST_CELL = 24, 6, 400


class BridgeError(Exception):
    """Base of every error that this package raises on purpose.

    A message may quote a file, so it is kept to one line of plain text. `rows`, as `table` makes them, follow it.
    """

    def __init__(self, message: object = "", rows: str = "") -> None:
        super().__init__(plain(str(message)) + rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return restated, (type(self), str(self)), vars(self)


class FormatError(BridgeError):
    """The path holds no checkpoint that can be opened, or holds several."""


class DamagedError(BridgeError):
    """A checkpoint is truncated, incomplete, inconsistent or fails a checksum."""


class MismatchError(BridgeError):
    """A checkpoint does not fit a target. `problems` has one (name, cause) pair for each misfit."""

    def __init__(self, message: str, problems: Iterable[tuple[str, str]] = ()) -> None:
        self.problems = tuple(problems)
        super().__init__(message, screenful(self.problems, "the error's .problems"))


class RuleError(BridgeError):
    """A rule is malformed, matches nothing, or cannot do what it says."""


class DestinationError(BridgeError):
    """The destination is taken, or must not be written."""


class StorageError(BridgeError):
    """The file system or the bucket refused an operation."""


class DeniedError(StorageError):
    """The bucket's policy does not let us look there."""


class UnknownTensorError(BridgeError, KeyError):
    __str__ = BridgeError.__str__  # KeyError would put quotes around the sentence


class MissingExtraError(BridgeError, ImportError):
    def __init__(self, user: str, extra: str) -> None:
        super().__init__(
            f"{user} needs a package that is not installed. Install checkpoint-bridge[{extra}]; "
            f'in a checkout, pip install ".[{extra}]"'
        )


class BridgeWarning(UserWarning):
    """The values are right, but something about them is not what was asked for."""


class Malformed(ValueError):
    """What a parser raises on input that breaks its format. `parsing` adds the file's name."""


def restated(kind: type[BridgeError], text: str) -> BridgeError:
    """An error with the text, rows and all, of one that was raised in another process."""
    error = kind.__new__(kind)
    error.args = (text,)
    if isinstance(error, MismatchError):
        error.problems = ()
    return error


def plain(text: str, keep_lines: bool = False) -> str:
    """Text from a file, with anything that a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (keep_lines and c == "\n") else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[tuple[str, str]]) -> str:
    """Rows of a name and a remark, each on an indented line of its own."""
    rows = [(plain(name), plain(remark)) for name, remark in rows]
    width = min(60, max((len(name) for name, _ in rows), default=0))
    return "".join(f"\n  {name:<{width}}   {remark}" for name, remark in rows)


def screenful(rows: Sequence[tuple[str, str]], kept_in: str) -> str:
    """A table of the first rows and the last, with long remarks cut short. `kept_in` is where to find them all."""
    if len(rows) > _SCREEN_ROWS:
        first, last = rows[: _SCREEN_ROWS - _LAST_ROWS - 1], rows[-_LAST_ROWS:]
        rows = [*first, ("...", f"and {len(rows) - len(first) - len(last):,} more, all in {kept_in}"), *last]
    return table((_shortened(name), _shortened(remark)) for name, remark in rows)


def _shortened(text: str) -> str:
    """A remark ends with the way out, so the middle goes."""
    half = _LONGEST_CELL // 2
    return text if len(text) <= _LONGEST_CELL else f"{text[:half]} ... {text[-half:]}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(items: Sequence[object], most: int = 6) -> str:
    listed = ", ".join(map(str, items[:most]))
    return listed if len(items) <= most else f"{listed} and {len(items) - most} more"


@contextmanager
def parsing(file: object) -> Iterator[None]:
    """Blames the file for what a parser rejects on purpose. Any other exception is a bug of ours, and passes."""
    try:
        yield
    except (Malformed, UnicodeError) as error:
        raise damaged(file, str(error)[:300]) from error


def damaged(file: object, cause: str) -> DamagedError:
    return DamagedError(f"{file} is damaged: {cause}. Copy it again from where it came, or use another step")
