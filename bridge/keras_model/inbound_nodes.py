"""The arguments of a layer's calls, as each version of Keras records them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.core.errors import Malformed


class Reference(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int
    shape: Any = None  # Keras 3 records it


class Arguments(NamedTuple):
    """What a layer was called with."""

    inputs: list[Reference]  # the tensors that it was given by position
    keywords: dict[str, Any]  # with the other positional arguments, under their positions: "0", "1"
    input_names: list[str]  # the keys of its inputs, if they came in a dict

    def all_references(self) -> list[Reference]:
        return [*self.inputs, *references(self.keywords)]


def references(nest: Any) -> list[Reference]:
    """All that a nest holds, in Keras's order."""
    return [found for leaf in _leaves(nest) if (found := _as_reference(leaf))]


def arguments(node: Any) -> Arguments:
    if isinstance(node, dict) and isinstance(node.get("args"), list) and isinstance(node.get("kwargs"), dict):
        positional = node["args"]
        keywords = dict(node["kwargs"])
    else:
        # Keras 2 records only its first argument so, and keeps the others as keywords with each tensor in that.
        positional = [node]
        first = next(_leaves(node), None)
        keywords = dict(first[3]) if isinstance(first, list) and len(first) == 4 and isinstance(first[3], dict) else {}
    for position, argument in enumerate(positional):
        constants = [leaf for leaf in _leaves(argument) if leaf is not None and not _as_reference(leaf)]
        if constants:
            keywords[str(position)] = _constant(constants[0]) if len(constants) == 1 else constants
    first = positional[0] if positional else None
    names = sorted(first) if isinstance(first, dict) and "class_name" not in first else []
    return Arguments(references(positional), keywords, names)


def _leaves(nest: Any, depth: int = 0) -> Iterator[Any]:
    """A dict's go by its sorted keys, whatever their order in the file."""
    if depth > limits.NESTING:
        raise Malformed("its inputs are nested too deeply")
    if _as_reference(nest) or _is_constant(nest) or not isinstance(nest, dict | list):
        yield nest
        return
    if isinstance(nest, dict) and nest.get("class_name") == "__tuple__":
        inner = nest.get("config")
        nest = [inner.get("value") if isinstance(inner, dict) else nest.get("items")]
    items = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest
    for item in items:
        yield from _leaves(item, depth + 1)


def _is_constant(node: Any) -> bool:
    return isinstance(node, list) and len(node) > 2 and node[0] == "_CONSTANT_VALUE"


def _constant(leaf: Any) -> Any:
    return leaf[2] if _is_constant(leaf) else leaf


def _as_reference(node: Any) -> Reference | None:
    shape = None
    if isinstance(node, dict) and node.get("class_name") == "__keras_tensor__" and isinstance(node.get("config"), dict):
        shape = node["config"].get("shape")
        node = node["config"].get("keras_history")
    if isinstance(node, list) and [type(item) for item in node[:3]] == [str, int, int] and not _is_constant(node):
        return Reference(node[0], node[1], node[2], shape)
    return None
