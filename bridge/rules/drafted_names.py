"""The way into and out of rules' own names: a file's weights get those of the draft, and the results get identities."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

from bridge.core import log, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import RuleError, counted, some, table
from bridge.core.identity import ListOrder, WeightIdentity
from bridge.core.static_state import PREFIX, is_static
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.keras_model import static_digests
from bridge.keras_model.model_numbers import family_of
from bridge.reads import views
from bridge.rules import weight_pairs
from bridge.rules.known_weights import Pair, are_other_roots, sole_optimizer, weights_of
from bridge.rules.model_table import ModelTable
from bridge.rules.slot_trees import under


def as_drafted(
    checkpoint: CheckpointRecord, model: ModelTable, is_left_behind: Callable[[str], bool]
) -> CheckpointRecord:
    """The checkpoint, with each weight and its slots under the name that the weight had when the rules were drafted."""
    if model.needs_names and any(t.identity and _is_numbered(t.identity) for t in checkpoint.tensors):
        raise RuleError(
            f"{checkpoint.path} records no names, and by its layers' positions these rules would swap some. "
            "Draft them again: rules that are drafted now follow positions"
        )
    if not model.weights:
        return checkpoint
    found = weight_pairs.paired(model.weights, weights_of(checkpoint))
    _refuse_doubts([pair for pair in found.doubts if not is_left_behind(pair[0].name)], checkpoint)
    checkpoint = _with_training_state_as_drafted(checkpoint, model)
    static_names = _of_renumbered_layers(checkpoint, model.static)
    if not static_names and all(drafted.name == stored.name for drafted, stored in found.pairs):
        return checkpoint
    stored_as: dict[str, list[TensorRecord]] = defaultdict(list)
    for drafted, stored in found.pairs:
        stored_as[drafted.name].append(checkpoint.by_name[stored.name])
    log.debug(f"the rules find {counted(len(stored_as), 'weight')} in {checkpoint.path} by identity")
    new_names: dict[str, list[str]] = defaultdict(list)
    for name, (first, *copies) in stored_as.items():
        if copies and views.first_unlike([tensor.source for tensor in (first, *copies)]) is not None:
            raise RuleError(
                f"{name} was one shared weight when the rules were drafted, but in {checkpoint.path}, "
                f"{first.name} and {copies[0].name} differ. Draft the rules from the model that saved this file"
            )
        new_names[first.name].append(name)
        for copy in copies:
            new_names.setdefault(copy.name, [])
    drafted_names = {weight.name for weight in model.weights}
    others = static_names | _with_their_layers(checkpoint, new_names, drafted_names)
    return _renamed(checkpoint, new_names | others, drafted_names)


def refuse_other_names(checkpoint: CheckpointRecord, model: ModelTable) -> None:
    """Rules that are given to a draft are kept as they are, so their names must mean there what they meant."""
    found = weight_pairs.paired(model.weights, weights_of(checkpoint))
    for drafted, stored in (*found.pairs, *found.doubts):
        if drafted.name != stored.name:
            raise RuleError(
                f"the given rules were drafted where {stored.name} of {checkpoint.path} was called {drafted.name}. "
                "They apply as they are, but to add to them, draft from the model that they were drafted from"
            )


def give_identities(checkpoint: CheckpointRecord, model: ModelTable) -> None:
    """So that what the rules made is found in any file of the target's model, whose metrics keep their values."""
    if model.weights:
        digested = (tensor.name.replace(PREFIX, "") for tensor in static_digests.as_tensors(model.static))
        is_adapted = partial(_is_adapted, {family_of(name) for name in digested if name not in checkpoint.by_name})
        checkpoint.target_only = (*checkpoint.target_only, _is_metric, is_adapted)
    identities = {weight.name: weight.identity for weight in model.weights}
    for tensor in checkpoint.tensors:
        if tensor.name in identities:
            tensor.identity = identities[tensor.name]
        elif model.optimizer and tensor.role is None and tensor.name.startswith(f"{model.optimizer}/"):
            slot, _, weight = tensor.name.removeprefix(f"{model.optimizer}/").partition("/")
            is_slot = weight in identities and weight in checkpoint.by_name and checkpoint[weight].shape == tensor.shape
            tensor.role = Role(Purpose.SLOT, model.optimizer, slot, weight) if is_slot else Role(Purpose.OPTIMIZER)
        elif model.needs_names and tensor.role is None and tensor.identity is None:
            tensor.identity = WeightIdentity(variable=tensor.name)


def _is_adapted(families: Container[str], tensor: TensorRecord) -> bool:
    """A statistic that the rules leave alone, however its layer is numbered. Its digest is still compared."""
    return static_digests.may_be_adapted(tensor) and family_of(tensor.name) in families


def _is_metric(tensor: TensorRecord) -> bool:
    """Or the count of a Normalization layer's samples, which no output depends on either."""
    is_one_integer = not tensor.shape and "int" in tensor.source.dtype
    is_a_count = tensor.identity is not None and tensor.identity.variable.rpartition("/")[2] == "count"
    return tensor.is_for(Purpose.METRIC) or (is_a_count and tensor.role is None and is_one_integer)


def _with_training_state_as_drafted(checkpoint: CheckpointRecord, model: ModelTable) -> CheckpointRecord:
    """Each file keeps a model's optimizer and metrics under a root of its own. No target need take the metrics."""
    stored = sole_optimizer(checkpoint)
    moves = are_other_roots(stored, model.optimizer)
    if not moves and not any(map(_is_metric, checkpoint.tensors)):
        return checkpoint
    tensors = []
    for tensor in checkpoint.tensors:
        role = tensor.role
        if _is_metric(tensor):
            role = Role(Purpose.BOOKKEEPING)
        name = tensor.name
        if moves and role and name.startswith(f"{stored}/"):
            name = model.optimizer + name.removeprefix(stored)
            role = role._replace(optimizer=model.optimizer) if role.slot else role
        tensors.append(replace(_called(name, tensor) if moves else tensor, role=role))
    if not moves:
        return replace(checkpoint, tensors=tensors)
    return replace(checkpoint, tensors=tensors, containers=tree.arrange(tensors, checkpoint.path), native=None)


def _is_numbered(identity: WeightIdentity) -> bool:
    return not identity.is_named and identity.listed is ListOrder.BY_CLASS


def _refuse_doubts(doubts: Sequence[Pair], checkpoint: CheckpointRecord) -> None:
    candidates = defaultdict(list)
    for drafted, stored in doubts:
        candidates[drafted.name].append(stored.name)
    if candidates:
        way_out = "Trace the model as it was when it saved this file, or draft the rules from this file"
        if not any(stored.is_in_a_model for _, stored in doubts):  # otherwise, that could hide a difference
            way_out += ". A file that the model itself saved has its positions"
        raise RuleError(
            f"{checkpoint.path} does not settle which of its tensors these weights of the rules are. Automatic names "
            f"depend on the order of building, and its positions are unknown or differ. {way_out}",
            table([(name, f"could be {some(names)}") for name, names in candidates.items()]),
        )


def _with_their_layers(
    checkpoint: CheckpointRecord, new_names: Mapping[str, list[str]], drafted: set[str]
) -> dict[str, list[str]]:
    """Names for the weights that a layer has gained, such as a quantized kernel's scales."""
    layers: dict[str, set[str]] = defaultdict(set)
    for old, names in new_names.items():
        layers[old.rpartition("/")[0]].update(name.rpartition("/")[0] for name in names)
    found = {}
    for tensor in checkpoint.tensors:
        layer, _, leaf = tensor.name.rpartition("/")
        is_new = tensor.name not in new_names and (tensor.identity or is_static(tensor))
        if is_new and len(layers.get(layer, ())) == 1:
            name = under(min(layers[layer]), leaf)
            if name not in drafted:
                found[tensor.name] = [name]
    return found


def _of_renumbered_layers(checkpoint: CheckpointRecord, recorded: Sequence[str]) -> dict[str, list[str]]:
    """Names for the static state of a layer that has no weights to be known by, if it is the only one of its name."""
    drafted = static_digests.by_layer(static_digests.as_tensors(recorded))
    stored = static_digests.by_layer(checkpoint.tensors)
    counts = Counter(family_of(owner) for owner in (*drafted, *stored))
    by_family = {family_of(owner): owner for owner in drafted}
    found: dict[str, list[str]] = {}
    for owner, parts in stored.items():
        if counts[family_of(owner)] == 2 and (as_drafted := by_family.get(family_of(owner), owner)) != owner:
            found |= {tensor.name: [f"{as_drafted}/{PREFIX}{part}"] for part, tensor in parts.items()}
    return found


def _renamed(checkpoint: CheckpointRecord, new_names: Mapping[str, list[str]], drafted: set[str]) -> CheckpointRecord:
    given = {name for names in new_names.values() for name in names}
    tensors = []
    for tensor in checkpoint.tensors:
        role = tensor.role
        if tensor.name in new_names:
            own_role = role if tensor.identity else None  # what the draft took for a weight is one
            tensors += [replace(_called(name, tensor), role=own_role) for name in new_names[tensor.name]]
        elif role and role.variable in new_names:
            for weight in new_names[role.variable]:
                slot = _called(f"{role.optimizer}/{role.slot}/{weight}", tensor)
                tensors.append(replace(slot, role=role._replace(variable=weight)))
        elif role and role.variable in given:
            slot = _called(f"{tensor.name}~", tensor)
            tensors.append(replace(slot, role=role._replace(variable=f"{role.variable}~")))
        else:  # what the rules do not know must not pass for what they do
            tensors.append(_called(f"{tensor.name}~" if tensor.name in given else tensor.name, tensor))
    reserved = drafted | {tensor.name for tensor in tensors}
    for tensor in tensors:
        tensor.aliases = tuple(alias for alias in tensor.aliases if alias not in reserved)
        tensor.key = tensor.name if tensor.key in reserved else tensor.key
    return replace(checkpoint, tensors=tensors, containers=tree.arrange(tensors, checkpoint.path), native=None)


def _called(name: str, tensor: TensorRecord) -> TensorRecord:
    origin = tensor.origin or (tensor.name if name != tensor.name else "")
    return replace(tensor, name=name, path=tree.split(name), origin=origin)
