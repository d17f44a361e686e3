"""What an operation did or found."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bridge.core.errors import BridgeError, counted, plain, table

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Report:
    """What a conversion, save, restore or verification did. Printing it shows all but the mapping.

    Attributes:
        summary: One line.
        tensors: How many tensors were written, restored or read.
        nbytes: Their total size.
        mapping: Each tensor's source, with the name that it was written or restored under.
        missing: Leaves of the target that nothing matched, with `partial=True`.
        unused: Tensors that the target had no place for, with `partial=True`.
        problems: Each damaged tensor's name, with the cause.
        notes: Remarks, such as those of the rules.
    """

    summary: str
    tensors: int = 0
    nbytes: int = 0
    mapping: tuple[tuple[str, str], ...] = ()
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    problems: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __repr__(self) -> str:
        return f"<Report: {plain(self.summary)}>"

    def __str__(self) -> str:
        rows = [
            *self.problems,
            *((name, "not in the checkpoint") for name in self.missing),
            *((name, "not in the target") for name in self.unused),
        ]
        return plain(self.summary) + table(rows) + "".join(f"\nnote: {plain(note)}" for note in self.notes)


@dataclass(frozen=True)
class Diff:
    """What `bridge.diff` found.

    Attributes:
        compared: How many tensors both sides have.
        differences: Each tensor's name, with how it differs.
    """

    compared: int
    differences: tuple[tuple[str, str], ...] = ()

    @property
    def equal(self) -> bool:
        """Whether there are no differences."""
        return not self.differences

    def __str__(self) -> str:
        if self.equal:
            return f"equal: {counted(self.compared, 'tensor')} compared"
        return counted(len(self.differences), "difference") + table(self.differences)


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}" if power else f"{nbytes} B"


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", str(size).lower())
    if not found or not float(found[1]):
        raise BridgeError(f"memory={size!r} is not a size; write it like 256MiB or 2GB")
    number, prefix, is_binary, has_b = found.groups()
    base = 1000 if has_b and not is_binary else 1024
    return int(float(number) * base ** _POWERS.get(prefix, 0))
