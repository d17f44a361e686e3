"""`bridge.Check`: what a check found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bridge.core.errors import BridgeError, table
from bridge.migration.check import report_page
from bridge.migration.check.layer_table import LayerTable
from bridge.rules.checked_spans import Spans
from bridge.storage.paths import PathLike


class Layers(NamedTuple):
    """One layer, by its names in the two models."""

    source: str
    target: str


class Tested(NamedTuple):
    """The tensors of each side that a passing check would have failed on, had they been misplaced."""

    source: frozenset[str] = frozenset()
    target: frozenset[str] = frozenset()


class Coverage(tuple[str, ...]):
    """What a check tried, and what it could not, a line each. The second kind starts with "not tried"."""

    __slots__ = ()

    def __str__(self) -> str:
        rows = [line.partition(": ") for line in self]
        return "covered:" + table((label, text) for label, _, text in rows)


@dataclass(frozen=True)
class Check:
    """What `bridge.check` found. Printing it says where the models part, and the likely cause.

    Attributes:
        ok: Whether they compute the same, layer by layer and at the outputs.
        error: The outputs' largest difference, relative to their size.
        first: None, or the first layer that differs, with its names in `source` and `target`.
        text: What printing it shows.
        layers: A row for each layer and output: `source`, `target`, `error`, `allowed`, and the worst `probe`.
        covered: What was tried, and what could not be, a line each.
        training: With `train=` on both traces, the check of their training steps, which `ok` includes. Else None.
    """

    ok: bool
    error: float
    first: Layers | None
    text: str
    tested: Tested = field(default_factory=Tested, repr=False)
    layers: LayerTable = field(default_factory=LayerTable, repr=False)
    covered: Coverage = field(default_factory=Coverage, repr=False)
    training: Check | None = field(default=None, repr=False)
    # These two go into drafted rules.
    notes: Sequence[str] = field(default=(), repr=False, hash=False)
    trains_alike: Spans = field(default_factory=dict, repr=False, hash=False)

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.ok

    def save(self, path: PathLike) -> None:
        """Writes a report, as one HTML page that makes no request. Returns nothing.

        Args:
            path: A local file. One that is there is replaced.
        """
        try:
            Path(path).write_text(report_page.page(self._repr_html_()), encoding="utf-8")
        except OSError as error:
            raise BridgeError(f"cannot write the report to {path}: {error.strerror}. Give a local file") from error

    def _repr_html_(self) -> str:
        return report_page.report(self.ok, self.text, self.layers, self.covered)
