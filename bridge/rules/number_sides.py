"""One model's small constants, as a comparison with another's asks about them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import prod

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.static_state import KEYS, ROWS, is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model import lambda_code, model_numbers, static_digests
from bridge.keras_model.model_config import unnumbered
from bridge.keras_model.model_numbers import Number, NumberUse, Sight, Standing
from bridge.keras_model.number_pools import NumberPool, by_family, may_stand_for
from bridge.rules import selection
from bridge.rules.lone_layers import ModelLayers

ARITHMETIC = (NumberUse.SHIFT, NumberUse.SCALE)
GIVEN_TO_CODE = (NumberUse.OPTION, NumberUse.IN_REACH)
# These account for none of another model's numbers.
_APART = (
    NumberUse.LOOKED_UP,
    NumberUse.APPLIED,
    NumberUse.UNTAKEN,
    NumberUse.CODE,
    NumberUse.LITERALS,
    NumberUse.NAMED,
    NumberUse.ROUTE,
    NumberUse.STEP_LIST,
    NumberUse.CURVE,
)
_OF_LAYERS = (
    NumberUse.TRIED_ON,
    NumberUse.LISTED,
    NumberUse.SCOPE,
    NumberUse.CALLED,
    NumberUse.SUSPECT,
    NumberUse.PROGRAM,
    NumberUse.TRAIT,
)
WRAPPER = "signaturewrapper"  # how the family of the function that TF makes of a signature starts
MOST_LISTED = 50  # finding each takes a look at all of the other side's


class ModelNumbers:
    """One side of a comparison."""

    def __init__(self, listed: Sequence[Number], marks: Collection[str], tensors: Sequence[TensorRecord]) -> None:
        self.listed = listed
        self.wiring = ModelLayers(listed)
        listed = [number for number in listed if number.use not in _OF_LAYERS]
        self.waived = [number for number in listed if number.standing is Standing.WAIVED]
        listed = [number for number in listed if number.standing is not Standing.WAIVED]
        apart = ([number for number in listed if number.use is use] for use in _APART)
        self.looked_up, self.applied, self.untaken, self.code, self.literals, self.named, *rest = apart
        self.routes, self.step_lists, self.curves = rest
        listed = [number for number in listed if number.use not in _APART]
        self.numbers = [number for number in listed if number.value != model_numbers.NO_VALUE]
        self.functions = {number.family for number in listed if number.use is NumberUse.FUNCTION}
        self.layers = {number.family for number in listed if number.use is NumberUse.LAYER}
        self.unseen = {number.family for number in listed if number.use is NumberUse.UNSEEN}
        self.unread = [number for number in listed if number.use is NumberUse.UNREAD]
        self.unserved = [number for number in listed if number.use is NumberUse.UNSERVED]
        self.wired = {number.family for number in listed if number.use is NumberUse.WIRING}
        self.methods = {number.family: number.standing for number in listed if number.use is NumberUse.METHOD}
        self.on_outputs = {number.owner for number in listed if number.use is NumberUse.ON_OUTPUTS}
        self.pool = NumberPool(self.numbers)
        self.families = by_family(self.numbers)
        self.sight = next((sight for sight in Sight if sight in marks), None)
        self.is_an_export = self.sight in (Sight.GRAPH, Sight.COMPILED)
        self.is_as_run = model_numbers.AS_RUN in marks
        self.is_of_jax = model_numbers.OF_JAX in marks or self.sight is Sight.COMPILED
        self.may_have_folded = model_numbers.FOLDS in marks
        self.is_whole = model_numbers.PART not in marks
        self.is_a_model = bool((self.listed and not self.unread) or self.sight or self.is_as_run)  # not only weights
        self.arrays = sum(
            t.role is None and bool(t.shape) and "float" in t.source.dtype and not is_static(t) for t in tensors
        )
        self.tables = {owner: parts for owner, parts in static_digests.by_layer(tensors).items() if KEYS in parts}

    @classmethod
    def of(cls, checkpoint: CheckpointRecord) -> ModelNumbers:
        return cls.of_lines(checkpoint.numbers, (*checkpoint.tensors, *checkpoint.set_aside))

    @classmethod
    def of_lines(cls, recorded: Sequence[str], tensors: Sequence[TensorRecord]) -> ModelNumbers:
        return cls(model_numbers.parsed(recorded), model_numbers.marks_in(recorded), tensors)

    def has_a_graph_of(self, family: str) -> bool:
        """One of TF's, in which the same code has the same operations."""
        return not self.is_of_jax and (self.sight is Sight.GRAPH or family in self.layers | self.functions)

    @cached_property
    def callables(self) -> set[str]:
        """The families of the names of its functions and methods."""
        return {name.removeprefix(WRAPPER) for name in self.functions} | set(map(_without_class, self.methods))

    def methods_shown_by(self, other: ModelNumbers) -> set[str]:
        """Those that both have. If they share none that stands for a call, the other has those under other names."""
        known = other.callables | ({model_numbers.UNCALLED} if other.wiring.is_live else set())
        shown = {method for method in self.methods if _without_class(method) in known}
        calls = {method for method, standing in self.methods.items() if standing is Standing.OPTION}
        has_a_call = other.sight or other.functions or other.unseen or Standing.OPTION in other.methods.values()
        shares_one = shown & calls or self.functions & other.callables
        return shown | calls if has_a_call and not shares_one else shown

    def code_unlike(self, other: ModelNumbers) -> list[Number]:
        """Its Lambdas that are not shown to have the other's literals. As many as the other has pair in order."""
        theirs = [*other.code, *other.literals]
        if len(theirs) == len(self.code):
            unlike = (a for a, b in zip(self.code, theirs, strict=True) if not lambda_code.are_alike(a, b))
        else:
            unlike = (a for a in self.code if not any(lambda_code.are_alike(a, b) for b in theirs))
        return list(islice(other.unexcused(self, unlike), MOST_LISTED))

    def short_tables(self) -> list[Number]:
        found = []
        for owner, parts in self.tables.items():
            keys = parts[KEYS].source
            if 0 < prod(keys.shape) <= limits.RANK:
                digest = static_digests.of_layer({KEYS: keys})[KEYS]
                found.append(Number(owner, Standing.HELD, NumberUse.TOKENS, digest, prod(keys.shape)))
        return found

    def tables_by_feature(self) -> dict[str, list[Number]]:
        """A digest of each that a feature is looked up in. Empty unless every lookup's table is known."""
        tables = {owner.rpartition("/")[2]: parts for owner, parts in self.tables.items()}
        names = [number.owner for number in self.looked_up]
        if self.tables.keys() >= set(names):
            tables = self.tables
        elif not tables.keys() >= set(names):
            names = list(map(unnumbered, names))  # as a trace numbers a layer's scope again
        if len(tables) < len(self.tables) or not tables.keys() >= set(names):
            return {}
        rows = {}
        for name in set(names):
            digests = static_digests.of_layer({part: tensor.source for part, tensor in tables[name].items()})
            rows[name] = Number(name, Standing.HELD, NumberUse.TOKENS, digests.get(ROWS, ""))
        found = defaultdict(list)
        for name, number in zip(names, self.looked_up, strict=True):
            found[number.value].append(rows[name])
        return found

    def lacked_by(self, other: ModelNumbers) -> list[Number]:
        """Of those that are likely to be statistics, as the options of a function that both have are."""
        least = dict.fromkeys(other.functions | other.layers, Standing.OPTION)
        likely = (n for n in self.numbers if n.owner and n.standing >= least.get(n.family, Standing.HELD))
        return other.lacking(self, likely)

    def lacking(self, other: ModelNumbers, numbers: Iterable[Number]) -> list[Number]:
        """Those of the other's numbers that it lacks, and that were not excluded."""
        return list(islice(self.unexcused(other, filter(self._lacks, numbers)), MOST_LISTED))

    def _lacks(self, number: Number) -> bool:
        """The 0.5 in an activation's formula does not answer for one that scales the inputs."""
        is_compiled = number.is_outer and number.owner == model_numbers.OF_A_COMPILED_CALL
        if is_compiled and self.sight in (Sight.TRACE, Sight.LAYERS, Sight.COMPILED):  # both show its use
            steps = self.in_order() if self.sight is Sight.COMPILED else self.numbers
            return NumberPool([n for n in steps if n.use is number.use]).lacks(number)
        if self.sight is Sight.COMPILED and number.standing >= Standing.GIVEN:  # and not one of its sizes
            return self._owned.lacks(number) and self._outside_formulas.lacks(number)
        is_a_graph = self.sight is Sight.GRAPH and not self.may_have_folded
        must_be_a_step = number.family in self.wired or (is_a_graph and number.standing >= Standing.GIVEN)
        if must_be_a_step and number.use in ARITHMETIC and self._owned.lacks(number):  # and not an element of a list
            return True
        if not (number.is_outer and number.use in ARITHMETIC) or self.sight is Sight.COMPILED:
            return self.pool.lacks(number)
        return self._outside_formulas.lacks(number) and NumberPool(self.families.get(number.family, [])).lacks(number)

    @cached_property
    def _owned(self) -> NumberPool:
        return NumberPool([number for number in self.numbers if number.owner])

    @cached_property
    def _outside_formulas(self) -> NumberPool:
        return NumberPool([n for n in self.numbers if n.standing > Standing.INNER or n.use in GIVEN_TO_CODE])

    def in_order(self) -> list[Number]:
        """Those outside the weights. A trace's come after the configuration's, whenever they are used."""
        return [n for n in self.numbers if n.standing >= Standing.OUTER and n.family not in self.layers]

    def unexcused(self, other: ModelNumbers, numbers: Iterable[Number]) -> Iterator[Number]:
        """A layer that was excluded excuses the other model's of that name, or else one with numbers of that kind."""
        patterns = [number.owner for number in self.waived if number.use is NumberUse.PATTERN]
        named = selection.named_by(patterns, {name for number in other.listed if patterns for name in number.names})
        excused = {number.owner for number in other.listed if patterns and named & number.names}
        spare = [number for number in self.waived if not number.is_neutral]
        excused |= {number.owner for number in spare}
        owners = {number.owner for number in other.numbers}
        spare = [number for number in spare if number.owner and number.owner not in owners]
        for number in numbers:
            if number.owner not in excused and (alike := [n for n in spare if may_stand_for(n, number)]):
                spare = [n for n in spare if n.owner != alike[0].owner]
                excused.add(number.owner)
            if number.owner not in excused:
                yield number


def _without_class(method: str) -> str:
    return method.rpartition(".")[2]
