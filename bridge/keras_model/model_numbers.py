"""The small constants that a model computes with, such as a mean of one element, a few token ids or a hash's salt.

No tensor lists them, since most are only part of a formula. A checkpoint keeps them as lines of text, beside a word for
how much of its model could be seen.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum, StrEnum
from itertools import filterfalse, groupby
from operator import attrgetter
from typing import Any, NamedTuple

from bridge.core import dtypes, limits
from bridge.core.lazy import np
from bridge.core.static_state import PREFIX
from bridge.keras_model import static_digests

SAMPLED = 256  # values of an array. The rest are compared where the array is a tensor
ROUNDING = 2e-7
_HALF_PRECISION = 2**-7
AFTER_AN_EPSILON = 1e-4  # as in `x / (std + 1e-7)`, which a graph has as one number
LEAST_EPSILON = 1e-11  # releases of Keras differ in those that are less
ON_THE_LEFT = {"+": "+", "-": "+", "*": "*", "/": "?", "?": "?"}  # what `2 - x` and its like do with the number
PART = "part"  # the line of a checkpoint that has only some of its model
AS_RUN = "as run"  # and of one whose numbers are in the order in which its model uses them
OF_JAX = "of jax"  # and of one that JAX traced, which spells its formulas otherwise than TF does
FOLDS = "folds"  # and of one whose converter may have folded a step into the weights
BORROWED = "borrowed"  # and of one that has them from its rules or an earlier load, and may have any weights
NO_VALUE = "-"
OF_A_COMPILED_CALL = "the compiled call"  # the owner of its numbers
OF_JAX_FORMULAS = "{} on JAX"  # TF spells them otherwise, so they are a family of their own
LOWERCASE, REPLACEMENT = "lowercase", "replacement"
REVERSAL = "reversal"  # of the channels, as from RGB to BGR
WIRING_OF_THE_ROOT, CALL_OF_THE_ROOT = "theroot", "thecall"  # scopes, since a model's own name may differ freely
UNCALLED = "call"  # as a method, that of a layer which its model's call does not get to
_LINE = re.compile(r"([a-z_]+) (\S+) (\S+) ([0-9]{1,18}) ([0-9](?:\.[0-9]+)?(?:e-[0-9]+)?) (.*)", re.DOTALL)


class NumberUse(StrEnum):
    SHIFT = "+"
    SCALE = "*"
    DIVISOR = "/"  # an array. One number is a scale
    UNKNOWN = "?"
    OPTION = "option"  # code that cannot be seen does something with it
    NAMED = "named"  # any option of such code, as in `width=400`. It stands higher where it may matter
    IN_REACH = "reached"  # code that cannot be traced may do something with it
    APPLIED = "applied"  # and it seems to be a step of that code's arithmetic
    UNTAKEN = "untaken"  # a branch that a trace did not take may use it. Its value follows its name and a `=`
    VARIABLE = "variable"  # a digest of one that is used, and that the root does not track
    TOKENS = "tokens"
    HASH = "hash"
    TEXT = "text"  # a step on the way from text to tokens, in words
    SETTING = "setting"  # of a layer that makes features of tokens, as in `output_mode=count`
    COLUMN = "column"  # which of its inputs' it takes
    STEP_LIST = "steps"  # the numbers of a layer's like steps outside the weights, in order
    CURVE = "curve"  # a logarithm, a root, a sine or a cosine. It stands higher before the first weights
    ORDER = "order"  # in which it joins some features: a digest of them, and one of their order
    LOOKED_UP = "looked"  # a digest of the features that a lookup layer is given
    ROUTE = "route"  # the steps that an input or an output takes, or how often its model has one of them
    CODE = "code"  # of a Lambda in a file, still encoded
    LITERALS = "literals"  # of a live Lambda, to look for in such code
    # The rest are no numbers, and only say what their owners are.
    FUNCTION = "function"  # one that users call, all of whose numbers are listed
    LAYER = "layer"  # likewise, a layer with code of its own
    WIRING = "wiring"  # likewise, a model whose layers are joined only by operations whose numbers are known
    METHOD = "method"  # a plain one beside its model's call, or in its place. Its owner is `Class.method`
    LISTED = "listed"  # a layer of a configuration, and how much that shows of it
    SCOPE = "scope"  # those around its owner in a graph. With no owner, all that the graph has
    CALLED = "called"  # a scope in which a graph applies a vocabulary or a statistic
    SUSPECT = "suspect"  # a constant of a graph that its weights may have made
    PROGRAM = "program"  # digests of an exported layer's steps and of their settings. Its owner has all its scopes
    TRAIT = "trait"  # of the architecture of one of its functions, and how often that has it in a row
    TRIED_ON = "tried"  # a digest of the inputs that a live model was traced on
    ON_OUTPUTS = "last"  # a layer that only shifts or scales, after the last weights
    UNSEEN = "unseen"  # code that could not be traced
    UNREAD = "unread"  # a configuration beside its weights, which is damaged or has a rival
    UNSERVED = "unserved"  # a Normalization layer whose variables are not what its graph computes with
    MODEL = "model"  # the place of one of several models. The lines up to the next such line are that model's
    PATTERN = "pattern"  # what `exclude=` was given


APPLIED_USES = (NumberUse.SHIFT, NumberUse.SCALE, NumberUse.DIVISOR)
_USES = frozenset(NumberUse)
_OF_EACH_LAYER = (
    NumberUse.SETTING,
    NumberUse.ON_OUTPUTS,
    NumberUse.CALLED,
    NumberUse.CODE,
    NumberUse.LITERALS,
    NumberUse.NAMED,
    NumberUse.LISTED,
)


class Standing(IntEnum):
    """How sure it is that a number is a statistic of the data."""

    WAIVED = -1  # it is meant to differ
    INNER = 0  # among a graph's weights
    OPTION = 1  # of a custom layer, whose code cannot be seen
    HELD = 2  # by an object that may never be called
    OUTER = 3  # before a graph's first weights, or after its last
    GIVEN = 4  # to a Keras layer or operation that does nothing else, and that may be among the weights
    GIVEN_OUTER = 5  # to one that is known not to be


class Sight(StrEnum):
    """What a model is known by, where that shows all that it does to its inputs and outputs."""

    GRAPH = "graph"
    LAYERS = "layers"
    TRACE = "trace"  # its layers, and a trial call of those that have code of their own
    COMPILED = "compiled"  # a call that has its numbers in it, and does not show their uses


class Number(NamedTuple):
    owner: str
    standing: Standing
    use: NumberUse
    value: str  # a float, a digest of tokens, or words without spaces
    size: int = 1
    tolerance: float = 0
    place: str = ""  # of its model, if that is one of several

    @property
    def label(self) -> str:
        """What a user knows its owner by."""
        return self.owner if self.owner == self.place else "/".join(filter(None, (self.place, self.owner)))

    @property
    def names(self) -> set[str]:
        """What `exclude=` knows it by."""
        return {f"{owner}/{PREFIX}number".removeprefix("/") for owner in (self.label, self.owner)}

    @property
    def line(self) -> str:
        return f"{self.standing.name.lower()} {self.use} {self.value} {self.size} {self.tolerance:g} {self.owner}"

    @property
    def family(self) -> str:
        return family_of(self.owner)

    @property
    def kind(self) -> tuple[NumberUse, str]:
        """A value such as `ngrams=2` is of a kind with the other values of that setting."""
        return self.use, self.value.rpartition("=")[0]

    @property
    def is_outer(self) -> bool:
        return self.standing in (Standing.OUTER, Standing.GIVEN_OUTER)

    @property
    def is_neutral(self) -> bool:
        return (self.use, self.value) in ((NumberUse.SHIFT, "0"), (NumberUse.SCALE, "1"))

    @property
    def is_one_float(self) -> bool:
        """That some layer has."""
        return bool(self.owner and self.size == 1 and self.tolerance)

    @property
    def spelled(self) -> str:
        """Its value, without any name."""
        return self.value.rpartition("=")[2]

    @property
    def amount(self) -> float:
        with suppress(ValueError):
            return float(self.value)
        return math.nan

    def at_most(self, standing: Standing) -> Number:
        return self._replace(standing=min(self.standing, standing))

    def explaining(self) -> Number:
        """With no owner, it only accounts for another model's."""
        return self.at_most(Standing.HELD)._replace(owner="")


def family_of(owner: str) -> str:
    """The same however a process or an export numbered it."""
    return re.sub(r"[0-9_]+", "", owner)


def scope_of(layer: str) -> str:
    """The same however a graph spelled it."""
    return re.sub(r"[\W0-9_]+", "", layer.rpartition("/")[2])


def scopes_of(layers: Iterable[str]) -> str:
    return ",".join(sorted(set(map(scope_of, layers))))


def all_scopes(layers: Iterable[str]) -> Number:
    return Number("", Standing.INNER, NumberUse.SCOPE, scopes_of(layers))


def within(owner: str, scope: str) -> Number:
    """`scope` starts with that of the outermost model."""
    inner = scope.split("/")[1:] or [CALL_OF_THE_ROOT]
    return Number(owner, Standing.OUTER, NumberUse.SCOPE, scopes_of((WIRING_OF_THE_ROOT, *inner)))


def mark(owner: str, use: NumberUse, standing: Standing = Standing.INNER) -> Number:
    return Number(owner, standing, use, NO_VALUE)


def tolerance_of(dtype: str) -> float:
    if not dtypes.is_inexact(dtype):
        return 0
    return _HALF_PRECISION if dtype.endswith("float16") else ROUNDING


def of_values(owner: str, standing: Standing, operator: str, values: Any, tolerance: float = ROUNDING) -> Number:
    """`x - 2` is a shift by -2, and `x / 2` a scale by 0.5. An array stands as a weighted mean of its values."""
    with np.errstate(all="ignore"):
        sample = np.asarray(values).reshape(-1)[:SAMPLED]
        sample = sample.real + math.pi * sample.imag if sample.dtype.kind == "c" else sample
        is_exact = sample.dtype.kind in "iu" and not tolerance  # as an id is
        sample = (sample if is_exact else sample.astype(np.float32)).astype(np.float64)
        is_single = bool((sample == sample[0]).all())
        value = sample[0] if is_single else np.average(sample, weights=np.sqrt(np.arange(len(sample)) + 2))
        if operator == "-":
            operator, value = NumberUse.SHIFT, -value
        elif operator == "/" and is_single:
            operator, value = NumberUse.SCALE, 1 / value
    spelled = str(int(value)) if is_exact and value.is_integer() else f"{value + 0:.9g}"
    return Number(owner, standing, NumberUse(operator), spelled, 1 if is_single else len(sample), tolerance)


def of_elements(values: np.ndarray) -> list[Number]:
    """Code may take a short list apart, or make one. With no owner, these only explain the other side's numbers."""
    elements = values.reshape(-1) if values.size <= limits.RANK else ()
    return [of_values("", Standing.HELD, NumberUse.UNKNOWN, element) for element in elements]


def of_tokens(owner: str, standing: Standing, tokens: Any) -> Number:
    first = tokens[:SAMPLED] if isinstance(tokens, list) else np.asarray(tokens[:SAMPLED]).tolist()
    return Number(owner, standing, NumberUse.TOKENS, static_digests.of_tokens(first), len(first))


def of_a_suspect(owner: str, first: np.ndarray, count: int) -> Number:
    """`first` has the first of its `count` values. Where they are all zero, they are only padding."""
    if first.dtype.kind in "iu":
        return of_tokens(owner, Standing.INNER, first)._replace(use=NumberUse.SUSPECT)
    number = of_values(owner, Standing.INNER, NumberUse.SUSPECT, first.real, tolerance_of(first.dtype.name))
    return number if first.any() or count == 1 else number._replace(size=len(first))


def of_hash(owner: str, standing: Standing, buckets: int, salt: Iterable[int]) -> Number:
    unsigned = [part % (1 << 64) for part in salt]
    return Number(owner, standing, NumberUse.HASH, static_digests.of_tokens([buckets, *unsigned]))


def lines(numbers: Iterable[Number], marks: Iterable[str] = ()) -> tuple[str, ...]:
    """What many like layers have in their formulas is kept once. `marks` has any sight, and `AS_RUN`."""
    found = []
    highest: dict[tuple[str, str, NumberUse, str], Standing] = {}
    for number in numbers:
        key = number.place, number.family, number.use, number.value
        is_of_a_formula = number.standing < Standing.OUTER and number.use not in _OF_EACH_LAYER
        if not is_of_a_formula or key not in highest or number.standing > highest[key]:
            highest[key] = number.standing
            found.append(number)
    return (*map(str, marks), *_by_places(found))


def _by_places(numbers: Iterable[Number]) -> Iterator[str]:
    """In one order, however a root lists its models. What follows these lines has no place."""
    for place, group in groupby(sorted(numbers, key=attrgetter("place")), attrgetter("place")):
        own = [number.line for number in group]
        yield from (mark(place, NumberUse.MODEL).line, *own, mark("", NumberUse.MODEL).line) if place else own


def parsed(recorded: Iterable[str]) -> list[Number]:
    found = []
    place = ""
    for match in filter(None, map(_LINE.fullmatch, recorded)):
        standing, use, value, size, tolerance, owner = match.groups()
        if use == NumberUse.MODEL:
            place = owner
        elif standing.upper() in Standing.__members__ and use in _USES:
            found.append(
                Number(owner, Standing[standing.upper()], NumberUse(use), value, int(size), float(tolerance), place)
            )
    return found


def marks_in(recorded: Iterable[str]) -> list[str]:
    return list(filterfalse(_LINE.fullmatch, recorded))


def edited(recorded: Sequence[str], edit: Callable[[Number], Number | None]) -> tuple[str, ...]:
    """`edit` gives None for one that is to go."""
    return (*marks_in(recorded), *_by_places(filter(None, map(edit, parsed(recorded)))))


def waiving(recorded: Sequence[str], may_differ: Callable[[Number], bool]) -> tuple[str, ...]:
    return edited(recorded, lambda number: number._replace(standing=Standing.WAIVED) if may_differ(number) else number)


def of_place(place: str, numbers: Iterable[Number]) -> list[Number]:
    return [number._replace(place=place) for number in numbers]


def under(place: str, recorded: Sequence[str]) -> tuple[str, ...]:
    """Those of a checkpoint that is now one of a root's models."""
    return tuple(_by_places(n._replace(place=f"{place}/{n.place}".rstrip("/")) for n in parsed(recorded)))


def has_places(recorded: Sequence[str]) -> bool:
    return mark("", NumberUse.MODEL).line in recorded


def marked(recorded: Sequence[str], *marks: str) -> tuple[str, ...]:
    return (*recorded, *(mark for mark in marks if mark not in recorded)) if recorded else ()
