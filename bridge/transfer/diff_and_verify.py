"""`bridge.diff` and `bridge.verify`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Unpack

from bridge.core import dtypes, static_state
from bridge.core.cancellation import Tick
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DamagedError, StorageError, counted
from bridge.core.lazy import np
from bridge.core.report import Diff, Report, format_size
from bridge.core.sources import BLOCK_BYTES, Source, raw_bytes
from bridge.core.tensor import Purpose, TensorRecord, reading
from bridge.reads import planned_scans, stored_ranges
from bridge.reads.budget import Budget
from bridge.reads.planned_scans import Scan
from bridge.reads.scheduler import Batch, Scheduler
from bridge.rules import fixed_numbers, static_pairs, target_fit
from bridge.rules.fit_strategies import is_a_spare_copy
from bridge.rules.number_sides import ModelNumbers
from bridge.transfer import opener
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadKeywords, ReadOptions

Item = Sequence[TensorRecord]  # read side by side; a problem goes by the name of the first
Examine = Callable[[Sequence[Item], Budget, Tick], Sequence[str | None]]
_BATCH_BYTES = 64 << 20
_BUFFER_BYTES = 4 * BLOCK_BYTES


class _Inspection(NamedTuple):
    """The job of examining one item."""

    number: int
    item: Item

    @property
    def sources(self) -> Sequence[Source]:
        return [tensor.source for tensor in self.item]

    @property
    def nbytes(self) -> int:
        return self.item[0].nbytes


def _examine(items: Sequence[Item], examine: Examine, is_remote: bool, found: dict[int, str]) -> None:
    """Adds each problem to `found`, by its item's number. Items cut from the same stored tensors go together."""
    scheduler = Scheduler(planned_scans.DEFAULT_MEMORY, is_remote)

    def work(batch: Batch[_Inspection], tick: Tick) -> None:
        small: list[Source] = []
        if len(batch) > 1:
            for job in chain.from_iterable(batch):
                small += job.sources
        with scheduler.budget.fetching(stored_ranges.whole_of(small)):
            for family in batch:
                problems = examine([job.item for job in family], scheduler.budget, tick)
                for job, problem in zip(family, problems, strict=True):
                    if problem:
                        found[job.number] = problem

    scheduler.run([_Inspection(number, item) for number, item in enumerate(items)], work, _BATCH_BYTES)


def _scans(item: Item) -> list[Scan]:
    unit = next(filter(None, (tensor.source.natural_unit for tensor in item)), None)
    blocks = item[0].source.blocks(unit=unit)
    return [(tensor.source, blocks) for tensor in item]


def verify(path: Openable, **options: Unpack[ReadKeywords]) -> Report:
    """Reads every byte of a checkpoint, and checks it as far as its format allows.

    Args:
        path: Anything that `bridge.open` takes.
        **options: The reading options of `bridge.open`.

    Returns:
        A report. Damage is not raised: `problems` lists all of it, and `ok` is false.

    Example:
        >>> report = bridge.convert({"w": np.ones(3)}, "model")
        >>> bridge.verify("model").ok
        True
    """
    try:
        checkpoint = opener.opened(path, ReadOptions.of(options))
    except DamagedError as error:
        return Report(
            f"{path} is damaged, and does not open",
            problems=(("(metadata)", str(error)),),
        )
    tensors = checkpoint.tensors
    found: dict[int, str] = {}
    problems = []
    try:
        _examine([[tensor] for tensor in tensors], _damage, checkpoint.is_remote, found)
    except DamagedError as error:  # a checksum that covers many tensors
        problems.append(("(any tensor)", str(error)))
    problems += [(tensors[number].name, found[number]) for number in sorted(found)]
    nbytes = sum(tensor.nbytes for tensor in tensors)
    notes = []
    if unchecked := sum(not tensor.source.checksummed for tensor in tensors):
        notes.append(
            f"this {checkpoint.format} checkpoint has no checksum for {counted(unchecked, 'tensor')}: missing and "
            "truncated data is found, but a flipped bit may not be"
        )
    outcome = f"{len(problems)} damaged" if problems else "no damage found"
    summary = f"{checkpoint.path}: {counted(len(tensors), 'tensor')}, {format_size(nbytes)}, {outcome}"
    return Report(summary, len(tensors), nbytes, problems=tuple(problems), notes=tuple(notes))


def _damage(family: Sequence[Item], budget: Budget, tick: Tick) -> list[str | None]:
    try:
        steps = list(map(_scans, family))
        with budget.reading(steps, _BUFFER_BYTES, tick):
            for ((source, blocks),) in steps:
                for block in planned_scans.scan(source, blocks):
                    tick(block.nbytes)
    except (DamagedError, StorageError) as error:
        if len(family) == 1:
            return [str(error)]
        return [_damage([item], budget, tick)[0] for item in family]  # to tell which of them it affects
    return [None] * len(family)


def diff(a: Openable, b: Openable, *, atol: float = 0, rtol: float = 0, **options: Unpack[ReadKeywords]) -> Diff:
    """Compares two checkpoints of any formats: bit for bit, or within `atol + rtol * abs(b)`.

    Args:
        a: Anything that `bridge.open` takes.
        b: What to compare it with.
        atol: The absolute tolerance.
        rtol: The tolerance relative to `b`.
        **options: The reading options of `bridge.open`, for `a`. For `b`, pass `bridge.open(b, ...)`.

    Returns:
        The differences, if any.

    Example:
        >>> print(bridge.diff({"w": np.ones(3)}, {"w": np.full(3, 1.5)}))
        1 difference
          w   3 of 3 values differ, by up to 0.5
    """
    if not (atol >= 0 and rtol >= 0):
        raise BridgeError(f"atol and rtol must not be negative; got {atol} and {rtol}")
    reading_a = ReadOptions.of(options)
    first = opener.opened(a, reading_a)
    second = opener.opened(b, reading_a.naming_only)
    found = target_fit.candidates(first, second)
    may_be_alone = _constants_of_one_side(first, second) | set(
        filter(_is_incidental, (*first.tensors, *second.tensors))
    )
    pairs, differences = [], []
    for left, right in static_pairs.by_digests(first, second, found):
        may_be_alone.update(left.parts.values(), right.parts.values())
        if left.differences(right):
            differences.append(
                (
                    f"{right.owner}/{static_state.PREFIX}*",
                    "has another vocabulary or other statistics, by their digests",
                )
            )
    for theirs, ours in found.items():
        if len(ours) != 1 and theirs.name in first.by_name and not is_a_spare_copy(theirs):
            ours[:] = [first[theirs.name]]
        if len(ours) == 1:
            pairs.append((theirs, ours[0]))
        elif ours:
            differences.append((theirs.name, f"could be {' or '.join(t.name for t in ours)} in {first.path}"))
        elif not first.spares(theirs) and theirs not in may_be_alone:
            differences.append((theirs.name, f"only in {second.path}"))
    used = {tensor for tensors in found.values() for tensor in tensors} | may_be_alone
    differences += [(tensor.name, f"only in {first.path}") for tensor in first.tensors if tensor not in used]
    unequal: dict[int, str] = {}
    _examine(pairs, partial(_differences, atol, rtol), first.is_remote or second.is_remote, unequal)
    differences += [(pairs[number][0].name, unequal[number]) for number in sorted(unequal)]
    if not any(static_state.PREFIX in name for name, _ in differences):
        for other in fixed_numbers.differences(*map(ModelNumbers.of, (first, second))):
            differences.append((other.owner, other.described(first.path, second.path)))
    return Diff(len(pairs), tuple(differences))


def _is_incidental(tensor: TensorRecord) -> bool:
    """Only some files of a model have these."""
    return is_a_spare_copy(tensor) or (tensor.is_for(Purpose.BOOKKEEPING) and "seed_generator" in tensor.name)


def _constants_of_one_side(first: CheckpointRecord, second: CheckpointRecord) -> set[TensorRecord]:
    """A graph's masks and tables are no difference from weights that come with no graph, whose code has them."""
    constants = []
    for side in (first, second):
        constants.append({t for t in side.tensors if t.name.endswith(static_state.PREFIX + static_state.CONSTANT)})
    return set() if all(constants) else constants[0] | constants[1]


def _differences(atol: float, rtol: float, family: Sequence[Item], budget: Budget, tick: Tick) -> list[str | None]:
    steps = []
    for b, a in family:
        with reading(a.name):
            steps.append(_scans([a, b]) if a.signature == b.signature else [])
    with budget.reading(steps, _BUFFER_BYTES, tick):
        return [_difference(atol, rtol, a, b, step, tick) for (b, a), step in zip(family, steps, strict=True)]


def _difference(
    atol: float, rtol: float, a: TensorRecord, b: TensorRecord, scans: Sequence[Scan], tick: Tick
) -> str | None:
    if a.signature != b.signature:
        return f"{a.signature} against {b.signature}"
    count, largest = 0, 0.0
    with reading(a.name):
        for x, y in zip(*[planned_scans.scan(*scan) for scan in scans], strict=True):
            tick(x.nbytes)
            if a.source.dtype in dtypes.OPAQUE:
                count += int((x != y).sum())
            elif not np.array_equal(raw_bytes(x), raw_bytes(y)):
                gaps = _gaps(x, y, a, atol, rtol)
                count = count + gaps.size
                largest = float(np.max(gaps, initial=largest))
    if not count:
        return None
    found = f"{count:,} of {int(np.prod(a.shape)):,} values differ"
    if a.source.dtype in dtypes.OPAQUE:
        return found
    return f"{found}, by up to {largest:.6g}" if largest else f"{found}, in bits only"


def _gaps(x: np.ndarray, y: np.ndarray, tensor: TensorRecord, atol: float, rtol: float) -> np.ndarray:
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
