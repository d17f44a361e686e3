"""The state that live TF objects keep outside their variables, which a restore cannot change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from bridge.core import static_state, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Abstract
from bridge.core.static_state import KEYS, VALUES, Group
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import baked_values, static_tables
from bridge.keras_model import live_statics, model_numbers, own_code, static_digests
from bridge.keras_model.live_layers import is_layer, is_stock
from bridge.keras_model.reached_values import ReachedValues
from bridge.storage.paths import locate
from bridge.tf import _function_graphs, _origins, _private, _root_numbers, _variables
from bridge.tf._loaded_functions import LoadedFunctions
from bridge.tf._trackables import PresentedRoot
from bridge.transfer import static_strings


def with_static_state(root: PresentedRoot, loaded: LoadedFunctions, is_target: bool = True) -> CheckpointRecord:
    """The root's checkpoint, with its tables, fixed statistics, constants and assets as its files would have them."""
    for leaf in filter(static_digests.may_be_adapted, root.checkpoint.tensors):
        if (
            isinstance(leaf.source, Abstract)
            and leaf.key in root.variables
            and None not in root.variables[leaf.key].shape
        ):
            leaf.source = _variables.source_of(root.variables[leaf.key])  # it may keep its values, so they count
    groups = _groups(root) + loaded.groups
    numbers, arrays = _root_numbers.of(root, is_target, groups)
    whole = static_state.added(replace(root.checkpoint, numbers=numbers), groups + arrays)
    static_strings.recognize(whole)
    return whole


def with_static_state_aside(root: PresentedRoot, has_template: bool = False) -> CheckpointRecord:
    """The root as a source. It has no more tensors than TF would save, but a target must share the rest."""
    whole = with_static_state(root, LoadedFunctions(root), has_template)
    aside = tuple(whole.tensors[len(root.checkpoint) :])
    return _as_loaded(replace(root.checkpoint, numbers=whole.numbers, set_aside=aside), root)


def with_digests(root: PresentedRoot) -> CheckpointRecord:
    """The root as it is saved, which remembers its vocabularies and statistics and does not hold them."""
    checkpoint = replace(root.checkpoint, numbers=_root_numbers.of(root, False).lines)
    return _as_loaded(live_statics.remembering(checkpoint, _groups(root, as_digests=True)), root)


def _as_loaded(checkpoint: CheckpointRecord, root: PresentedRoot) -> CheckpointRecord:
    """With what any results of `bridge.tf.load` in the root went by."""
    for obj, place in zip(root.objects, map("/".join, root.trails), strict=True):
        if kept := _origins.remembered_by(obj):
            numbers = model_numbers.under(place, kept.numbers) if place else kept.numbers
            numbers = checkpoint.numbers + model_numbers.marked(numbers, model_numbers.BORROWED)
            checkpoint = static_digests.remembered(replace(checkpoint, numbers=numbers), kept.static)
    return checkpoint


def _groups(root: PresentedRoot, as_digests: bool = False) -> list[Group]:
    untracked = _untracked(root)
    objects = [*root.objects, *untracked.values()]
    layers = list(filter(is_layer, objects))
    places = zip(root.objects, map("/".join, root.trails), strict=True)
    groups = live_statics.of_layers(objects, live_statics.homes_of(places, root.checkpoint), as_digests)
    groups += [group for layer in untracked.values() for group in live_statics.adapted(layer)]
    seen = {id(obj) for obj in (*layers, *map(live_statics.lookup_table_of, layers))}
    for obj, trail in zip(objects, (*root.trails, *untracked), strict=True):
        if id(obj) not in seen and _variables.as_variable(obj) is None:
            groups += _groups_of(obj, "/".join(trail), as_digests)
    return groups


def _untracked(root: PresentedRoot) -> dict[tuple[str, ...], Any]:
    """The tables and preprocessing layers that its code uses, and that TF does not know it to hold."""
    code = [function for obj in root.objects for function in _function_graphs.written(obj)]
    holders = [obj for obj in root.objects if not is_stock(type(obj)) or own_code.of(obj)]
    seen = set(map(id, root.objects))
    found = []
    for (name, _), obj in ReachedValues(*holders, *code).named.items():
        if id(obj) not in seen and (_table_of(obj) is not None or (is_layer(obj) and live_statics.kind_of(obj))):
            seen.add(id(obj))
            found.append((name or "table", obj))
    names = tree.distinct(name for name, _ in found)
    return {(name,): obj for name, (_, obj) in zip(names, found, strict=True)}


def _table_of(obj: Any) -> Any:
    if isinstance(obj, tf.lookup.StaticVocabularyTable):
        return vars(obj)["_table"]  # which TF does not track
    return obj if isinstance(obj, tf.lookup.StaticHashTable) else None


def _groups_of(obj: Any, owner: str, as_digests: bool) -> list[Group]:
    if (table := _table_of(obj)) is not None:
        return [(owner, live_statics.of_table(table, vars(obj).get("_num_oov_buckets", 0), as_digests))]
    if isinstance(obj, tf.saved_model.Asset) and not as_digests:  # a save keeps no digest of a file
        file = locate(obj.asset_path.numpy())
        return [static_tables.of_asset(file)] if not file.remote and file.is_file() else []
    return list(live_statics.held_arrays(obj, owner))


def forget_traces(root: PresentedRoot) -> None:
    """Those of a layer that computes with copies of its variables hold the old copies."""
    live_statics.forget_traces(root.objects)
    if any(map(live_statics.has_copies, root.objects)):
        for obj in root.objects:
            for function in _function_graphs.written(obj):
                _private.forget_traces(function)


def refuse_baked_changes(
    root: PresentedRoot, loaded: LoadedFunctions, values: Mapping[TensorRecord, TensorRecord]
) -> None:
    if not loaded.functions:
        return
    read = {id(variable.handle) for function in loaded.functions for variable in function.variables}
    changes = {}
    used = set()
    trainable = set()
    for leaf, tensor in values.items():
        if (variable := root.variables.get(leaf.key)) is not None:
            old = replace(leaf, source=_variables.source_of(variable))
            changes[old] = tensor.source
            if id(variable.handle) in read:
                used.add(old)
            if variable.trainable:
                trainable.add(old)
    in_tables = [old for old in changes if _filled_a_table(old, loaded.groups)]
    uses = baked_values.GraphUses(list(loaded.constants.values()), used, trainable, copied=in_tables)
    baked_values.refuse_changes("the model's concrete functions", changes, uses)


def _filled_a_table(variable: TensorRecord, groups: Sequence[Group]) -> bool:
    """As one of TF1's may when its model is loaded."""
    columns = [parts[part] for _, parts in groups for part in (KEYS, VALUES) if part in parts]
    alike = [column for column in columns if (column.shape, column.dtype) == (variable.shape, variable.source.dtype)]
    return any(sorted(column.read().tolist()) == sorted(variable.read().tolist()) for column in alike)
