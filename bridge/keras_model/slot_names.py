"""Ties optimizer slots to their weights where the slots have names, and names an optimizer's scalars."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bridge.core.tensor import Purpose, Role
from bridge.keras_model.model_config import unnumbered
from bridge.keras_model.variables import OPTIMIZER, KerasVariable

# A slot or a scalar is called what it is in a TF checkpoint of the same model.
_KERAS_3_SLOTS = {
    "velocity_hat": "vhat", "norm": "u", "accumulated_grad": "accumulated_grads", "linear": "linears",
    "accumulated_delta_var": "accumulated_delta_vars", "gradient_accumulator": "accumulated_gradients",
}  # fmt: skip
_SCALARS = {"iteration": "_iterations", "learning_rate": "_learning_rate"}


def keras_3_slot(ending: str, all_endings: Iterable[str]) -> str:
    """RMSprop has velocities too, but makes them first."""
    first = next((other for other in all_endings if other in ("momentum", "velocity")), None)
    if first == "momentum" and {"velocity", "norm"}.intersection(all_endings):
        ending = {"momentum": "m", "velocity": "v"}.get(ending, ending)
    return _KERAS_3_SLOTS.get(ending, ending)


def as_slot(entry: KerasVariable, optimizer: str, slot: str, weight: KerasVariable) -> None:
    entry.name, entry.role = "", Role(Purpose.SLOT, optimizer, slot, weight.key)


def as_scalar(entry: KerasVariable, optimizer: str, name: str) -> None:
    entry.name, entry.role = f"{optimizer}/{_SCALARS.get(name, name)}", Role(Purpose.OPTIMIZER)
    if name in _SCALARS:
        entry.aliases = (f"{optimizer}/{_SCALARS[name][1:]}",)


def as_unknown(entry: KerasVariable, optimizer: str, position: int) -> None:
    entry.name, entry.role = f"{optimizer}/_variables/{position}", Role(Purpose.OPTIMIZER)


def tie(
    state: Sequence[tuple[str, KerasVariable]], weights: Sequence[tuple[str, KerasVariable]], optimizer: str = OPTIMIZER
) -> None:
    """Both have each variable's own name. `state` is in the optimizer's order. A repeated name ties nothing."""
    by_name: dict[str, list[KerasVariable]] = defaultdict(list)
    for name, weight in weights:
        for spelling in {name, name.replace("/", "_")}:
            by_name[spelling].append(weight)
    found = {entry: link for name, entry in state if (link := _link(name, entry, by_name))}
    endings = list(dict.fromkeys(slot for slot, _, is_keras_3 in found.values() if is_keras_3))
    for position, (name, entry) in enumerate(state):
        leaf = unnumbered(name.rpartition("/")[2])
        if entry in found:
            slot, weight, is_keras_3 = found[entry]
            as_slot(entry, optimizer, keras_3_slot(slot, endings) if is_keras_3 else slot, weight)
        elif entry.source.shape or leaf.lower() in ("variable", "param"):
            as_unknown(entry, optimizer, position)
        else:
            as_scalar(entry, optimizer, leaf)
    if "velocity" in endings and state[-1][0].startswith("variable") and not state[-1][1].source.shape:
        as_scalar(state[-1][1], optimizer, "_u_product")  # Nadam's


def _link(
    name: str, entry: KerasVariable, by_name: Mapping[str, Sequence[KerasVariable]]
) -> tuple[str, KerasVariable, bool] | None:
    for slot, owner, is_keras_3 in _readings(name):
        if owners := [weight for weight in by_name.get(owner, ()) if weight.source.shape == entry.source.shape]:
            return (slot, owners[0], is_keras_3) if len(owners) == 1 else None
    return None


def _readings(name: str) -> Iterator[tuple[str, str, bool]]:
    """Each way to take a name as a slot and a weight, the longest weight first."""
    parts = name.split("/")[-64:]
    for cut in range(len(parts) - 1):
        yield unnumbered(parts[-1]), "/".join(parts[cut:-1]), False  # Adam/stem/kernel/m
        yield parts[cut], "/".join(parts[cut + 1 :]), False  # Adam/m/stem/kernel
    for underscore in list(re.finditer("_", parts[-1]))[:-4:-1]:  # adam/stem_kernel_momentum
        yield parts[-1][underscore.end() :], parts[-1][: underscore.start()], True
