"""The parts of a weight's identity that Keras's files and its live models must spell alike."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from bridge.core.identity import NTH_LAYER, LayerPath, ListOrder, WeightIdentity
from bridge.core.tensor import TensorRecord
from bridge.keras_model import weight_roles
from bridge.keras_model.model_config import LayerConfig, snake_case, unnumbered

# A name that is only a position in one of an optimizer's lists.
LIST_POSITION = re.compile(r"(^|/)(_variables|_trainable_variables)/\d+($|/\.ATTRIBUTES)")
PUBLIC = {"_kernel": "kernel", "_embeddings": "embeddings"}  # attributes of Keras 3, as a path spells them
# What Keras calls things by itself, besides the classes that `weight_roles` knows.
_AUTOMATIC = re.compile(
    r"sequential|functional|model|variable|rnn|stacked_rnn_cells|bidirectional|time_distributed|spectral_normalization"
    r"|((multi_head|grouped_query)_)?attention|(for|back)ward_(simple_rnn|lstm|gru|rnn)"
)


def automatic_in(variable: str, classes: Collection[str] = ()) -> tuple[str, ...]:
    """The parts of a variable's name that Keras numbers by itself. `classes` are the model's own, in snake case."""
    stems = dict.fromkeys(unnumbered(part) for part in variable.split("/"))
    return tuple(stem for stem in stems if stem in classes or _is_built_in(stem))


@lru_cache(1024)
def _is_built_in(name: str) -> bool:
    return bool(_AUTOMATIC.fullmatch(name)) or weight_roles.is_known(name)


def classes_in(config: LayerConfig | None) -> set[str]:
    return {snake_case(layer.kind) for layer in config.walk()} if config else set()


def likely_classes(variables: Iterable[str]) -> set[str]:
    """Where a file has no classes, Keras's numbering shows those of custom layers: `gain`, then `gain_1`."""
    layers = {layer for variable in variables for layer in variable.split("/")[:-1]}
    return {layer for layer in layers if f"{layer}_1" in layers}


def member(kind: str, number: int) -> str:
    """A layer in a list, in a key. Releases number these differently, so we count those that store anything, from 1."""
    return f"{unnumbered(kind)}{NTH_LAYER}{number}"


def attribute(name: str) -> str:
    """An attribute, in a key. Some that were private in one release are public in the next."""
    return name.lstrip("_").replace(" ", "_")


def layers_by_name(model: LayerConfig, with_weights: Collection[str]) -> dict[str, list[LayerPath]]:
    """Where the layers with these names are, counting only those that have weights."""
    found: dict[str, list[LayerPath]] = defaultdict(list)

    def visit(config: LayerConfig, at: LayerPath) -> None:
        holders = [layer for layer in config.layers if _has_weights(layer, with_weights)]
        for number, layer in enumerate(holders, 1):
            if layer.is_model:
                visit(layer, (*at, number))
            else:
                found[layer.name].append((*at, number))

    visit(model, ())
    return dict(found)


def _has_weights(layer: LayerConfig, with_weights: Collection[str]) -> bool:
    if layer.is_model:
        return any(_has_weights(inner, with_weights) for inner in layer.layers)
    return layer.name in with_weights


def recall(tensors: Sequence[TensorRecord], were_numbered: bool) -> None:
    """Gives identities to the weights in a store of release 0.2.0, which knew only whether names were positions."""
    for number, tensor in enumerate(tensors):
        if tensor.role is not None:
            continue
        tensor.identity = WeightIdentity(variable=tensor.name)
        if were_numbered:
            classes = [unnumbered(layer) for layer in tensor.name.split("/")[:-1]]
            tensor.identity = tensor.identity._replace(
                layers=((),), order=number, listed=ListOrder.BY_CLASS, is_named=False, automatic=tuple(classes)
            )
