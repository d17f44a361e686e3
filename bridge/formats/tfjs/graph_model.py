"""The operations of a TensorFlow.js graph model, which is TF's graph as JSON."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import Malformed
from bridge.core.tensor import TensorRecord
from bridge.formats import exported_steps
from bridge.formats.exported_steps import ExportedStep
from bridge.formats.schema import conforming

_SIZES = ("strides", "dilations", "ksize")
_ATTRIBUTE = {"list?": {"i?": list, "s?": list}, "s?": (str, list)}
_ATTRIBUTES = {f"{name}?": _ATTRIBUTE for name in (*_SIZES, "padding", "fused_ops")}
_NODES = [{"name": str, "op": str, "input?": [str], "attr?": _ATTRIBUTES}]


def lines(nodes: Any, tensors: Sequence[TensorRecord]) -> tuple[str, ...]:
    steps = list(map(_step, conforming(nodes or [], _NODES, "its graph")))
    return exported_steps.lines(steps, {tensor.key: tensor for tensor in tensors}) if steps else ()


def _step(node: Mapping[str, Any]) -> ExportedStep:
    operands = [name.partition(":")[0] for name in node.get("input", ()) if not name.startswith("^")]
    attributes = node.get("attr", {})
    lists = {name: attributes[name].get("list", {}) for name in (*_SIZES, "fused_ops") if name in attributes}
    try:
        window: dict[str, Any] = {name: list(map(int, listed.get("i", ()))) for name, listed in lists.items()}
        window["padding"] = _bytes_of(attributes.get("padding", {}).get("s", ""))
        fused = [_bytes_of(kind).decode() for kind in lists.get("fused_ops", {}).get("s", ())]
    except (ValueError, TypeError, OverflowError) as error:
        raise Malformed(f"the attributes of {node['name']!r} cannot be read") from error
    kind = re.sub("^_?Fused(?=Conv|Depthwise|MatMul)", "", node["op"])
    return ExportedStep(node["name"], kind, operands, [node["name"]], window, fused)


def _bytes_of(text: Any) -> bytes:
    """Early converters list them."""
    return bytes(text) if isinstance(text, list) else b64decode(text)
