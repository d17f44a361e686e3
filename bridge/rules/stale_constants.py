"""A graph's constants that its old weights may have made, and that a checkpoint has nothing to compare with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.sources import InMemory
from bridge.core.static_state import CONSTANT, PREFIX, is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import SAMPLED, Number, NumberUse, Sight, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.keras_model.static_digests import Digested
from bridge.reads import views
from bridge.rules import constant_forms, selection
from bridge.rules.model_homes import Found
from bridge.rules.static_pairs import LayerState

_MAY_BE_STALE = (
    "the graph computes with a constant {how}, and the checkpoint lacks it. If the old weights made it, as they do a "
    "retrieval index, a centroid or a pruning mask, export the model again. If not, say so with exclude={pattern!r}"
)
_CHANNELS = 3


def problems(source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> list[tuple[str, str]]:
    if Sight.GRAPH not in target_numbers and Sight.COMPILED not in target_numbers:
        return []
    result = []
    for leaf, how in _Suspects(source, found, target_numbers).all():
        if not _is_waived(source, leaf):
            pattern = f"{leaf.name.rpartition(PREFIX)[0]}{PREFIX}*"
            result.append((leaf.name, _MAY_BE_STALE.format(how=how, pattern=pattern)))
    return result


def _is_waived(source: CheckpointRecord, leaf: TensorRecord) -> bool:
    """A draft lets its other side keep whatever did not pair, and that is not the user's word."""
    if model_numbers.UNPROVED not in source.numbers:
        return source.spares(leaf)
    patterns = [number.owner for number in model_numbers.parsed(source.numbers) if number.use is NumberUse.PATTERN]
    return leaf.name in selection.named_by(patterns, [leaf.name])


class _Suspects:
    """Each such constant of a target, and what sets it apart."""

    def __init__(self, source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> None:
        self.source = source
        self.found = found
        self.numbers = model_numbers.parsed(target_numbers)
        self.written = [leaf for leaf, tensors in found.items() if tensors and leaf.role is None and not leaf.is_fixed]
        self.widths = {w.shape[-1]: w.name for w in self.written if len(w.shape) > 1 and w.shape[-1] > _CHANNELS}

    def all(self) -> Iterator[tuple[TensorRecord, str]]:
        indexes = _values(self.numbers, NumberUse.INDEX)
        for leaf, tensors in self.found.items():
            if not leaf.is_fixed or leaf.name.rpartition(PREFIX)[2] != CONSTANT or tensors:
                continue
            index = model_numbers.of_an_index(leaf.shape).value
            if index in indexes and index not in _values(self._theirs, NumberUse.INDEX):
                yield leaf, "after its last weights"
            elif (how := self._doubt_about(leaf)) and not self._source_has(leaf):
                yield leaf, how
        for number in self.numbers:
            if number.use is NumberUse.WITH_WEIGHTS and number.owner and self.written:
                value = np.array([number.amount])
                leaf = TensorRecord(f"{number.owner}/{PREFIX}number", InMemory(value, "float64"))
                if not (constant_forms.are_typed(value, number.tolerance) or self._source_uses(number)):
                    yield leaf, f"{number.amount:g} on a weight"

    def _doubt_about(self, leaf: TensorRecord) -> str:
        if leaf.source.dtype in dtypes.OPAQUE or not self.written or prod(leaf.shape) < 2:
            return ""
        sizes = Counter(size for size in leaf.shape if size > 1)
        masked = next((weight.name for weight in self.written if sizes <= Counter(weight.shape)), "")
        if masked and max(sizes) > _CHANNELS and constant_forms.is_a_ragged_mask(leaf.source):
            return f"that could be a mask of {masked}"
        if not constant_forms.look_learned(leaf.source):
            return ""
        if sizes.total() > 1 and leaf.shape[-1] in self.widths:
            return f"whose rows are as wide as the results of {self.widths[leaf.shape[-1]]}"
        number = _as_a_number(leaf)
        is_among_weights = number.value in _values(self.numbers, NumberUse.WITH_WEIGHTS)
        return "among its weights" if is_among_weights and self._units.lacks(number) else ""

    @cached_property
    def _units(self) -> NumberPool:
        """A last `y * std + mean` gives the outputs the units of the data."""
        last = [number for number in self.numbers if number.is_outer and number.use in model_numbers.APPLIED_USES][-2:]
        are_units = [(n.use, n.size > 1) for n in last] == [(NumberUse.SCALE, True), (NumberUse.SHIFT, True)]
        return NumberPool(last if are_units else [])

    @cached_property
    def _theirs(self) -> list[Number]:
        return model_numbers.parsed(self.source.numbers)

    def _source_has(self, leaf: TensorRecord) -> bool:
        alike = [tensor for tensor in (*self.source.tensors, *self.source.set_aside) if is_static(tensor)]
        alike = [tensor for tensor in alike if prod(tensor.shape) == prod(leaf.shape)]
        if model_numbers.UNPROVED in self.source.numbers:
            alike = [tensor for tensor in alike if not isinstance(tensor.source, Digested)]
        ours, *theirs = (LayerState("", {CONSTANT: tensor}) for tensor in (leaf, *alike))
        return not all(map(ours.differences, theirs)) or self._source_uses(_as_a_number(leaf))

    def _source_uses(self, number: Number) -> bool:
        if model_numbers.UNPROVED in self.source.numbers:
            return False
        return not NumberPool(self._theirs).lacks(number._replace(use=NumberUse.UNKNOWN))


def _values(numbers: Sequence[Number], use: NumberUse) -> set[str]:
    return {number.value for number in numbers if number.use is use}


def _as_a_number(leaf: TensorRecord) -> Number:
    count = prod(leaf.shape)
    first = views.reshaped(leaf.source, (count,)).read(((0, min(count, SAMPLED)),)).view(leaf.dtype)
    return model_numbers.of_values("", Standing.INNER, "?", first.real, model_numbers.tolerance_of(leaf.source.dtype))
