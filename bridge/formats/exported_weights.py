"""What the formats of models that were exported for inference have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from bridge.core import dtypes, limits, tree
from bridge.core.composites import PART_INFIX
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source
from bridge.core.tensor import Kind, Purpose, Role, TensorRecord


def looks_like_one(constant: Source) -> bool:
    """Whether a constant is a weight, and not a shape, a list of axes or a number in a formula."""
    if constant.dtype in ("int32", "int64", "bool", "string", dtypes.UNKNOWN):
        return prod(constant.shape) > limits.RANK
    return bool(constant.shape) and 0 not in constant.shape


def constant(name: str, source: Source, is_weight: bool) -> TensorRecord:
    """A target needs no place for one that is only a part of the program, such as a shape."""
    role = None if is_weight or looks_like_one(source) else Role(Purpose.BOOKKEEPING)
    return TensorRecord(name, source, tree.split(name), name, role=role)


def check_total(tensors: Sequence[TensorRecord], stored_bytes: int, where: object) -> None:
    """Many tensors can claim the same bytes, or repeat one value."""
    total = sum(prod(tensor.shape) * dtypes.ITEMSIZE[tensor.source.dtype] for tensor in tensors)
    most = max(limits.FREE_INDEX_BYTES, limits.INDEX_EXPANSION * stored_bytes)
    limits.check(total, most, "the size of its tensors", where)


def quantization_parts(weight: str, parts: Mapping[str, Source | float]) -> list[TensorRecord]:
    """A weight's scale and the like, under the names that tell whose they are."""
    tensors = []
    for part, value in parts.items():
        name = weight + PART_INFIX + part
        source = value if isinstance(value, Source) else InMemory(np.array(value, np.float64))
        kind = Kind.ARRAY if isinstance(value, Source) else Kind.SCALAR
        tensors.append(TensorRecord(name, source, tree.split(name), name, kind=kind, is_fixed=True))
    return tensors
