"""A graph's constants that its old weights may have made, and that a checkpoint has nothing to compare with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Abstract
from bridge.core.static_state import CONSTANT, PREFIX, is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import model_numbers
from bridge.keras_model.model_numbers import SAMPLED, Number, NumberUse, Sight, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.keras_model.static_digests import Digested
from bridge.reads import views
from bridge.rules import constant_forms, selection
from bridge.rules.constant_forms import ConstantValues
from bridge.rules.model_homes import Found
from bridge.rules.static_pairs import LayerState

_MAY_BE_STALE = (
    "the graph computes with a constant {how}, and the checkpoint lacks it. If the old weights made it, as they do a "
    "retrieval index, a centroid or a pruning mask, export the model again. If not, say so with exclude={pattern!r}"
)
_PARTS = (CONSTANT, "mean", "bin_boundaries")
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
    patterns = [number.owner for number in model_numbers.parsed(source.numbers) if number.use is NumberUse.PATTERN]
    return leaf.name in selection.named_by(patterns, [leaf.name]) if source.numbers else source.spares(leaf)


class _Suspects:
    """Each such constant of a target, and what sets it apart."""

    def __init__(self, source: CheckpointRecord, found: Found, target_numbers: Sequence[str]) -> None:
        self.source = source
        self.found = found
        self.numbers = model_numbers.parsed(target_numbers)
        self.on_weights = [number for number in self.numbers if number.use is NumberUse.WITH_WEIGHTS and number.owner]
        self.written = [leaf for leaf, tensors in found.items() if tensors and leaf.role is None and not leaf.is_fixed]
        self.widths = {w.shape[-1]: w.name for w in self.written if len(w.shape) > 1 and w.shape[-1] > _CHANNELS}

    def all(self) -> Iterator[tuple[TensorRecord, str]]:
        if not self.written:
            return
        indexes = _values(self.numbers, NumberUse.INDEX)
        for leaf, tensors in self.found.items():
            if not leaf.is_fixed or leaf.name.rpartition(PREFIX)[2] not in _PARTS or tensors:
                continue
            index = model_numbers.of_an_index(leaf.shape).value
            if index in indexes and index not in _values(self._theirs, NumberUse.INDEX):
                yield leaf, "after its last weights"
            elif (how := self._doubt_about(leaf)) and not self._source_has(leaf):
                yield leaf, how
        for number in self.on_weights:
            if number.size == 1 and not (constant_forms.is_typed(number) or self._source_uses(number)):
                leaf = TensorRecord(f"{number.owner}/{PREFIX}number", Abstract((), "float32"))
                yield leaf, f"{number.amount:g} on a weight"

    def _doubt_about(self, leaf: TensorRecord) -> str:
        if leaf.source.dtype in (*dtypes.OPAQUE, dtypes.UNKNOWN) or prod(leaf.shape) < 2:
            return ""
        values, number = ConstantValues(leaf.source), _as_a_number(leaf)
        sizes = Counter(size for size in leaf.shape if size > 1)
        is_ragged = max(sizes) > _CHANNELS and values.are_ragged()
        if is_ragged and number.size > 1 and number.value in _values(self.on_weights, NumberUse.WITH_WEIGHTS):
            return "on a weight"
        is_a_mask = is_ragged and values.are_of_a_mask()
        if masked := next((weight.name for weight in self.written if is_a_mask and sizes <= Counter(weight.shape)), ""):
            return f"that could be a mask of {masked}"
        if not (is_a_mask or values.look_learned()):
            return ""
        if sizes.total() > 1 and leaf.shape[-1] in self.widths:
            return f"whose rows are as wide as the results of {self.widths[leaf.shape[-1]]}"
        is_among_weights = not values.are_typed() and number.value in _values(self.numbers, NumberUse.WITH_WEIGHTS)
        return "among its weights" if is_among_weights else ""

    @cached_property
    def _theirs(self) -> list[Number]:
        """Rules do not count. The model that they were drafted with may have worked its own out from its weights."""
        return [] if model_numbers.DRAFTED in self.source.numbers else model_numbers.parsed(self.source.numbers)

    def _source_has(self, leaf: TensorRecord) -> bool:
        held = [tensor for tensor in (*self.source.tensors, *self.source.set_aside) if is_static(tensor)]
        alike = [t for t in held if prod(t.shape) == prod(leaf.shape) and not isinstance(t.source, Digested)]
        ours, *theirs = (LayerState("", {CONSTANT: tensor}) for tensor in (leaf, *alike))
        return not all(map(ours.differences, theirs)) or self._source_uses(_as_a_number(leaf))

    def _source_uses(self, number: Number) -> bool:
        return not NumberPool(self._theirs).lacks(number._replace(use=NumberUse.UNKNOWN))


def _values(numbers: Sequence[Number], use: NumberUse) -> set[str]:
    return {number.value for number in numbers if number.use is use}


def _as_a_number(leaf: TensorRecord) -> Number:
    first = views.first_values(leaf.source, SAMPLED).real
    return model_numbers.of_values("", Standing.INNER, "?", first, model_numbers.tolerance_of(leaf.source.dtype))
