"""Which layer of a configuration each weight of a separate file is in. Keras loads such a file by position.

Two builds of one model may have given its layers other automatic names.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bridge.keras_model import layer_positions
from bridge.keras_model.model_config import LayerConfig, snake_case, unnumbered
from bridge.keras_model.variables import KerasVariable


def as_configured(entries: Sequence[KerasVariable], layers: Iterable[LayerConfig]) -> list[KerasVariable]:
    """`entries` are in the order of their layers, whose names lead their trails."""
    names = _by_position(entries, 0, layers)
    found = []
    for entry in entries:
        if entry.trail and (name := names.get(entry.trail[0])):
            own = (
                f"{name}/{entry.name.partition('/')[2]}" if entry.name.startswith(f"{entry.trail[0]}/") else entry.name
            )
            entry = replace(entry, name=own, trail=(name, *entry.trail[1:]))
        found.append(entry)
    return found


def listed_otherwise(entries: Sequence[KerasVariable], model: LayerConfig) -> Iterator[str]:
    """The nested models of an `.h5` whose like layers were made in another order, or were frozen otherwise."""
    for nested in filter(lambda layer: layer.is_model, model.layers):
        inside = [entry for entry in entries if entry.trail[:1] == (nested.name,)]
        layers = list(without_nesting(nested))
        frozen_last = sorted(layers, key=lambda layer: layer.options.get("trainable") is False)
        if all(_by_position(inside, 1, order) for order in (layers, frozen_last)):
            yield nested.name


def without_nesting(model: LayerConfig) -> Iterator[LayerConfig]:
    for layer in model.layers:
        yield from without_nesting(layer) if layer.is_model else [layer]


def _by_position(entries: Iterable[KerasVariable], depth: int, layers: Iterable[LayerConfig]) -> dict[str, str]:
    """The automatic names that another stands in the place of."""
    configured = _by_stem(
        layer.name for layer in layers if layer_positions.automatic_in(layer.name, [snake_case(layer.kind)])
    )
    stored = _by_stem(entry.trail[depth] for entry in entries if entry.role is None and len(entry.trail) > depth + 1)
    alike = [
        zip(names, configured[stem], strict=True)
        for stem, names in stored.items()
        if len(names) == len(configured[stem])
    ]
    return {name: other for pairs in alike for name, other in pairs if name != other}


def _by_stem(names: Iterable[str]) -> defaultdict[str, list[str]]:
    found = defaultdict(list)
    for name in dict.fromkeys(names):
        found[unnumbered(name)].append(name)
    return found
