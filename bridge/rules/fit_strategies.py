"""The ways to find the tensors that may be a target's leaf. Each takes the leaves that those before it left open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import filterfalse

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.identity import WeightIdentity
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.reads import views
from bridge.rules import weight_pairs
from bridge.rules.known_weights import KnownWeight, are_other_roots, sole_optimizer, weights_of

_SEED = "seed_generator_state"


class Candidates:
    """`found` has the tensors that each leaf may be: one, if it is settled."""

    def __init__(self, source: CheckpointRecord, target: CheckpointRecord) -> None:
        self.source = source
        self.target = target
        self.found: dict[TensorRecord, list[TensorRecord]] = {leaf: [] for leaf in target.tensors}
        self.copies: set[TensorRecord] = set()  # of a shared weight that the source holds more than once
        self.doubted: set[TensorRecord] = set()  # leaves whose candidates have only automatic names to go by
        self.identified: set[TensorRecord] = set()  # tensors whose leaves are known, whatever they are called
        self.is_by_order = target.keeps_leaf_order and has_only_order(source)
        self.moved_optimizer = ""  # the source's, if the target has the same one under another root
        self._own_root = f"{sole_optimizer(target)}/"
        strategies = (_by_order,) if self.is_by_order else _STRATEGIES
        for strategy in strategies:
            strategy(self)
        self.found |= {leaf: [] for leaf in self.found if is_a_spare_copy(leaf)}

    def open_leaves(self) -> list[TensorRecord]:
        return [leaf for leaf, tensors in self.found.items() if not tensors]

    def moved(self, name: str) -> str:
        """What the source would call one of the target's names."""
        if self.moved_optimizer and name.startswith(self._own_root):
            return f"{self.moved_optimizer}/{name.removeprefix(self._own_root)}"
        return name

    def is_spared(self, leaf: TensorRecord) -> bool:
        """Under its own name, or under the one that the source would have for it."""
        name = self.moved(leaf.name)
        weight = self.target.by_name.get(leaf.role.variable) if leaf.role else None
        if weight is not None and self.found.get(weight) and name.endswith(f"/{weight.name}"):
            name = name.removesuffix(weight.name) + self.found[weight][0].name
        return self.source.spares(leaf) or self.source.spares(replace(leaf, name=name))

    def claimed(self) -> set[TensorRecord]:
        return self.copies.union(*self.found.values())


def is_a_spare_copy(tensor: TensorRecord) -> bool:
    """Of a variable in an export. Each export numbers those in another order, and its writer fills them in."""
    return tensor.is_for(Purpose.BOOKKEEPING) and tensor.key.startswith("_all_variables/")


def has_only_order(source: CheckpointRecord) -> bool:
    """Whether its leaves are only numbered, as they are until a rule names them."""
    identities = (tensor.identity for tensor in source.tensors)
    return len(source) > 0 and all(i is not None and i == WeightIdentity(order=i.order) for i in identities)


def _by_order(candidates: Candidates) -> None:
    """Such a file holds no strings, so a target's have no number."""
    numbered = {tensor.identity.order: tensor for tensor in candidates.source.tensors if tensor.identity}
    leaves = [leaf for leaf in candidates.target.tensors if leaf.source.dtype != "string"]
    candidates.found = {leaf: [numbered[n]] if n in numbered else [] for n, leaf in enumerate(leaves)}


def _by_identity(candidates: Candidates) -> None:
    source, target = candidates.source, candidates.target
    ours = [tensor.identity for tensor in source.tensors if tensor.identity]
    theirs = [leaf.identity for leaf in target.tensors if leaf.identity]
    if not (ours and theirs) and not any(identity.is_drafted for identity in ours):
        return
    paired = weight_pairs.paired(weights_of(target), weights_of(source))
    for leaf, tensor in paired.pairs:
        if leaf.name in source.by_name or not _is_new_layer(leaf, tensor):
            candidates.found[target.by_name[leaf.name]].append(source.by_name[tensor.name])
    for record, tensors in candidates.found.items():
        candidates.identified.update(tensors)
        if len(tensors) > 1 and views.first_unlike([tensor.source for tensor in tensors]) is None:
            candidates.copies.update(tensors[1:])
            del tensors[1:]
        namesake = source.by_name.get(record.name)
        if tensors and namesake and namesake.origin and not namesake.identity and namesake not in tensors:
            tensors.append(namesake)  # a rule of the user's made it for this leaf
    if paired.pairs and are_other_roots(sole_optimizer(source), sole_optimizer(target)):
        candidates.moved_optimizer = sole_optimizer(source)
    for leaf, tensor in paired.doubts:
        candidates.found[target.by_name[leaf.name]].append(source.by_name[tensor.name])
        candidates.doubted.add(target.by_name[leaf.name])


def _is_new_layer(leaf: KnownWeight, tensor: KnownWeight) -> bool:
    """One of another size and name in the same place, such as a new head."""
    are_named = leaf.identity.is_named and tensor.identity.is_named
    return leaf.shape != tensor.shape and are_named and not tensor.identity.is_drafted


def _by_names(candidates: Candidates) -> None:
    for leaf in candidates.open_leaves():
        others = [name for name in (leaf.key, *leaf.aliases) if name and not candidates.target.is_list_position(name)]
        if leaf.role and leaf.is_for(Purpose.SLOT):
            if _has_another_name(candidates, leaf.role):
                continue
            others = [name for name in others if f"/{leaf.role.slot}/" in name]
        named = _called(candidates.source, leaf, [leaf.name, *others])
        candidates.found[leaf] = [tensor for tensor in named if not _is_anothers(candidates, leaf, tensor)]


def _has_another_name(candidates: Candidates, slot: Role) -> bool:
    """Whether the source calls a slot's weight otherwise, so that the slot's name would mislead."""
    weight = candidates.target.by_name.get(slot.variable)
    tensors = candidates.found[weight] if weight else []
    return any(tensor in candidates.identified and tensor.name != slot.variable for tensor in tensors)


def _is_anothers(candidates: Candidates, leaf: TensorRecord, tensor: TensorRecord) -> bool:
    """Whether the tensor, or the weight whose slot it is, is known to be another leaf."""
    if tensor in candidates.identified:
        return leaf.identity is not None
    weight = candidates.source.by_name.get(tensor.role.variable) if tensor.role else None
    own = candidates.target.by_name.get(leaf.role.variable) if leaf.role else None
    return weight in candidates.identified and own is not None and weight not in candidates.found[own]


def _by_list_positions(candidates: Candidates) -> None:
    """Positions in an optimizer's lists shift with frozen layers, EMA and schedules, so they are a last resort."""
    claimed = candidates.claimed()
    for leaf in candidates.open_leaves():
        if not leaf.is_for(Purpose.SLOT):
            named = _called(candidates.source, leaf, [leaf.name, leaf.key, *leaf.aliases])
            candidates.found[leaf] = [t for t in named if t not in claimed and not t.is_for(Purpose.SLOT)]


def _slots_by_their_weights(candidates: Candidates) -> None:
    claimed = candidates.claimed()
    slots = defaultdict(list)
    for tensor in candidates.source.tensors:
        if tensor.role and tensor.is_for(Purpose.SLOT) and tensor not in claimed:
            slots[tensor.role.slot, tensor.role.variable].append(tensor)
    for leaf in candidates.open_leaves():
        if leaf.role is None or leaf.role.variable not in candidates.target.by_name:
            continue
        optimizers = _optimizers_of(leaf) | {"optimizer", candidates.moved_optimizer}
        for weight in candidates.found[candidates.target.by_name[leaf.role.variable]]:
            of_weight = slots.get((leaf.role.slot, weight.name), [])
            candidates.found[leaf] += [slot for slot in of_weight if optimizers & _optimizers_of(slot)]


def _scalars_of_a_moved_optimizer(candidates: Candidates) -> None:
    """If none of its slots is the target's, it trained other weights."""
    slots = [tensors for leaf, tensors in candidates.found.items() if leaf.is_for(Purpose.SLOT)]
    if not candidates.moved_optimizer or (slots and not any(slots)):
        return
    for leaf in candidates.open_leaves():
        if leaf.is_for(Purpose.OPTIMIZER):
            names = filterfalse(candidates.target.is_list_position, (leaf.name, *leaf.aliases))
            named = _called(candidates.source, leaf, [candidates.moved(name) for name in names])
            candidates.found[leaf] = [tensor for tensor in named if not tensor.is_for(Purpose.SLOT)]


def _optimizers_of(slot: TensorRecord) -> set[str]:
    """All that its optimizer is called."""
    assert slot.role is not None
    marker = f"/{slot.role.slot}/"
    return {slot.role.optimizer, *(alias.partition(marker)[0] for alias in slot.aliases if marker in alias)}


def _copies_in_wrappers(candidates: Candidates) -> None:
    """A Keras file has the kernel of a layer in a SpectralNormalization once more, as that wrapper's own."""
    claimed = candidates.claimed()
    for tensor in claimed:
        layer, _, leaf = tensor.name.rpartition("/")
        wrapper = layer.rpartition("/")[0]
        copy = candidates.source.by_name.get(f"{wrapper}/{leaf}")
        is_spare = copy not in claimed and f"{wrapper}/vector_u" in candidates.source.by_name
        if copy and is_spare and views.first_unlike([tensor.source, copy.source]) is None:
            candidates.copies.add(copy)


def _called(source: CheckpointRecord, leaf: TensorRecord, names: Iterable[str]) -> list[TensorRecord]:
    if source.native is None and leaf.name in source.by_name and not leaf.aliases:
        return [source[leaf.name]]  # a tree has one name for each leaf; its keys are only where a file put them
    for suffix in ("", "/value"):  # a boxed variable may be saved one level down
        found = [tensor for name in names for tensor in source.candidates(name + suffix)]
        if leaf.name.endswith(_SEED) or (leaf.is_for(Purpose.BOOKKEEPING) and leaf.key.startswith("variables/")):
            # An export lists its variables in no fixed order, and each process numbers its seeds anew.
            seeds = [tensor for tensor in found if not tensor.identity]
            found = sorted(seeds, key=lambda tensor: tensor.key != leaf.key)[:1]
        if found:
            return list(dict.fromkeys(found))
    return []


_STRATEGIES = (
    _by_identity,
    _by_names,
    _by_list_positions,
    _slots_by_their_weights,
    _scalars_of_a_moved_optimizer,
    _copies_in_wrappers,
)
