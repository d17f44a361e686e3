"""Which tensors are optimizer slots, and of which weights: a file may say, and a tree of slots shows by its shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.optimizer_names import (
    AVERAGE,
    FOLLOWS,
    SLOT_ENDING,
    TREE_SLOTS,
    USUAL_ROOTS,
    Follows,
    is_optimizer_name,
)
from bridge.core.tensor import Purpose, TensorRecord


class SlotTree(NamedTuple):
    """The slot of the weight `root/a/b` is `prefix/a/b`. With a prefix such as `*/adam_m`, it is `a/b/adam_m`."""

    prefix: str
    root: str

    @property
    def is_suffix(self) -> bool:
        return self.prefix.startswith("*")

    @property
    def owner(self) -> str:
        """The optimizer, or the part of one, that it is in."""
        return "" if self.is_suffix else self.prefix.rpartition("/")[0]

    @property
    def slot(self) -> str:
        return self.prefix.rpartition("/")[2].removeprefix("*_slot_")

    @property
    def follows(self) -> Follows:
        is_in_chain = self.owner.rpartition("/")[2].isdigit()  # where Optax's ema averages updates
        if AVERAGE.fullmatch(self.slot) and not is_in_chain:
            return Follows.WEIGHT
        return FOLLOWS.get(self.slot, Follows.UNKNOWN)

    def name_for(self, weight: str) -> str:
        rest = weight.removeprefix(self.root + "/") if self.root else weight
        return rest + self.prefix[1:] if self.is_suffix else f"{self.prefix}/{rest}"

    def weight_of(self, name: str) -> str | None:
        if self.is_suffix and name.endswith(self.prefix[1:]):
            return under(self.root, name.removesuffix(self.prefix[1:]))
        if name.startswith(self.prefix + "/"):
            return under(self.root, name.removeprefix(self.prefix + "/"))
        return None


class Slot(NamedTuple):
    tree: SlotTree
    variable: str


def under(root: str, name: str) -> str:
    return f"{root}/{name}" if root else name


def is_optimizer_state(tensor: TensorRecord) -> bool:
    """Outside TF's files it goes by the usual names."""
    return tensor.is_for(Purpose.SLOT, Purpose.OPTIMIZER) or is_optimizer_name(tensor.name)


def find(
    checkpoint: CheckpointRecord, declared: Sequence[SlotTree] = (), tree_slots: Collection[str] = TREE_SLOTS
) -> dict[TensorRecord, Slot]:
    found: dict[TensorRecord, Slot] = {}
    likely: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    for tensor in checkpoint.tensors:
        name, role = tensor.name, tensor.role
        if slot := next((Slot(tree, weight) for tree in declared if (weight := tree.weight_of(name))), None):
            found[tensor] = slot
        elif role and role.purpose is Purpose.SLOT:
            prefix = under(role.optimizer, role.slot)
            rest = name.removeprefix(prefix + "/")
            root = role.variable.removesuffix(rest).rstrip("/") if role.variable.endswith(rest) else ""
            found[tensor] = Slot(SlotTree(prefix, root), role.variable)
        elif suffix := SLOT_ENDING.search(name):
            weight = name[: suffix.start()]
            # Adafactor's rows and columns have shapes of their own, and cannot follow a weight's steps.
            if (
                weight in checkpoint.by_name
                and checkpoint[weight].shape == tensor.shape
                and suffix[2] not in ("vr", "vc")
            ):
                found[tensor] = Slot(SlotTree(f"*{suffix[0]}", ""), weight)
        else:
            parts = name.split("/")
            for at, part in enumerate(parts[1:-1], 1):
                if part in tree_slots and (parts[at - 1].isdigit() or is_optimizer_state(tensor)):
                    likely["/".join(parts[: at + 1])]["/".join(parts[at + 1 :])] = tensor
                    break
    taken = {tensor for members in likely.values() for tensor in members.values()} | found.keys()
    weights = {tensor.name: tensor for tensor in checkpoint.tensors if tensor not in taken}
    for prefix, members in likely.items():
        if (found_root := root_of(prefix, members, weights)) is not None:
            tree = SlotTree(prefix, found_root)
            found |= {tensor: Slot(tree, under(found_root, rest)) for rest, tensor in members.items()}
    return found


def root_of(prefix: str, members: Mapping[str, TensorRecord], weights: Mapping[str, TensorRecord]) -> str | None:
    """The subtree of weights that has every slot's name and shape. Of several, the one nearest the optimizer."""
    first = next(iter(members))
    roots = [name.removesuffix(first).rstrip("/") for name in weights if f"/{name}".endswith(f"/{first}")]

    def fits(root: str) -> bool:
        pairs = ((weights.get(under(root, rest)), slot) for rest, slot in members.items())
        return all(weight is not None and weight.shape == slot.shape for weight, slot in pairs)

    def rank(root: str) -> tuple[int, bool]:
        parts = root.split("/")
        shared = next((n for n, (a, b) in enumerate(zip(parts, prefix.split("/"), strict=False)) if a != b), len(parts))
        return shared, any(part in USUAL_ROOTS for part in parts[shared : shared + 1])

    ranked = sorted(filter(fits, roots), key=rank, reverse=True)
    return ranked[0] if ranked and not (ranked[1:] and rank(ranked[0]) == rank(ranked[1])) else None
