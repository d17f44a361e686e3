"""Which tensors are optimizer slots, and of which weights: TF's files say, and an Optax state shows by its shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import Purpose, TensorRecord

OPTAX_SLOTS = frozenset({"mu", "nu", "nu_max", "trace", "sum_of_squares", "ema", "e_g", "e_x", "acc_grads"})
_OPTIMIZER_KEYS = frozenset({"opt_state", "optimizer_state", "param_states"})
_USUAL_ROOTS = ("params", "model")


class Follows(Enum):
    """What a slot accumulates, which says how it changes when its weight does."""

    WEIGHT = auto()
    GRADIENT = auto()
    SQUARED_GRADIENT = auto()
    UNKNOWN = auto()


_FOLLOWS = {
    "average": Follows.WEIGHT,
    **dict.fromkeys(["m", "mu", "momentum", "trace", "mg", "average_gradient", "acc_grads"], Follows.GRADIENT),
    **dict.fromkeys(
        ["v", "nu", "vhat", "nu_max", "velocity", "rms", "accumulator", "sum_of_squares", "e_g"],
        Follows.SQUARED_GRADIENT,
    ),
}


class SlotTree(NamedTuple):
    """The slot of the weight `root/a/b` is `prefix/a/b`."""

    prefix: str
    root: str

    @property
    def follows(self) -> Follows:
        return _FOLLOWS.get(self.prefix.rpartition("/")[2], Follows.UNKNOWN)


class Slot(NamedTuple):
    tree: SlotTree
    variable: str


def under(root: str, name: str) -> str:
    return f"{root}/{name}" if root else name


def is_optimizer_state(tensor: TensorRecord) -> bool:
    """Outside TF's files it goes by the usual names. T5X keeps its weights under `optimizer/target`."""
    parts = tensor.name.split("/")
    if tensor.is_for(Purpose.SLOT, Purpose.OPTIMIZER) or not _OPTIMIZER_KEYS.isdisjoint(parts):
        return True
    return parts[0] == "optimizer" and {"target", "model", "_trainable_variables"}.isdisjoint(parts[1:2])


def find(checkpoint: CheckpointRecord, declared: Sequence[SlotTree] = ()) -> dict[TensorRecord, Slot]:
    found: dict[TensorRecord, Slot] = {}
    likely: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    for tensor in checkpoint.tensors:
        name, role = tensor.name, tensor.role
        if tree := next((tree for tree in declared if name.startswith(tree.prefix + "/")), None):
            found[tensor] = Slot(tree, under(tree.root, name[len(tree.prefix) + 1 :]))
        elif role and role.purpose is Purpose.SLOT:
            prefix = under(role.optimizer, role.slot)
            rest = name.removeprefix(prefix + "/")
            root = role.variable.removesuffix(rest).rstrip("/") if role.variable.endswith(rest) else ""
            found[tensor] = Slot(SlotTree(prefix, root), role.variable)
        else:
            parts = name.split("/")
            for at, part in enumerate(parts[1:-1], 1):
                if part in OPTAX_SLOTS and (parts[at - 1].isdigit() or is_optimizer_state(tensor)):
                    likely["/".join(parts[: at + 1])]["/".join(parts[at + 1 :])] = tensor
                    break
    taken = {tensor for members in likely.values() for tensor in members.values()} | found.keys()
    weights = {tensor.name: tensor for tensor in checkpoint.tensors if tensor not in taken}
    for prefix, members in likely.items():
        if (found_root := _root_of(prefix, members, weights)) is not None:
            tree = SlotTree(prefix, found_root)
            found |= {tensor: Slot(tree, under(found_root, rest)) for rest, tensor in members.items()}
    return found


def _root_of(prefix: str, members: dict[str, TensorRecord], weights: dict[str, TensorRecord]) -> str | None:
    """The subtree of weights that has every slot's name and shape. Of several, the one nearest the optimizer."""
    first = next(iter(members))
    roots = [name.removesuffix(first).rstrip("/") for name in weights if f"/{name}".endswith(f"/{first}")]

    def fits(root: str) -> bool:
        pairs = ((weights.get(under(root, rest)), slot) for rest, slot in members.items())
        return all(weight is not None and weight.shape == slot.shape for weight, slot in pairs)

    def rank(root: str) -> tuple[int, bool]:
        parts = root.split("/")
        shared = next((n for n, (a, b) in enumerate(zip(parts, prefix.split("/"), strict=False)) if a != b), len(parts))
        return shared, any(part in _USUAL_ROOTS for part in parts[shared : shared + 1])

    ranked = sorted(filter(fits, roots), key=rank, reverse=True)
    return ranked[0] if ranked and not (ranked[1:] and rank(ranked[0]) == rank(ranked[1])) else None
