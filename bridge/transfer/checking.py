"""`bridge.diff` and `bridge.verify`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar, Unpack

from bridge.core import dtypes
from bridge.core.errors import BridgeError, DamagedError, StorageError, counted
from bridge.core.lazy import np
from bridge.core.report import Diff, Report, format_size
from bridge.core.sources import raw_bytes
from bridge.core.tensor import Tensor, reading
from bridge.formats.writing import Tick, batches
from bridge.mapping import matching
from bridge.storage.location import PathLike
from bridge.transfer import opening
from bridge.transfer.opening import Openable, Selection
from bridge.transfer.running import on_threads, thread_count

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules

T = TypeVar("T")
_BATCH_BYTES = 64 << 20


def _problems(
    items: Sequence[tuple[Tensor, T]], examine: Callable[[Tensor, T, Tick], str | None]
) -> list[tuple[str, str]]:
    def task(group: Sequence[tuple[Tensor, T]], tick: Tick) -> list[tuple[str, str]]:
        return [(tensor.name, found) for tensor, other in group if (found := examine(tensor, other, tick))]

    groups = batches(items, lambda item: item[0].nbytes, _BATCH_BYTES)
    return [row for rows in on_threads([partial(task, group) for group in groups], thread_count()) for row in rows]


def verify(
    path: Openable,
    *,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    rules: Rules | PathLike | None = None,
    **selection: Unpack[Selection],
) -> Report:
    """Reads every byte. Damage is not raised: `problems` lists all of it, and `ok` is false."""
    try:
        checkpoint = opening.open(path, step=step, item=item, names=names, rules=rules, **selection)
    except DamagedError as error:
        return Report(
            f"{path} is damaged, and does not open",
            problems=tuple(("(metadata)", line) for line in str(error).split("\n")),
        )
    tensors = checkpoint._tensors
    problems = _problems([(tensor, None) for tensor in tensors], _damage)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    notes = []
    if unchecked := sum(not tensor._source.checksummed for tensor in tensors):
        notes.append(
            f"this {checkpoint.format} checkpoint has no checksum for {counted(unchecked, 'tensor')}: missing and "
            "truncated data is found, but a flipped bit may not be"
        )
    outcome = f"{len(problems)} damaged" if problems else "no damage found"
    summary = f"{checkpoint.path}: {counted(len(tensors), 'tensor')}, {format_size(nbytes)}, {outcome}"
    return Report(summary, len(tensors), nbytes, problems=tuple(problems), notes=tuple(notes))


def _damage(tensor: Tensor, _: None, tick: Tick) -> str | None:
    source = tensor._source
    try:
        for block in source.scan(source.blocks(unit=source.natural_unit)):
            tick(block.nbytes)
    except (DamagedError, StorageError) as error:
        return str(error)
    return None


def diff(
    a: Openable,
    b: Openable,
    *,
    rules: Rules | PathLike | None = None,
    atol: float = 0,
    rtol: float = 0,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    **selection: Unpack[Selection],
) -> Diff:
    """Compares two checkpoints of any formats: bit for bit, or within `atol + rtol * abs(b)`.

    `step`, `item`, `rules` and the selection apply to `a`. To apply them to `b`, pass `bridge.open(b, ...)`.
    """
    if not (atol >= 0 and rtol >= 0):
        raise BridgeError(f"atol and rtol must not be negative; got {atol} and {rtol}")
    first = opening.open(a, step=step, item=item, names=names, rules=rules, **selection)
    second = opening.open(b, names=names)
    found = matching.candidates(first, second)
    pairs, differences = [], []
    for theirs, ours in found.items():
        if theirs.name in first._by_name:
            ours[:] = [first[theirs.name]]
        if len(ours) == 1:
            pairs.append((theirs, ours[0]))
        elif ours:
            differences.append((theirs.name, f"could be {' or '.join(t.name for t in ours)} in {first.path}"))
        elif not first._target_only(theirs):
            differences.append((theirs.name, f"only in {second.path}"))
    used = {tensor for tensors in found.values() for tensor in tensors}
    differences += [(tensor.name, f"only in {first.path}") for tensor in first._tensors if tensor not in used]
    return Diff(len(pairs), tuple(differences + _problems(pairs, partial(_difference, atol, rtol))))


def _difference(atol: float, rtol: float, b: Tensor, a: Tensor, tick: Tick) -> str | None:
    if a._signature != b._signature:
        return f"{a._signature} against {b._signature}"
    units = (a._source.natural_unit, b._source.natural_unit)
    count, largest = 0, 0.0
    with reading(a.name):
        blocks = a._source.blocks(unit=units[0] or units[1])
        for x, y in zip(a._source.scan(blocks), b._source.scan(blocks), strict=True):
            tick(x.nbytes)
            if a._source.dtype in dtypes.OPAQUE:
                count += int((x != y).sum())
            elif not np.array_equal(raw_bytes(x), raw_bytes(y)):
                gaps = _gaps(x, y, a, atol, rtol)
                count, largest = count + gaps.size, float(np.max(gaps, initial=largest))
    if not count:
        return None
    amount = "" if a._source.dtype in dtypes.OPAQUE else f", by up to {largest:.6g}" if largest else ", in bits only"
    return f"{count:,} of {int(np.prod(a.shape)):,} values differ{amount}"


def _gaps(x: np.ndarray, y: np.ndarray, tensor: Tensor, atol: float, rtol: float) -> np.ndarray:
    """How far apart the elements are that count as different."""
    unequal = (raw_bytes(x) != raw_bytes(y)).reshape(-1, x.itemsize).any(axis=1)
    x, y = (values.reshape(-1)[unequal].view(tensor.dtype) for values in (x, y))
    with np.errstate(all="ignore"):
        if x.dtype.kind in "iu":  # through floats, large neighbours would look equal
            gaps = (np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)).astype(np.float64)
        else:
            x, y = (values.astype(np.complex128 if values.dtype.kind == "c" else np.float64) for values in (x, y))
            gaps = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.abs(x - y))
        if not (atol or rtol):
            return np.asarray(gaps)
        allowed = atol + rtol * np.abs(y.astype(np.result_type(y, np.float64)))
        return np.asarray(gaps[(gaps != 0) & ~(np.isfinite(gaps) & (gaps <= allowed))])
