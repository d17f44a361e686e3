"""The weights under each place in a checkpoint, such as one of its models or a tower of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from bridge.core import dtypes
from bridge.core.tensor import TensorRecord


class WeightsByPlace:
    """A place leads its weights' keys or names. The empty one has them all."""

    def __init__(self, tensors: Iterable[TensorRecord]) -> None:
        self.under: dict[str, set[TensorRecord]] = defaultdict(set)
        for tensor in tensors:
            if tensor.role is None and dtypes.is_inexact(tensor.source.dtype):
                in_its_model = f"{tensor.identity.model}/" if tensor.identity else ""  # a flat file has other keys
                for steps in (name.split("/") for name in (tensor.key, tensor.name, in_its_model)):
                    for depth in range(len(steps)):
                        self.under["/".join(steps[:depth])].add(tensor)

    def around(self, place: str) -> str:
        """The nearest one above it that has some."""
        while place := place.rpartition("/")[0]:
            if self.under.get(place):
                break
        return place
