"""TF1's TensorArrays, as `dynamic_rnn` uses them. Each is only a list of a program's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bridge.core.errors import BridgeError
from bridge.tf._graph_nodes import GraphNode
from bridge.tf._graph_values import GraphValues, Inline, Operand, TensorArray, value_of


def _create(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    flow = values.constant(tf.constant(0.0))  # it only orders the operations
    return [TensorArray(_known(values, node, inputs[0])), flow]


def _write(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    handle, index, item, flow = inputs
    _array(node, handle).items[_known(values, node, index)] = value_of(item)
    return [flow]


def _scatter(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    handle, indices, stacked, flow = inputs
    positions = _known(values, node, indices)
    items = inline(lambda x: tf.unstack(x, len(positions)), [value_of(stacked)], [node.attributes["T"]])
    _array(node, handle).items.update(zip(positions, items, strict=True))
    return [flow]


def _read(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    return [_item(node, inputs[0], _known(values, node, inputs[1]))]


def _gather(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    items = [_item(node, inputs[0], position) for position in _known(values, node, inputs[1])]
    return [*inline(lambda *rows: [tf.stack(rows)], items, [node.attributes["dtype"]] * len(items))]


def _size(values: GraphValues, inline: Inline, node: GraphNode, inputs: list[Operand]) -> list[Operand]:
    array = _array(node, inputs[0])
    return [values.constant(tf.constant(max(array.size, max(array.items, default=-1) + 1)))]


def _array(node: GraphNode, handle: Operand) -> TensorArray:
    if not isinstance(handle, TensorArray):
        raise BridgeError(f"{node.name} is given something that is no TensorArray")
    return handle


def _item(node: GraphNode, handle: Operand, position: int) -> int:
    items = _array(node, handle).items
    if position not in items:
        raise BridgeError(f"{node.name} reads item {position}, which was never written. Trace inputs of full length")
    return items[position]


def _known(values: GraphValues, node: GraphNode, operand: Operand) -> Any:
    if value_of(operand) not in values.arrays:
        raise BridgeError(f"{node.name} uses a TensorArray of TF1, which can be traced only on real inputs")
    return np.asarray(values.arrays[value_of(operand)]).tolist()


LOWERINGS: dict[str, Callable[[GraphValues, Inline, GraphNode, list[Operand]], list[Operand]]] = {
    "TensorArrayV3": _create,
    "TensorArrayWriteV3": _write,
    "TensorArrayScatterV3": _scatter,
    "TensorArrayReadV3": _read,
    "TensorArrayGatherV3": _gather,
    "TensorArraySizeV3": _size,
}
