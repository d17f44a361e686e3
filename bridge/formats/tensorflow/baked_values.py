"""Variables whose values a graph has baked in as constants, so that a new value would not be the one that is served."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from bridge.core import dtypes, limits
from bridge.core.errors import MismatchError
from bridge.core.lazy import np
from bridge.core.sources import Abstract, Source
from bridge.core.tensor import TensorRecord, reading
from bridge.formats.tensorflow import stablehlo
from bridge.reads import views

_ADVICE = (
    "the graph computes with a constant that seems to be made from its old value, and would go on doing so. "
    "Export the model again with the new value, and use that. If it does not serve this weight in any form, "
    "exclude it and pass partial=True"
)
_NOT_COMPILED_IN = (
    "the template's compiled call does not have these values. Export the model again with them. If the template is "
    "meant to do without, say so with exclude={name!r}"
)
_SAMPLED_ROWS = 8
_PARALLEL, _LEAST_WIDTH = 1 - 1e-4, 4  # a cosine that bfloat16 keeps. Narrower rows reach it by chance
_COUNTER = re.compile(
    r"(^|/)(((global|train)_)?step|count|variable(_[0-9]+)?|[0-9]+)($|/)"
    r"|(\b|_)(epochs?|iter|iterations?|counter|(step|update)_count|seen|seed|version)(\b|_)"
)
_STATISTICS = ("-mean", "-variance", "-bin_boundaries")


class GraphUses(NamedTuple):
    """What some functions of a model compute with."""

    constants: Sequence[Source]
    read: Collection[TensorRecord]  # the variables
    trainable: Collection[TensorRecord]  # of all the model's, read or not
    compiled_calls: Sequence[bytes] = ()  # which hold their own constants' bytes as they are
    copied: Collection[TensorRecord] = ()  # variables that are known to be baked in


def refuse_changes(where: object, changes: Mapping[TensorRecord, Source], uses: GraphUses) -> None:
    """`changes` has each variable, with its old value, and its new one."""
    constants = [*uses.constants, *(constant for call in uses.compiled_calls for constant in stablehlo.arrays(call))]
    by_size: dict[int, list[Source]] = defaultdict(list)
    for constant in constants:
        if dtypes.is_inexact(constant.dtype):
            by_size[prod(constant.shape)].append(constant)
    widths = {variable.shape[1] for variable in changes if len(variable.shape) == 2}
    as_wide = [constant for constant in constants if widths.intersection(constant.shape)]
    rows = [sample for constant in as_wide for sample in _some_rows(constant)]

    def has_a_constant(variable: TensorRecord) -> bool:
        if variable.role is not None or not variable.nbytes:
            return False
        if not dtypes.is_inexact(variable.source.dtype):
            return _is_a_baked_size(variable, uses)
        is_whole = _is_constant(variable, by_size.get(prod(variable.shape), []), uses)
        return is_whole or _is_in_a_call(variable, uses) or _made_the_rows(variable, rows, uses)

    problems = []
    for variable, new in changes.items():
        with reading(variable.name):
            is_baked = variable in uses.copied or has_a_constant(variable)
            if is_baked and views.first_unlike([variable.source, new]) is not None:
                problems.append((variable.name, _ADVICE))
    if problems:
        raise MismatchError(f"{where} would not compute with some of the new values, so nothing was changed", problems)


def require_compiled_in(where: object, static: Sequence[TensorRecord], uses: GraphUses) -> None:
    """A call that JAX compiled does not show its statistics, but it has their bytes if they are the source's."""
    problems = []
    for tensor in sorted(static, key=lambda tensor: tensor.name):
        if uses.compiled_calls and tensor.name.endswith(_STATISTICS) and not isinstance(tensor.source, Abstract):
            values = _flat(tensor.source).astype(np.float32)
            alike = [_flat(constant) for constant in uses.constants if prod(constant.shape) == values.size]
            stored = (values[:1] if (values == values[:1]).all() else values).tobytes()
            if not any(stored in held for held in (*uses.compiled_calls, *map(bytes, alike))):
                problems.append((tensor.name, _NOT_COMPILED_IN.format(name=tensor.name)))
    if problems:
        raise MismatchError(f"{where} would not compute with the source's statistics, so nothing was written", problems)


def is_a_copy(constant: Source, variable: Source) -> bool:
    """In any precision. A compiled call stores values that are all the same as one."""
    if prod(constant.shape) not in (1, prod(variable.shape)):
        return False
    copy = _flat(constant)
    return bool((copy.view(f"u{copy.itemsize}") == _flat(variable).astype(copy.dtype).view(f"u{copy.itemsize}")).all())


def _is_in_a_call(variable: TensorRecord, uses: GraphUses) -> bool:
    """As a part of a larger constant."""
    roomy = [call for call in uses.compiled_calls if len(call) > variable.nbytes]
    if not roomy:
        return False
    old = _flat(variable.source)
    return not (old == old[:1]).all() and any(old.tobytes() in call for call in roomy)


def _is_constant(variable: TensorRecord, alike: Sequence[Source], uses: GraphUses) -> bool:
    """An unused weight may be in any constant of its size, changed. Zeros or a scalar can equal one by chance."""
    if not alike:
        return False
    is_used = variable in uses.read
    if not is_used and (variable in uses.trainable or prod(variable.shape) > 1):
        return True
    if is_used and prod(variable.shape) < 2:
        return False
    old = _flat(variable.source)
    if is_used and (old == old[0]).all():
        return False
    return _has_a_copy(old, alike)


def _is_a_baked_size(variable: TensorRecord, uses: GraphUses) -> bool:
    """Such as a period or a window. Any graph has a 0 and a 1, and a counter may equal one of its sizes by chance."""
    if variable in uses.read or not _are_few_integers(variable.source) or _COUNTER.search(variable.name.lower()):
        return False
    integers = {value for constant in filter(_are_few_integers, uses.constants) for value in _flat(constant).tolist()}
    old = set(_flat(variable.source).tolist()) - {0, 1}
    return bool(old) and (old <= integers or bool(uses.compiled_calls))  # which has its sizes in its types


def _are_few_integers(source: Source) -> bool:
    return source.dtype in ("int32", "int64") and prod(source.shape) <= limits.RANK


def _some_rows(constant: Source) -> list[np.ndarray]:
    """Of a matrix, and of its transpose."""
    if len(constant.shape) != 2 or not dtypes.is_inexact(constant.dtype) or 0 in constant.shape:
        return []
    values = _flat(constant).reshape(constant.shape)
    samples = [_directions(each[:: max(1, len(each) // _SAMPLED_ROWS)]) for each in (values, values.T)]
    return [rows for rows in samples if rows.shape[1] >= _LEAST_WIDTH and (rows != rows[:1]).any()]


def _made_the_rows(table: TensorRecord, samples: Sequence[np.ndarray], uses: GraphUses) -> bool:
    """Of some constant, which may have scaled them and left others out. An unread kernel may have worked them out."""
    alike = [sample for sample in samples if table.shape[1:] == sample.shape[1:]]
    is_unread = table in uses.trainable and table not in uses.read
    if is_unread and any(len(np.unique(sample[0])) > 2 for sample in alike):  # positions start with 0s and 1s
        return True
    rows = _directions(_flat(table.source).reshape(table.shape)) if alike else np.empty((0, 0))
    return any(((sample @ rows.T).max(axis=1, initial=0) > _PARALLEL).all() for sample in alike)


def _directions(rows: np.ndarray) -> np.ndarray:
    """Without any row of zeros."""
    numbers = rows.real.astype(np.float32)
    lengths = np.linalg.norm(numbers, axis=1)
    return np.asarray(numbers[lengths > 0] / lengths[lengths > 0, None])


def _has_a_copy(values: np.ndarray, constants: Sequence[Source]) -> bool:
    """One may be transposed, or of another precision."""
    for copy in map(_flat, constants):
        cast = values.astype(copy.dtype)
        if cast.max() == copy.max() and np.array_equal(np.sort(cast), np.sort(copy)):  # the first spares most sorts
            return True
    return False


def _flat(source: Source) -> np.ndarray:
    return source.read().view(dtypes.to_numpy(source.dtype)).reshape(-1)
