"""The table of a check's layers."""

from __future__ import annotations

from typing import NamedTuple

from bridge.core.errors import plain
from bridge.migration.check.distances import short


class LayerRow(NamedTuple):
    """One paired layer or output, on the probe where it came nearest to what is allowed, or went furthest past it."""

    source: str
    target: str
    error: float
    allowed: float
    probe: str
    status: str  # "agrees", "differs", "differs first", or "harmless" where what follows it agrees again


class LayerTable(tuple[LayerRow, ...]):
    """The rows in the order in which the source computes them. It prints with aligned columns."""

    __slots__ = ()

    def __str__(self) -> str:
        lines = [LayerRow._fields]
        for row in self:
            lines.append((plain(row.source), plain(row.target), short(row.error), short(row.allowed), *row[4:]))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
