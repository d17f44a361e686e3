"""Everything that the command prints. Names come from files, so they are printed as plain text only."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import bridge
from bridge.core.errors import counted, plain
from bridge.core.report import format_size

if TYPE_CHECKING:
    from bridge import Checkpoint, Rules, Tensor


def print_text(text: object) -> None:
    print(plain(str(text), keep_lines=True))


def _print_rows(rows: Sequence[Sequence[str]], right_aligned: int | None = None) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [
        min(72, max(len(row[i]) for row in cells if len(row) > 1)) for i in range(max(map(len, cells), default=0))
    ]
    for row in cells:
        padded = (
            c.rjust(w) if i == right_aligned else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=False))
        )
        print("  ".join(padded).rstrip())


def print_mapping(mapping: Sequence[tuple[str, str]]) -> None:
    _print_rows([("FROM", "", "TO"), *((origin, "->", name) for origin, name in mapping)])


def print_draft(source: Checkpoint, rules: Rules) -> None:
    mapped = bridge.open(source, rules=replace(rules, undecided=()))
    moved = [(tensor._origin, tensor.name) for tensor in mapped.values() if tensor._origin]
    undecided = tuple(f"{entry.source}/" for entry in rules.undecided)
    same = [
        (name, "?" if f"{name}/".startswith(undecided) else name)
        for name, tensor in mapped.items()
        if not tensor._origin
    ]
    print_mapping([*moved, *same, *((pattern, "(left behind)") for pattern in rules.source_only)])
    for note in rules.notes:
        print_text(f"note: {note}")


def print_tree(checkpoint: Checkpoint, aliases: bool) -> None:
    root: dict[Any, Any] = {}
    for tensor in checkpoint.values():
        *parents, leaf = tensor.name.split("/")
        node = root
        for parent in parents:
            node = node.setdefault((parent,), {})
        node[leaf] = tensor
    rows: list[tuple[str, ...]] = []

    def visit(node: dict[Any, Any], indent: str) -> None:
        for key, child in sorted(node.items(), key=_natural_order):
            label = key
            while isinstance(child, dict):
                label = label[0] + "/" if isinstance(label, tuple) else label
                if len(child) > 1:
                    break
                ((key, child),) = child.items()  # an only child shares its parent's line
                label += key[0] + "/" if isinstance(key, tuple) else key
            if isinstance(child, dict):
                rows.append((indent + label,))
                visit(child, indent + "  ")
            else:
                rows.append((indent + label, child._signature, format_size(child.nbytes), str(child.layout or "")))
                others = dict.fromkeys(name for name in (child.key, *child.aliases) if name != child.name and aliases)
                rows.extend((f"{indent}  = {name}",) for name in others if name)

    visit(root, "")
    _print_rows(rows, right_aligned=2)
    total = format_size(sum(tensor.nbytes for tensor in checkpoint.values()))
    print(plain(f"total: {counted(len(checkpoint), 'tensor')}, {total}, in {checkpoint.path} ({checkpoint.format})"))


def _natural_order(item: tuple[Any, Any]) -> tuple[str, int, str]:
    text = item[0][0] if isinstance(item[0], tuple) else item[0]
    return text.rstrip("0123456789"), len(text), text


def print_json(checkpoint: Checkpoint) -> None:
    import json

    def entry(tensor: Tensor) -> dict[str, Any]:
        return {
            "name": tensor.name,
            "key": tensor.key,
            "aliases": tensor.aliases,
            "dtype": tensor._source.dtype,
            "shape": tensor.shape,
            "nbytes": tensor.nbytes,
            "layout": tensor.layout and tensor.layout.to_json(),
        }

    tensors = [entry(tensor) for tensor in checkpoint.values()]
    total = sum(tensor["nbytes"] for tensor in tensors)
    print(json.dumps({"path": checkpoint.path, "format": checkpoint.format, "nbytes": total, "tensors": tensors}))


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
