"""Nested dicts, lists and tuples of NumPy arrays, presented as a checkpoint with no framework."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import BridgeError, Malformed
from bridge.core.lazy import np
from bridge.core.tensor import Path, TensorRecord, host_array, python_value
from bridge.core.tree import Container

_WHERE = "the tree of arrays"


def present(nest: Any) -> CheckpointRecord:
    tensors: list[TensorRecord] = []
    containers: dict[Path, Container] = {}

    def visit(node: Any, path: Path) -> None:
        limits.check(len(path), limits.NESTING, "the nesting", _WHERE)
        if isinstance(node, tuple) and hasattr(node, "_asdict"):
            node = node._asdict() or None  # as a pytree's namedtuples are saved
        if node is None:
            containers[path] = Container.NONE
        elif isinstance(node, Mapping):
            if not node or 0 in node or "0" in node:
                containers[path] = Container.DICT
            for key, child in node.items():
                visit(child, (*path, checked_key(key, path)))
        elif isinstance(node, list | tuple):
            containers[path] = Container.LIST if isinstance(node, list) else Container.TUPLE
            for position, child in enumerate(node):
                visit(child, (*path, position))
        else:
            tensors.append(_leaf(node, path))

    visit(nest, ())
    return of_tree("pytree", _WHERE, tensors, containers)


def checked_key(key: object, parent: Path) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)  # of an enum, its value
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise BridgeError(f"the key {key!r} under {tree.join(parent)!r} cannot be saved: use strings or integers")
    return int(key)


def _leaf(value: Any, path: Path) -> TensorRecord:
    try:
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            return host_array(path, value)
        if hasattr(value, "shape"):
            raise Malformed("it is not a NumPy array. Use numpy.asarray, bridge.jax.save or bridge.tf.save")
        return python_value(path, value)
    except (BridgeError, Malformed) as error:
        raise BridgeError(f"the leaf {tree.join(path)!r} cannot be saved: {error}") from error
