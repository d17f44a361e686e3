"""The JSON record of what a format cannot hold by itself: names, nesting, Python types and layouts.

The store keeps it in bridge.json, a TF bundle in its header, and a safetensors file in its metadata.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from bridge.core import limits, packing, tree
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError, FormatError
from bridge.core.layout import Layout, shard_shape
from bridge.core.sources import Source
from bridge.core.tensor import Path, Role, Tensor

VERSION = 1


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "version": VERSION,
        "containers": [[path, kind] for path, kind in checkpoint._containers.items()],
        "tensors": [_describe_tensor(tensor) for tensor in checkpoint._tensors],
    }


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": tensor.name, "path": tensor._path}
    if tensor.aliases:
        entry["aliases"] = tensor.aliases
    if tensor.layout:
        entry["layout"] = tensor.layout.to_json()
    if tensor._kind:
        entry["kind"] = tensor._kind
    if tensor._box:
        entry["box"] = tensor._box
    if tensor._role:
        entry["role"] = tensor._role
    return entry


def dumps(description: Mapping[str, Any]) -> bytes:
    """JSON whose last member, "crc32c", is the checksum of all the bytes before that member."""
    body = json.dumps(description, separators=(",", ":"), check_circular=False).encode()[:-1] + b","
    return body + b'"crc32c":%d}' % packing.crc32c(body)


def loads(data: bytes, where: object) -> dict[str, Any]:
    description: dict[str, Any] = load_json(data, where)
    if description["version"] > VERSION:
        raise FormatError(
            f"{where} has format version {description['version']}, from a newer checkpoint-bridge; this one reads up "
            f"to version {VERSION}. Upgrade checkpoint-bridge"
        )
    if description["crc32c"] != packing.crc32c(data[: data.rindex(b'"crc32c"')]):
        raise ValueError("its checksum does not match: it was edited or corrupted")
    return description


def load_json(data: bytes, where: object) -> Any:
    # Parsed, an empty list takes twenty times the room of its text.
    limits.check(data.count(b"[") + data.count(b"{"), 12 * limits.TENSORS, "the number of JSON values", where)
    return json.loads(data)


def rebuild(
    description: Mapping[str, Any], where: object, source_of: Callable[[Mapping[str, Any]], tuple[str, Source]]
) -> tuple[list[Tensor], dict[Path, str]]:
    """Tensors and containers again. `source_of` gives an entry's stored key and its values."""
    limits.check(len(description["tensors"]), limits.TENSORS, "the number of tensors", where)
    containers = {_path(path, where): kind for path, kind in description["containers"]}
    if not set(containers.values()) <= set(tree.KINDS):
        raise ValueError("a container is of no known kind")
    tensors = []
    for entry in description["tensors"]:
        key, source = source_of(entry)
        tensor = Tensor(entry["name"], source, _path(entry["path"], where), key, tuple(entry.get("aliases", ())))
        tensor._kind, tensor._box = entry.get("kind", ""), entry.get("box", "")
        "".join((tensor.name, key, tensor._kind, tensor._box, *tensor.aliases, *entry.get("role", ())))  # all text?
        if tensor._kind and not _kind_fits(tensor):
            raise ValueError(f"{tensor.name!r} cannot be a {tensor._kind}")
        if "role" in entry:
            tensor._role = Role(*entry["role"])
        if "layout" in entry:
            tensor.layout = _layout(entry["layout"], tensor)
        tensors.append(tensor)
    tree.build(((tensor._path, None) for tensor in tensors), containers)
    return tensors, containers


def _kind_fits(tensor: Tensor) -> bool:
    if tensor._kind.startswith("key:"):
        return tensor._source.dtype == "uint32" and tensor.shape != ()
    return tensor.shape == () and (tensor._kind == "scalar") != (tensor._source.dtype == "string")


def _layout(data: Mapping[str, Any], tensor: Tensor) -> Layout:
    try:
        layout = Layout.from_json(data)
    except BridgeError as error:
        raise ValueError(str(error)) from error
    if shard_shape(layout, tensor.shape) is None:
        raise ValueError(f"the layout of {tensor.name!r} does not fit its shape")
    return layout


def _path(keys: list[Any], where: object) -> Path:
    limits.check(len(keys), limits.NESTING, "the nesting of a name", where)
    if not set(map(type, keys)) <= {str, int}:
        raise ValueError(f"{keys!r} is not a path")
    return tuple(keys)
