"""Everything that the command prints. Names come from files, so they are printed as plain text only."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import bridge
from bridge.core.errors import counted, plain
from bridge.core.report import format_size
from bridge.transfer.public_checkpoint import record_of

if TYPE_CHECKING:
    from bridge import Checkpoint, Rules
    from bridge.core.checkpoint import CheckpointRecord
    from bridge.core.tensor import TensorRecord


def write(text: str, end: str = "\n") -> None:
    """A reader that leaves early, as `head` does, must not change the command's exit status."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_text(text: object) -> None:
    write(plain(str(text), keep_lines=True))


def _print_rows(rows: Sequence[Sequence[str]], right_aligned: int | None = None) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [
        min(72, max(len(row[i]) for row in cells if len(row) > 1)) for i in range(max(map(len, cells), default=0))
    ]
    for row in cells:
        padded = (
            c.rjust(w) if i == right_aligned else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=False))
        )
        write("  ".join(padded).rstrip())


def print_mapping(mapping: Sequence[tuple[str, str]]) -> None:
    _print_rows([("FROM", "", "TO"), *((origin, "->", name) for origin, name in mapping)])


def print_draft(source: Checkpoint, rules: Rules) -> None:
    from bridge.rules.language import on_trial

    mapped = record_of(bridge.open(source, rules=on_trial(rules)))
    moved = [(tensor.origin, tensor.name) for tensor in mapped.values() if tensor.origin]
    undecided = tuple(f"{entry.source}/" for entry in rules.undecided)
    same = [
        (name, "?" if f"{name}/".startswith(undecided) else name)
        for name, tensor in mapped.items()
        if not tensor.origin
    ]
    print_mapping([*moved, *same, *((pattern, "(left behind)") for pattern in rules.source_only)])
    for note in rules.notes:
        print_text(f"note: {plain(note)}")


@dataclass
class _Folder:
    """The keys of `entries` end in a slash where the entry is a folder too."""

    entries: dict[str, _Folder | TensorRecord] = field(default_factory=dict)

    def add(self, tensor: TensorRecord) -> None:
        *parents, leaf = tensor.name.split("/")
        folder: Any = self
        for parent in parents:
            folder = folder.entries.setdefault(f"{parent}/", _Folder())
        folder.entries[leaf] = tensor

    def rows(self, indent: str, aliases: bool) -> Iterator[tuple[str, ...]]:
        for label in sorted(self.entries, key=_natural_order):
            entry = self.entries[label]
            while isinstance(entry, _Folder) and len(entry.entries) == 1:  # an only child shares its parent's line
                ((name, entry),) = entry.entries.items()
                label += name
            if isinstance(entry, _Folder):
                yield (indent + label,)
                yield from entry.rows(indent + "  ", aliases)
                continue
            yield indent + label, entry.signature, format_size(entry.nbytes), str(entry.layout or "")
            if aliases:
                others = dict.fromkeys((entry.key, *entry.aliases))
                yield from ((f"{indent}  = {name}",) for name in others if name not in ("", entry.name))


def print_tree(checkpoint: CheckpointRecord, aliases: bool) -> None:
    root = _Folder()
    for tensor in checkpoint.tensors:
        root.add(tensor)
    rows = list(root.rows("", aliases))
    _print_rows(rows, right_aligned=2)
    total = format_size(sum(tensor.nbytes for tensor in checkpoint.values()))
    write(plain(f"total: {counted(len(checkpoint), 'tensor')}, {total}, in {checkpoint.path} ({checkpoint.format})"))


def _natural_order(label: str) -> tuple[str, int, str]:
    text = label.removesuffix("/")
    return text.rstrip("0123456789"), len(text), text


def print_json(checkpoint: CheckpointRecord) -> None:
    import json

    def entry(tensor: TensorRecord) -> dict[str, Any]:
        return {
            "name": tensor.name,
            "key": tensor.key,
            "aliases": tensor.aliases,
            "dtype": tensor.source.dtype,
            "shape": tensor.shape,
            "nbytes": tensor.nbytes,
            "layout": tensor.layout and tensor.layout.to_json(),
        }

    tensors = [entry(tensor) for tensor in checkpoint.values()]
    total = sum(tensor["nbytes"] for tensor in tensors)
    write(json.dumps({"path": checkpoint.path, "format": checkpoint.format, "nbytes": total, "tensors": tensors}))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.DownloadColumn(binary_units=True))
    timing = (progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, *timing, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
