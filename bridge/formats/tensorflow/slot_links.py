"""Finds optimizer slots, and the variable that each belongs to, in TF's four encodings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bridge.core.sources import Source
from bridge.formats.tensorflow.object_graph import ObjectNode
from bridge.keras_model.slot_names import NamedVariable, slots_by_name

_SAVER_SLOTS = {
    "Adam": "m", "Adam_1": "v", "Momentum": "momentum", "Adagrad": "accumulator", "RMSProp": "rms",
    "RMSProp_1": "momentum", "Adadelta": "accum", "Adadelta_1": "accum_update", "Ftrl": "accum", "Ftrl_1": "linear",
}  # fmt: skip
_CENTERED_RMSPROP = {"RMSProp_1": "mg", "RMSProp_2": "momentum"}
_SAVER_SCALARS = re.compile(r"(.*/)?beta[12]_power(_\d+)?")
_KERAS3_LISTS = {
    "momentums": "momentum", "velocities": "velocity", "accumulators": "accumulator",
    "average_gradients": "average_gradient", "velocity_hats": "vhat", "model_variables_moving_average": "average",
}  # fmt: skip
_KERAS3_ADAM_LISTS = {"momentums": "m", "velocities": "v"}


class NamedSlot(NamedTuple):
    optimizer: str
    slot: str
    variable: str


class GraphSlot(NamedTuple):
    optimizer: int
    slot: str
    variable: int


def by_key(sources: Mapping[str, Source]) -> dict[str, NamedSlot]:
    """In a name-based file: `w/Adam` from tf.train's optimizers, `training/Adam/w/m` from Keras's in a graph."""
    slots = {}
    for key, source in sources.items():
        variable, _, suffix = key.rpartition("/")
        optimizer = "optimizer"
        slot = _SAVER_SLOTS.get(suffix)
        if suffix in _CENTERED_RMSPROP and f"{variable}/RMSProp_2" in sources:
            slot = _CENTERED_RMSPROP[suffix]
        elif slot is None and (scoped := re.fullmatch(r"(training(?:_\d+)?/[^/]+)/(.+)", variable)):
            optimizer, variable, slot = scoped[1], scoped[2], suffix
        if slot and variable in sources and sources[variable].shape == source.shape:
            slots[key] = NamedSlot(optimizer, slot, variable)
    return slots


def is_optimizer_scalar(key: str, optimizers: set[str]) -> bool:
    return bool(optimizers and _SAVER_SCALARS.fullmatch(key)) or key.rpartition("/")[0] in optimizers - {"optimizer"}


def in_graph(
    nodes: Sequence[ObjectNode], variables: Mapping[int, tuple[str, Source]], inside_optimizer: set[int]
) -> dict[int, GraphSlot]:
    """`variables` has the variable name and the values of each node that is one."""
    slots = {}
    for at, node in enumerate(nodes):
        if not node.is_optimizer:
            continue
        found = [(slot, GraphSlot(at, name, variable)) for variable, name, slot in node.slots]
        if "_trainable_variables" in node.edges:
            trained = nodes[node.edges["_trainable_variables"]].edges.values()
            found += list(_paired_by_position(nodes, at)) or _paired_by_name(nodes, at, variables, trained)
        else:
            found += _paired_by_name(nodes, at, variables, variables.keys() - inside_optimizer)
        slots.update({slot: link for slot, link in found if slot in variables and link.variable in variables})
    return {slot: link for slot, link in slots.items() if link.variable not in slots}


def _paired_by_position(nodes: Sequence[ObjectNode], at: int) -> Iterator[tuple[int, GraphSlot]]:
    """Keras 3: item i of each list belongs to `_trainable_variables[i]`."""
    edges = nodes[at].edges
    trained = nodes[edges["_trainable_variables"]].edges
    is_adam = "_velocities" in edges and "_average_gradients" not in edges  # RMSprop has velocities too
    labels = _KERAS3_LISTS | (_KERAS3_ADAM_LISTS if is_adam else {})
    for edge, child in edges.items():
        if edge not in ("_variables", "_trainable_variables"):
            label = labels.get(edge.strip("_"), edge.strip("_"))
            for position, slot in nodes[child].edges.items():
                if position in trained:
                    yield slot, GraphSlot(at, label, trained[position])


def _paired_by_name(
    nodes: Sequence[ObjectNode], at: int, variables: Mapping[int, tuple[str, Source]], weights: Iterable[int]
) -> list[tuple[int, GraphSlot]]:
    """In tf-keras, and in early Keras 3, which saved those lists empty, only a slot's own name tells."""

    def named(listed: Iterable[int]) -> dict[int, NamedVariable]:
        return {n: NamedVariable(variables[n][0], variables[n][1].shape) for n in listed if n in variables}

    if "_variables" not in nodes[at].edges:
        return []
    state = nodes[nodes[at].edges["_variables"]].edges.values()
    slots = slots_by_name(named(state), named(weights))
    return [(slot, GraphSlot(at, name, weight)) for slot, (name, weight) in slots.items()]
