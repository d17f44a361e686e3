"""A graph's constants that its old weights may have made, and a source's that the graph would do without."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Abstract
from bridge.core.static_state import CONSTANT, PREFIX, VALUES, is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.constant_forms import CHANNELS, ConstantValues
from bridge.keras_model.model_numbers import SAMPLED, Number, NumberUse, Sight
from bridge.keras_model.number_pools import NumberPool
from bridge.reads import views
from bridge.rules import selection
from bridge.rules.fixed_leaves import are_identical
from bridge.rules.model_homes import Found
from bridge.rules.static_pairs import Counterparts

_MAY_BE_STALE = (
    "the graph computes with {what}, and nothing shows that it goes with the new weights. If the old weights made it, "
    "as they do a retrieval index, a pruning mask or a threshold, export the model again. If not, say so with "
    "exclude={name!r}"
)
_WOULD_BE_LOST = (
    "the checkpoint's model computes with {what}, which the target's graph lacks. Export the model again with it. If "
    "the target is meant to do without, say so with exclude={name!r}"
)
Values = Mapping[TensorRecord, TensorRecord]  # what each of a target's leaves is to be given


def problems(
    source: CheckpointRecord, target: CheckpointRecord, found: Found, values: Values, uses_all: bool
) -> list[tuple[str, str]]:
    """`uses_all` says that the target takes all of the source's weights."""
    written = [leaf for leaf in values if leaf.role is None]
    if not written or (Sight.GRAPH not in target.numbers and Sight.COMPILED not in target.numbers):
        return []
    ours, theirs = _Constants(target), _Constants(source)
    suspects = [*ours.marked, *_unmarked(source, found, written, theirs.is_a_model)]
    stale = _unwaived(source, ours, filter(theirs.lacks, suspects), _MAY_BE_STALE)
    if stale and not all(_keeps_its_value(leaf, values[leaf]) for leaf in written):
        return stale
    is_whole = uses_all and model_numbers.PART not in source.numbers
    return _unwaived(source, theirs, filter(ours.lacks, theirs.marked), _WOULD_BE_LOST) if is_whole else []


class _Constants:
    """Those of one side. Rules and trees outlive the weights that they came with, so they speak for none."""

    def __init__(self, checkpoint: CheckpointRecord) -> None:
        self.checkpoint = checkpoint
        self.is_a_model = bool(checkpoint.numbers) and model_numbers.BORROWED not in checkpoint.numbers
        self.numbers = model_numbers.parsed(checkpoint.numbers) if self.is_a_model else []
        self.marked = [number for number in self.numbers if number.use is NumberUse.SUSPECT]

    @cached_property
    def arrays(self) -> dict[str, Number]:
        tensors = (*self.checkpoint.tensors, *self.checkpoint.set_aside) if self.is_a_model else ()
        return {tensor.name: _as_a_suspect(tensor) for tensor in tensors if is_static(tensor) and _has_numbers(tensor)}

    def lacks(self, suspect: Number) -> bool:
        alike = [number for number in (*self.numbers, *self.arrays.values()) if number.size == suspect.size]
        return NumberPool(list(map(_with_any_use, alike))).lacks(_with_any_use(suspect))

    def names_of(self, suspect: Number) -> Iterator[str]:
        """Its array's, and those of the layers that use it."""
        yield from (name for name, number in self.arrays.items() if number.value == suspect.value)
        for number in (suspect, *self.marked):
            if number.value == suspect.value:
                yield from (*number.names, _name(number))


def _unmarked(
    source: CheckpointRecord, found: Found, written: Sequence[TensorRecord], is_a_model: bool
) -> list[Number]:
    """The target's arrays that count wherever its graph has them: masks, rows of results, and a table's floats."""
    widths = {leaf.shape[-1] for leaf in written if len(leaf.shape) > 1 and leaf.shape[-1] > CHANNELS}
    result = []
    for leaf in found:
        part = leaf.name.rpartition(PREFIX)[2]
        if not (leaf.is_fixed and part in (CONSTANT, VALUES) and _has_numbers(leaf) and prod(leaf.shape) > 1):
            continue
        values = ConstantValues(leaf.source)
        if part == VALUES:
            counts = values.look_measured() and not (is_a_model and _has_a_counterpart(leaf, source, found))
        else:
            has_rows = values.values.ndim > 1 and leaf.shape[-1] in widths
            counts = values.are_a_ragged_mask() or (has_rows and values.look_learned())
        if counts:
            result.append(_as_a_suspect(leaf))
    return result


def _has_a_counterpart(leaf: TensorRecord, source: CheckpointRecord, found: Found) -> bool:
    """A save has only a digest of a table."""
    return any(leaf in ours.parts.values() for ours, _ in Counterparts(source, found).pairs)


def _unwaived(
    source: CheckpointRecord, side: _Constants, suspects: Iterable[Number], advice: str
) -> list[tuple[str, str]]:
    result: dict[str, tuple[str, str]] = {}
    for suspect in suspects:
        if suspect.value not in result and not any(
            selection.is_waived(source, name) for name in side.names_of(suspect)
        ):
            what = f"the number {suspect.amount:g}" if suspect.size == 1 else "a constant array"
            result[suspect.value] = _name(suspect), advice.format(what=what, name=_name(suspect))
    return list(result.values())


def _name(suspect: Number) -> str:
    """To exclude it speaks for no other number of its layer, and leaves any copy of it to be compared."""
    return f"{suspect.owner}/{PREFIX}{suspect.value}"


def _keeps_its_value(leaf: TensorRecord, tensor: TensorRecord) -> bool:
    return not isinstance(leaf.source, Abstract) and are_identical(tensor, leaf)


def _has_numbers(tensor: TensorRecord) -> bool:
    is_opaque = tensor.source.dtype in (*dtypes.OPAQUE, dtypes.UNKNOWN) or isinstance(tensor.source, Abstract)
    return not is_opaque and prod(tensor.shape) > 0


def _as_a_suspect(tensor: TensorRecord) -> Number:
    first = views.first_values(tensor.source, SAMPLED)
    return model_numbers.of_a_suspect(tensor.name.rpartition("/")[0], first, prod(tensor.shape))


def _with_any_use(number: Number) -> Number:
    return number._replace(use=NumberUse.UNKNOWN) if number.use in (NumberUse.SUSPECT, NumberUse.TOKENS) else number
