"""The names of a Keras optimizer's variables, which tell whose slot each is, in any file or live model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from bridge.core.regions import Shape
from bridge.core.tensor import Purpose, Role
from bridge.keras_model.model_config import unnumbered
from bridge.keras_model.variables import OPTIMIZER, KerasVariable

# A slot or a scalar is called what it is in a TF checkpoint of the same model.
_KERAS_3_SLOTS = {
    "velocity_hat": "vhat", "norm": "u", "accumulated_grad": "accumulated_grads", "linear": "linears",
    "accumulated_delta_var": "accumulated_delta_vars", "gradient_accumulator": "accumulated_gradients",
}  # fmt: skip
_SCALARS = {"iteration": "_iterations", "learning_rate": "_learning_rate"}

Key = TypeVar("Key")


class NamedVariable(NamedTuple):
    """A variable's own name, and its shape."""

    name: str
    shape: Shape


def as_slot(entry: KerasVariable, optimizer: str, slot: str, weight: KerasVariable) -> None:
    entry.name = ""
    entry.role = Role(Purpose.SLOT, optimizer, slot, weight.key)


def as_scalar(entry: KerasVariable, optimizer: str, name: str) -> None:
    entry.name = f"{optimizer}/{_SCALARS.get(name, name)}"
    entry.role = Role(Purpose.OPTIMIZER)
    if name in _SCALARS:
        entry.aliases = (f"{optimizer}/{_SCALARS[name][1:]}",)


def as_unknown(entry: KerasVariable, optimizer: str, position: int) -> None:
    entry.name = f"{optimizer}/_variables/{position}"
    entry.role = Role(Purpose.OPTIMIZER)


def slots_by_name(
    state: Mapping[Key, NamedVariable], weights: Mapping[Key, NamedVariable]
) -> dict[Key, tuple[str, Key]]:
    """The slots among an optimizer's `state`, each with its name and its weight. A repeated name ties nothing."""
    owners: dict[NamedVariable, list[Key]] = defaultdict(list)
    for key, (name, shape) in weights.items():
        for spelling in {name, name.replace("/", "_")}:
            owners[NamedVariable(spelling, shape)].append(key)
    slots = {}
    of_keras_3 = []
    for key, (name, shape) in state.items():
        for slot, owner, is_keras_3 in _readings(name):
            candidates = owners.get(NamedVariable(owner, shape), [])
            if len(candidates) == 1:
                slots[key] = (slot, candidates[0])
                of_keras_3 += [key] if is_keras_3 else []
            if candidates:
                break
    endings = list(dict.fromkeys(slots[key][0] for key in of_keras_3))
    for key in of_keras_3:
        ending, weight = slots[key]
        slots[key] = (_keras_3_slot(ending, endings), weight)
    return slots


def tie(
    state: Sequence[tuple[str, KerasVariable]], weights: Sequence[tuple[str, KerasVariable]], optimizer: str = OPTIMIZER
) -> None:
    """Names all of an optimizer's state. Both have each variable's own name; `state` is in the optimizer's order."""
    slots = slots_by_name(_with_shapes(state), _with_shapes(weights))
    for position, (name, entry) in enumerate(state):
        leaf = unnumbered(name.rpartition("/")[2])
        if entry in slots:
            as_slot(entry, optimizer, *slots[entry])
        elif entry.source.shape or leaf.lower() in ("variable", "param"):
            as_unknown(entry, optimizer, position)
        else:
            as_scalar(entry, optimizer, leaf)
    if any(name.endswith("_velocity") and entry in slots for name, entry in state):
        name, last = state[-1]
        if name.startswith("variable") and not last.source.shape:
            as_scalar(last, optimizer, "_u_product")  # Nadam's


def _with_shapes(named: Sequence[tuple[str, KerasVariable]]) -> dict[KerasVariable, NamedVariable]:
    return {entry: NamedVariable(name, entry.source.shape) for name, entry in named}


def _keras_3_slot(ending: str, all_endings: Sequence[str]) -> str:
    """RMSprop has velocities too, but makes them first."""
    first = next((other for other in all_endings if other in ("momentum", "velocity")), None)
    if first == "momentum" and {"velocity", "norm"}.intersection(all_endings):
        ending = {"momentum": "m", "velocity": "v"}.get(ending, ending)
    return _KERAS_3_SLOTS.get(ending, ending)


def _readings(name: str) -> Iterator[tuple[str, str, bool]]:
    """Each way to take a name as a slot and a weight, the longest weight first."""
    parts = name.split("/")[-64:]
    for cut in range(len(parts) - 1):
        yield unnumbered(parts[-1]), "/".join(parts[cut:-1]), False  # Adam/stem/kernel/m
        yield parts[cut], "/".join(parts[cut + 1 :]), False  # Adam/m/stem/kernel
    for underscore in list(re.finditer("_", parts[-1]))[:-4:-1]:  # adam/stem_kernel_momentum
        yield parts[-1][underscore.end() :], parts[-1][: underscore.start()], True
