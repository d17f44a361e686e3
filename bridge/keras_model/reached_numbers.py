"""The numbers that a model's own code may have where no trace shows them, by the values that it reaches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import (
    custom_options,
    feature_order,
    given_arrays,
    model_numbers,
    static_digests,
    untracked_variables,
)
from bridge.keras_model.code_text import PIXELS
from bridge.keras_model.live_layers import is_a
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.number_pools import NumberPool
from bridge.keras_model.reached_values import ReachedValues

_CHANNELS = 3
_EPSILON, _MASK = 1e-3, 1e9  # the bounds of a float that shifts or scales data
_OF_AN_ALPHABET = re.compile("alphabet|char|letters|symbols|vocab", re.IGNORECASE)
_LIBRARY_STEPS = ("preprocess_input", "per_image_standardization")


def beyond_a_trace(owner: str, reached: ReachedValues, traced: Sequence[Number]) -> Iterable[Number]:
    """It shows neither other branches, nor what an operation does in Python, nor the dict that made its ids."""
    if {"numpy_function", "py_function", "pure_callback"} & reached.text.words:
        return numbers(owner, reached)
    return [*_tables(owner, reached), *_in_other_branches(owner, reached, traced)]


def _in_other_branches(owner: str, reached: ReachedValues, traced: Sequence[Number]) -> Iterator[Number]:
    """Other arguments may take the code down those. A value that the trace has too stands lower."""
    if not (reached.text.in_branches or reached.text.indexed):
        return
    yield model_numbers.mark(owner, NumberUse.UNTAKEN)
    shown = NumberPool([number for number in traced if number.value != model_numbers.NO_VALUE])
    indexed = {name: value for name, value in reached.given() if name in reached.text.indexed and _is_short_dict(value)}
    for name, value in (*_values(reached, reached.text.may_be_served), *given_arrays.flattened(indexed)):
        if _is_a_setting(name, value, reached):
            continue
        if name and isinstance(value, list) and set(map(type, value)) == {str}:
            number = model_numbers.of_tokens(owner, Standing.OPTION, value)
        elif (values := _as_statistic(name, value, reached)) is not None:
            number = model_numbers.of_values(owner, Standing.OPTION, NumberUse.IN_REACH, values)
        else:
            continue
        standing = Standing.OPTION if shown.lacks(number) else Standing.INNER
        yield Number(owner, standing, NumberUse.UNTAKEN, f"{'_'.join(name.split())}={number.value}", number.size)


def _is_a_setting(name: str, value: Any, reached: ReachedValues) -> bool:
    is_applied = name in reached.text.applied
    explores = name.strip("_") in ("eps", "epsilon") and not is_applied and "random" in reached.text.words
    return explores or custom_options.is_a_setting(name, value, is_applied, name in reached.text.divisors)


def _is_short_dict(value: Any) -> bool:
    return isinstance(value, dict) and len(value) <= limits.RANK


def numbers(owner: str, reached: ReachedValues) -> Iterator[Number]:
    """Any that may be a statistic. Code has many integers, so those count only in arithmetic."""
    for name, value in _values(reached, reached.text.may_be_served):
        if statistics := custom_options.among({name: value}, any_name=False):
            yield from custom_options.numbers(owner, statistics, "")
        elif not _is_a_setting(name, value, reached):
            if name:
                lists = custom_options.numbers(owner, {name: value}, "")
                yield from (number for number in lists if number.use is NumberUse.TOKENS)
            if (values := _as_statistic(name, value, reached)) is not None:
                yield (number := model_numbers.of_values(owner, Standing.INNER, NumberUse.IN_REACH, values))
                if name.isidentifier():  # in case two are exchanged
                    yield number._replace(use=NumberUse.TEXT, value=f"{name}={number.value}")
    yield from _applied(owner, reached)
    yield from untracked_variables.references(untracked_variables.within(reached))
    yield from _tables(owner, reached)
    yield from explanations(reached)


def _applied(owner: str, reached: ReachedValues) -> Iterator[Number]:
    """One that is in a branch, or that may be a size or an epsilon, stands lower."""
    text = reached.text
    for name, value in _values(reached, text.applied.__contains__):
        if (values := given_arrays.numeric(value)) is not None and not _is_a_setting(name, value, reached):
            spelled = name or (tuple(value) if isinstance(value, list) else value)
            is_a_step = (_is_for_data(values, name) or spelled in text.chained) and spelled not in text.in_branches
            standing = Standing.OPTION if is_a_step else Standing.INNER
            yield model_numbers.of_values(owner, standing, NumberUse.APPLIED, values)
    for sequence in sorted(sequence for sequence in text.sequences if len(set(sequence)) > 1):
        yield feature_order.of_items(owner, sequence, Standing.INNER)
    if "convert_image_dtype" in text.words:
        yield model_numbers.of_values(owner, Standing.OPTION, NumberUse.APPLIED, PIXELS)
        yield from explanation(np.array(PIXELS))
    for step in sorted(_library_steps(reached)):
        yield Number(owner, Standing.OPTION, NumberUse.APPLIED, step)


def _is_for_data(values: np.ndarray, name: str) -> bool:
    size = float(np.abs(values).max())
    if values.dtype.kind == "f":
        return _EPSILON < size < _MASK and size != 1
    return size == PIXELS or (size >= PIXELS // 2 and not name)


def _library_steps(reached: ReachedValues) -> set[str]:
    """Stock code is not read, so these go by their names."""
    steps = {f"{module}.{name}" for module, name in reached.text.dotted if name in _LIBRARY_STEPS}
    for value in reached.named.values():
        if isinstance(value, FunctionType) and value.__name__ in _LIBRARY_STEPS:
            steps.add(f"{value.__module__.rpartition('.')[2]}.{value.__name__}")
    return steps


def _tables(owner: str, reached: ReachedValues) -> Iterator[Number]:
    yield from untracked_variables.references(untracked_variables.tables_within(reached))
    for name, value in reached.given():
        if tokens := _in_order_of_ids(_vocabulary_of(name, value, reached)):
            yield Number(owner, Standing.INNER, NumberUse.TOKENS, f"ids={static_digests.of_tokens(tokens)}")


def _vocabulary_of(name: str, value: Any, reached: ReachedValues) -> Any:
    """A library's tokenizer has it in code that is not read. An alphabet may be one string."""
    kind = type(value)
    if kind is str:
        is_looked_into = name in reached.text.indexed or {(name, "index"), (name, "find")} & reached.text.dotted
        is_an_alphabet = len(set(value)) == len(value) and (is_looked_into or _OF_AN_ALPHABET.search(name))
        return dict(enumerate(value)) if is_an_alphabet else None
    if kind.__name__ == "Tokenizer" and kind.__module__ == "tokenizers":
        return value.get_vocab()
    if kind.__name__ == "SentencePieceProcessor" and kind.__module__ == "sentencepiece":
        return {at: value.id_to_piece(at) for at in range(value.get_piece_size())}
    return value.word_index if is_a(value, "Tokenizer") and hasattr(value, "word_index") else value


def _in_order_of_ids(value: Any) -> list[str]:
    """The tokens of a dict that gives them their ids, or the reverse."""
    if not isinstance(value, dict) or len(value) < 2:
        return []
    ids, tokens = zip(*list(value.items()), strict=True)
    if isinstance(ids[0], str):
        ids, tokens = tokens, ids
    are_ids = set(map(type, ids)) == {int} and len(set(ids)) == len(ids) > max(ids) - limits.RANK
    if not are_ids or set(map(type, tokens)) != {str}:
        return []
    return [token for _, token in sorted(zip(ids, tokens, strict=True))]


def _as_statistic(name: str, value: Any, reached: ReachedValues) -> np.ndarray | None:
    values = given_arrays.numeric(value)
    return values if values is not None and (values.dtype.kind == "f" or _is_an_operand(name, value, reached)) else None


def _is_an_operand(name: str, value: Any, reached: ReachedValues) -> bool:
    if not name and isinstance(value, list):  # such as a mean for each channel, and unlike a size or a reshape's
        return len(value) >= _CHANNELS and all(isinstance(item, int) and item >= 0 for item in value)
    return isinstance(name or value, int | str) and (name or value) in reached.text.operands


def explanations(reached: ReachedValues) -> Iterator[Number]:
    """All of them, with no owner, so that they only account for another model's."""
    for _, value in _values(reached):
        if (values := given_arrays.numeric(value)) is not None:
            yield from explanation(values)


def explanation(values: np.ndarray) -> list[Number]:
    return [model_numbers.of_values("", Standing.HELD, NumberUse.UNKNOWN, values), *model_numbers.of_elements(values)]


def fingerprint(reached: ReachedValues) -> list[Any]:
    """It changes when the code might trace to other numbers."""
    plain = [value for _, value in _values(reached) if isinstance(value, bool | str)]
    code = [id(value) for value in reached.named.values() if isinstance(value, FunctionType)]
    caches = [len(value) if isinstance(value, dict) else type(value) for value in reached.named.values()]
    return [*plain, *code, *caches, *numbers("", reached)]


def _values(reached: ReachedValues, is_wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[str, Any]]:
    """`is_wanted` takes a name or a literal."""
    for literal in sorted(filter(is_wanted, reached.text.literals), key=repr):
        yield "", list(literal) if isinstance(literal, tuple) else literal
    yield from ((name, value) for name, value in reached.given() if is_wanted(name))
