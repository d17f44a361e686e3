"""What an operation did or found."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bridge.core.errors import BridgeError, counted, table

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


@dataclass(frozen=True)
class Report:
    """`mapping` pairs each source with the name it was written or restored under; `problems`, a name with a cause."""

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
        return not self.problems

    def __repr__(self) -> str:
        return f"<Report: {self.summary}>"

    def __str__(self) -> str:
        rows = [
            *self.problems,
            *((name, "not in the checkpoint") for name in self.missing),
            *((name, "not in the target") for name in self.unused),
        ]
        return self.summary + table(rows) + "".join(f"\nnote: {note}" for note in self.notes)


@dataclass(frozen=True)
class Diff:
    """`differences` pairs a tensor's name with how it differs."""

    compared: int
    differences: tuple[tuple[str, str], ...] = ()

    @property
    def equal(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        if self.equal:
            return f"equal: {counted(self.compared, 'tensor')} compared"
        return counted(len(self.differences), "difference") + table(self.differences)


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}" if power else f"{nbytes} B"


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", str(size), re.IGNORECASE)
    if not found or not float(found[1]):
        raise BridgeError(f"memory={size!r} is not a size; write it like 256MiB or 2GB")
    base = 1000 if found[4] and not found[3] else 1024
    return int(float(found[1]) * base ** " kmgt".index((found[2] or " ").lower()))
