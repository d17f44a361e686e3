"""Rows of text that repeat, written once. In a row all lists, `{a,b}`, run in step, and so do all ranges, `<0..3>`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from urllib.parse import unquote

from bridge.core import limits

Row = Mapping[str, str]
Numbers = tuple[int, ...]

_SPECIAL = re.compile(r"[%{}<>,]")
_NUMBER = re.compile(r"%[0-9A-F]{2}|(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_LIST = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"<([0-9]{1,9})\.\.([0-9]{1,9})(?: by ([1-9][0-9]{0,8}))?>")
_GAP = "<>"
_STEPS_TRIED = 8  # the next row of a run is among this many, where a block has several like layers


def folded(rows: Sequence[Row], by: str) -> list[Row]:
    """Neighbours whose field `by` differs only after its last slash become lists, and those in turn ranges.

    All rows have the same fields. One that is empty is left out.
    """
    escaped = [{name: _SPECIAL.sub(_percent, text) for name, text in row.items()} for row in rows]
    runs = groupby(escaped, lambda row: row[by].rpartition("/")[0])
    return _as_ranges([_as_lists(list(neighbours)) for _, neighbours in runs])


def unfolded(rows: Sequence[Row]) -> list[Row]:
    """Raises ValueError for a row that does not unfold."""
    found: list[Row] = []
    for row in rows:
        for numbered in _each_number(row):
            found += [{name: unquote(text) for name, text in one.items()} for one in _each_item(numbered)]
            if len(found) > limits.TENSORS:
                raise ValueError(f"it has more than {limits.TENSORS:,} weights")
    return found


def _percent(special: re.Match[str]) -> str:
    return f"%{ord(special[0]):02X}"


def _as_lists(rows: Sequence[Row]) -> Row:
    row = {}
    for name, first in rows[0].items():
        texts = [one[name] for one in rows]
        start = first[: first.rfind("/") + 1]
        if not all(text.startswith(start) for text in texts):
            start = ""
        items = ",".join(text.removeprefix(start) for text in texts)
        row[name] = first if len(set(texts)) == 1 else f"{start}{{{items}}}"
    return {name: text for name, text in row.items() if text}


def _as_ranges(rows: Sequence[Row]) -> list[Row]:
    kinds: dict[tuple[tuple[str, str], ...], list[Numbers]] = defaultdict(list)
    for row in rows:
        blanked = tuple((name, _NUMBER.sub(_blank, text)) for name, text in row.items())
        kinds[blanked].append(tuple(int(digits) for text in row.values() for digits in _NUMBER.findall(text) if digits))
    return [_filled(dict(blanked), run) for blanked, numbers in kinds.items() for run in _runs(numbers)]


def _blank(found: re.Match[str]) -> str:
    return _GAP if found[1] else found[0]


def _runs(numbers: Sequence[Numbers]) -> Iterator[list[Numbers]]:
    """Arithmetic progressions that hold each row once."""
    left = set(numbers)
    for at, first in enumerate(numbers):
        if first in left:
            seconds = [other for other in numbers[at + 1 : at + 1 + _STEPS_TRIED] if other in left and other != first]
            run = max((_run_from(first, second, left) for second in seconds), key=len, default=[first])
            left -= set(run)
            yield run


def _run_from(first: Numbers, second: Numbers, left: set[Numbers]) -> list[Numbers]:
    run = [first, second]
    while (following := tuple(2 * b - a for a, b in zip(run[-2], run[-1], strict=True))) in left:
        run.append(following)
    return run


def _filled(blanked: Row, run: Sequence[Numbers]) -> Row:
    ranges = iter([_range_text(column) for column in zip(*run, strict=True)])
    return {name: re.sub(_GAP, lambda _: next(ranges), text) for name, text in blanked.items()}


def _range_text(column: Numbers) -> str:
    if column[0] == column[-1]:
        return str(column[0])
    step = abs(column[1] - column[0])
    return f"<{column[0]}..{column[-1]}>" if step == 1 else f"<{column[0]}..{column[-1]} by {step}>"


def _range_of(found: re.Match[str]) -> range:
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)


def _items_of(found: re.Match[str]) -> list[str]:
    return found[1].split(",")


def _each_number(row: Row) -> Iterator[Row]:
    return _in_step(row, _RANGE, [_range_of(found) for text in row.values() for found in _RANGE.finditer(text)])


def _each_item(row: Row) -> Iterator[Row]:
    return _in_step(row, _LIST, [_items_of(found) for text in row.values() for found in _LIST.finditer(text)])


def _in_step(row: Row, marks: re.Pattern[str], columns: Sequence[Sequence[object]]) -> Iterator[Row]:
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"the lists or the ranges in {dict(row)} are not of one length")
    if not columns:
        yield row
    for values in zip(*columns, strict=True):
        yield _with_values(row, marks, iter(values))


def _with_values(row: Row, marks: re.Pattern[str], values: Iterator[object]) -> Row:
    return {name: marks.sub(lambda _: str(next(values)), text) for name, text in row.items()}
