"""A graph's constants that its old weights may have made, and that a checkpoint has nothing to compare with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
from bridge.rules.fixed_leaves import are_identical
from bridge.rules.model_homes import Found
from bridge.rules.static_pairs import LayerState

_MAY_BE_STALE = (
    "the graph computes with a constant {how}, and nothing shows that it goes with the new weights. If the old "
    "weights made it, as they do a retrieval index, a pruning mask or a threshold, export the model again. If not, say "
    "so with exclude={pattern!r}"
)
_PARTS = (CONSTANT, "mean", "bin_boundaries")
_MEETINGS = {NumberUse.ON_A_WEIGHT: "on a weight", NumberUse.WITH_RESULTS: "on the results of its weights"}
_CHANNELS = 3


def problems(
    source: CheckpointRecord, found: Found, values: Mapping[TensorRecord, TensorRecord], target_numbers: Sequence[str]
) -> list[tuple[str, str]]:
    """`values` has what each of the target's leaves is to be given."""
    if Sight.GRAPH not in target_numbers and Sight.COMPILED not in target_numbers:
        return []
    written = [leaf for leaf in values if leaf.role is None]
    result = {}
    for name, how in _Suspects(source, found, written, target_numbers).all() if written else ():
        pattern = f"{name.rpartition(PREFIX)[0]}{PREFIX}number"  # which leaves any copy of an array to be compared
        if not (_is_waived(source, name) or _is_waived(source, pattern)):
            result[name] = _MAY_BE_STALE.format(how=how, pattern=pattern)
    if result and all(_keeps_its_value(leaf, values[leaf]) for leaf in written):
        return []
    return list(result.items())


def _keeps_its_value(leaf: TensorRecord, tensor: TensorRecord) -> bool:
    return not isinstance(leaf.source, Abstract) and are_identical(tensor, leaf)


def _is_waived(source: CheckpointRecord, name: str) -> bool:
    """A draft lets its other side keep whatever did not pair, and that is not the user's word."""
    patterns = [number.owner for number in model_numbers.parsed(source.numbers) if number.use is NumberUse.PATTERN]
    if source.numbers:
        return name in selection.named_by(patterns, [name])
    return source.spares(TensorRecord(name, Abstract((), "float32")))


class _Suspects:
    """Each such constant of a target, and what sets it apart."""

    def __init__(
        self, source: CheckpointRecord, found: Found, written: Sequence[TensorRecord], target_numbers: Sequence[str]
    ) -> None:
        self.source = source
        self.found = found
        self.written = written
        self.numbers = model_numbers.parsed(target_numbers)
        self.widths = {w.shape[-1]: w.name for w in written if len(w.shape) > 1 and w.shape[-1] > _CHANNELS}
        # Rules and trees outlive the weights that they came with, so only a model speaks for its constants.
        self.is_a_model = bool(source.numbers) and model_numbers.BORROWED not in source.numbers
        self.theirs = model_numbers.parsed(source.numbers) if self.is_a_model else []

    def all(self) -> Iterator[tuple[str, str]]:
        yield from self._arrays()
        for number in self.numbers:
            if how := self._doubt_about_number(number):
                yield f"{number.owner}/{PREFIX}number", how

    def _arrays(self) -> Iterator[tuple[str, str]]:
        indexes = _values(self.numbers, NumberUse.INDEX) - _values(self.theirs, NumberUse.INDEX)
        for leaf, tensors in self.found.items():
            if not leaf.is_fixed or leaf.name.rpartition(PREFIX)[2] not in _PARTS or (tensors and self.is_a_model):
                continue
            if model_numbers.of_an_index(leaf.shape).value in indexes:
                yield leaf.name, "after its last weights"
            elif (how := self._doubt_about(leaf)) and not self._source_has(leaf):
                yield leaf.name, how

    def _doubt_about_number(self, number: Number) -> str:
        if number.use is NumberUse.SELECTION:
            return "" if number.value in self._their_ids else "list of ids that selects among its weights or results"
        if number.use not in _MEETINGS or number.size > 1 or constant_forms.is_typed(number):
            return ""
        if (number.use is NumberUse.WITH_RESULTS and constant_forms.is_of_a_formula(number)) or self._uses(number):
            return ""
        return f"{number.amount:g} {_MEETINGS[number.use]}"

    def _doubt_about(self, leaf: TensorRecord) -> str:
        if leaf.source.dtype in (*dtypes.OPAQUE, dtypes.UNKNOWN) or prod(leaf.shape) < 2:
            return ""
        values, number = ConstantValues(leaf.source), _as_a_number(leaf)
        sizes = Counter(size for size in leaf.shape if size > 1)
        is_ragged = max(sizes) > _CHANNELS and values.are_ragged()
        if is_ragged and number.size > 1 and number.value in _values(self.numbers, NumberUse.ON_A_WEIGHT):
            return "on a weight"
        is_a_mask = is_ragged and values.are_of_a_mask()
        if masked := next((weight.name for weight in self.written if is_a_mask and sizes <= Counter(weight.shape)), ""):
            return f"that could be a mask of {masked}"
        if not (is_a_mask or values.look_learned()):
            return ""
        if sizes.total() > 1 and leaf.shape[-1] in self.widths:
            return f"whose rows are as wide as the results of {self.widths[leaf.shape[-1]]}"
        is_among_weights = not values.are_typed() and number.value in _values(self.numbers, *_MEETINGS)
        return "among its weights" if is_among_weights else ""

    @cached_property
    def _held(self) -> list[TensorRecord]:
        tensors = (*self.source.tensors, *self.source.set_aside) if self.is_a_model else ()
        return [tensor for tensor in tensors if is_static(tensor) and not isinstance(tensor.source, Digested)]

    @cached_property
    def _their_ids(self) -> set[str]:
        lists = [views.first_values(t.source, SAMPLED) for t in self._held if "int" in t.source.dtype and t.nbytes]
        return {n.value for n in (*self.theirs, *(model_numbers.of_tokens("", Standing.INNER, ids) for ids in lists))}

    def _source_has(self, leaf: TensorRecord) -> bool:
        alike = [tensor for tensor in self._held if prod(tensor.shape) == prod(leaf.shape)]
        ours, *theirs = (LayerState("", {CONSTANT: tensor}) for tensor in (leaf, *alike))
        return not all(map(ours.differences, theirs)) or self._uses(_as_a_number(leaf))

    def _uses(self, number: Number) -> bool:
        return not NumberPool(self.theirs).lacks(number._replace(use=NumberUse.UNKNOWN))


def _values(numbers: Sequence[Number], *uses: NumberUse) -> set[str]:
    return {number.value for number in numbers if number.use in uses}


def _as_a_number(leaf: TensorRecord) -> Number:
    first = views.first_values(leaf.source, SAMPLED).real
    return model_numbers.of_values("", Standing.INNER, "?", first, model_numbers.tolerance_of(leaf.source.dtype))
