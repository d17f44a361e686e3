"""Variables whose values a graph has baked in as constants, so that a new value would not be the one that is served."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import prod

from bridge.core import dtypes
from bridge.core.errors import MismatchError
from bridge.core.lazy import np
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord, reading
from bridge.reads import views

_ADVICE = (
    "the graph computes with a constant that was made from its old value, and would go on doing so. "
    "Export the model again with the new value, and use that"
)


def refuse_changes(
    where: object,
    changes: Mapping[TensorRecord, Source],
    constants: Iterable[Source],
    used: Collection[TensorRecord],
    trainable: Collection[TensorRecord],
) -> None:
    """`changes` has each variable, with its old value, and its new one. `used` are those that the graph reads."""
    by_size: dict[int, list[Source]] = defaultdict(list)
    for constant in constants:
        if dtypes.is_inexact(constant.dtype):
            by_size[prod(constant.shape)].append(constant)
    problems = []
    for variable, new in changes.items():
        alike = by_size.get(prod(variable.shape))
        if not alike or variable.role is not None or not dtypes.is_inexact(variable.source.dtype):
            continue
        with reading(variable.name):
            is_baked = _is_baked(variable, alike, variable in used, variable in trainable)
            if is_baked and views.first_unlike([variable.source, new]) is not None:
                problems.append((variable.name, _ADVICE))
    if problems:
        raise MismatchError(f"{where} would not compute with some of the new values, so nothing was changed", problems)


def _is_baked(variable: TensorRecord, alike: list[Source], is_used: bool, is_trainable: bool) -> bool:
    """An unused weight may be in any constant of its size, changed. Zeros or a scalar can equal one by chance."""
    if not is_used and (is_trainable or prod(variable.shape) > 1):
        return True
    if is_used and prod(variable.shape) < 2:
        return False
    old = _flat(variable.source)
    if is_used and (old == old[0]).all():
        return False
    return any(np.array_equal(_flat(constant), old) for constant in alike)


def _flat(source: Source) -> np.ndarray:
    return source.read().view(dtypes.to_numpy(source.dtype)).reshape(-1)
