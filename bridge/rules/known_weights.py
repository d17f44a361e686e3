"""A weight as it is compared with those of another file: its name there, its shape and its identity."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.identity import NTH_LAYER, UNKNOWN_NAME, WeightIdentity
from bridge.core.regions import Shape
from bridge.core.tensor import Purpose

Key = TypeVar("Key", bound=Hashable)
_NUMBER = re.compile(r"_(\d{1,18})$")
_POSITION = re.compile(rf"{NTH_LAYER}\d+")


@dataclass(eq=False, slots=True)
class KnownWeight:
    """One weight of a checkpoint, or of the model that rules were drafted for."""

    name: str
    shape: Shape
    identity: WeightIdentity
    has_only_a_name: bool = False

    @property
    def is_in_a_model(self) -> bool:
        return bool(self.identity.layers or self.identity.keys)

    @property
    def is_only_numbered(self) -> bool:
        """As a `.keras` file has a custom layer's own weights."""
        return self.identity.variable.endswith(UNKNOWN_NAME)

    @property
    def scope(self) -> str:
        """The layers that it is in, by their own names."""
        return self.identity.variable.rpartition("/")[0]


Pair = tuple[KnownWeight, KnownWeight]


def weights_of(checkpoint: CheckpointRecord) -> list[KnownWeight]:
    """Where a file has nothing but names, any tensor may be a weight. In a graph of objects, a name is a path too."""
    if any(tensor.identity for tensor in checkpoint.tensors):
        return [KnownWeight(t.name, t.shape, t.identity) for t in checkpoint.tensors if t.identity]
    weights = []
    for tensor in checkpoint.tensors:
        stored_as = tensor.key if tensor.role else tensor.name
        path = tensor.name if checkpoint.native is not None and tensor.role is None else ""
        identity = WeightIdentity(variable=stored_as.removesuffix(":0"), path=path)
        weights.append(KnownWeight(tensor.name, tensor.shape, identity, has_only_a_name=True))
    return weights


def sole_optimizer(checkpoint: CheckpointRecord) -> str:
    """What the optimizer that has all the slots is called, or "" if there is none or several."""
    names = {tensor.role.optimizer for tensor in checkpoint.tensors if tensor.role and tensor.role.slot}
    if not names:  # plain SGD has only its scalars
        scalars = [tensor.name for tensor in checkpoint.tensors if tensor.is_for(Purpose.OPTIMIZER)]
        names = {name.rpartition("/")[0].removesuffix("/_variables") for name in scalars}
    return names.pop() if len(names) == 1 else ""


def are_other_roots(optimizer: str, other: str) -> bool:
    """Whether two sole optimizers have different names, and neither is a wrapper of the other."""
    is_nested = f"{optimizer}/".startswith(f"{other}/") or f"{other}/".startswith(f"{optimizer}/")
    return bool(optimizer and other) and not is_nested


def stem(name: str) -> str:
    return _NUMBER.sub("", name)


def without_numbers(name: str, automatic: Collection[str]) -> str:
    """What is left of a name in any process: `dense_3/kernel` is `dense/kernel`, and `block_3/kernel` stays."""
    parts = [stem(part) if stem(part) in automatic else part for part in name.split("/")]
    return "/".join(parts)


def with_a_plain_kernel(name: str) -> str:
    """Keras 3 calls a depthwise convolution's `depthwise_kernel` its `kernel`."""
    return re.sub(r"\bdepthwise_kernel$", "kernel", name)


def without_positions(place: str) -> str:
    """A path or a key, less the numbers of its layers."""
    return _POSITION.sub(NTH_LAYER, place)


def numbers_in(weight: KnownWeight) -> list[int]:
    """The number in each part of its name, innermost first. `dense` has 0, and `dense_2` has 2."""
    numbers = map(_NUMBER.search, reversed(weight.identity.variable.split("/")))
    return [int(found[1]) if found else 0 for found in numbers]


def grouped(weights: Iterable[KnownWeight], key_of: Callable[[KnownWeight], Key]) -> dict[Key, list[KnownWeight]]:
    groups = defaultdict(list)
    for weight in weights:
        groups[key_of(weight)].append(weight)
    return dict(groups)


def shapes_of(weights: Iterable[KnownWeight]) -> list[Shape]:
    return sorted(weight.shape for weight in weights)


def have_one_name(ours: KnownWeight, theirs: KnownWeight) -> bool:
    """To the last number."""
    are_named = ours.identity.is_named and theirs.identity.is_named
    return are_named and ours.identity.variable == theirs.identity.variable
