"""The JSON record of what a format cannot hold by itself: names, nesting, Python types, layouts and marks.

The store keeps it in bridge.json, a TF bundle in its header, and a safetensors file in its metadata.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

from bridge.core import byte_codecs, limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, FormatError, Malformed
from bridge.core.layout import Layout, shard_shape
from bridge.core.sources import Source
from bridge.core.tensor import Kind, Path, TensorRecord
from bridge.core.tree import Container
from bridge.formats import tensor_marks
from bridge.formats.schema import MapOf, Schema, conforming, load_json
from bridge.keras_model import static_digests
from bridge.keras_model.layer_positions import LIST_POSITION

VERSION = 1

_PATH = [(str, int)]
_LAYOUT = {"mesh": {"axis_names": [str], "shape": [int]}, "spec": [(str, list, NoneType)]}
_TENSOR = {"name": str, "path": _PATH, "aliases?": [str], "layout?": _LAYOUT, "kind?": str, "box?": str}
_DESCRIPTION = {
    "tensors": [_TENSOR],
    "containers": [[(list, str)]],
    "convention?": str,
    "strays?": MapOf(str),
    "metadata?": dict,
    "static?": [str],
    "numbers?": [str],
    "numbers_its_layers?": bool,  # only release 0.2.0 wrote this
}


def describe(checkpoint: CheckpointRecord) -> dict[str, Any]:
    entries = [_describe_tensor(tensor) for tensor in checkpoint.tensors]
    described = {
        "version": VERSION,
        "containers": [[path, kind] for path, kind in checkpoint.containers.items()],
        "tensors": entries,
    }
    tensor_marks.add(entries, checkpoint.tensors)
    if checkpoint.convention:
        described["convention"] = checkpoint.convention
    if checkpoint.strays:
        described["strays"] = checkpoint.strays
    if checkpoint.metadata:
        described["metadata"] = checkpoint.metadata
    if static := static_digests.lines(checkpoint.set_aside):
        described["static"] = static
    if checkpoint.numbers:
        described["numbers"] = checkpoint.numbers
    return described


def _describe_tensor(tensor: TensorRecord) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": tensor.name, "path": tensor.path}
    if tensor.aliases:
        entry["aliases"] = tensor.aliases
    if tensor.layout:
        entry["layout"] = tensor.layout.to_json()
    if tensor.kind is Kind.PRNG_KEY:
        entry["kind"] = f"{tensor.kind}:{tensor.key_impl}"
    elif tensor.kind is not Kind.ARRAY:
        entry["kind"] = tensor.kind
    if tensor.box:
        entry["box"] = tensor.box
    return entry


def dumps(description: Mapping[str, Any]) -> bytes:
    """JSON whose last member, "crc32c", is the checksum of all the bytes before that member."""
    body = json.dumps(description, separators=(",", ":"), check_circular=False).encode()[:-1] + b","
    return body + b'"crc32c":%d}' % byte_codecs.crc32c(body)


def loads(data: bytes, where: object, own_fields: Schema) -> dict[str, Any]:
    """`own_fields` is the schema of what the format adds."""
    description: dict[str, Any] = load_json(data, {"version": int}, where)
    if description["version"] > VERSION:
        raise FormatError(
            f"{where} has format version {description['version']}, from a newer checkpoint-bridge; this one reads up "
            f"to version {VERSION}. Upgrade checkpoint-bridge"
        )
    if description.get("crc32c") != byte_codecs.crc32c(data[: data.rfind(b'"crc32c"')]):
        raise Malformed("its checksum does not match: it was edited or corrupted")
    conforming(description, _DESCRIPTION)
    conforming(description, own_fields)
    return description


def rebuild(
    description: Mapping[str, Any],
    format: str,
    where: object,
    source_of: Callable[[Mapping[str, Any]], tuple[str, Source]],
) -> CheckpointRecord:
    """`source_of` gives an entry's stored key and its values."""
    limits.check(len(description["tensors"]), limits.TENSORS, "the number of tensors", where)
    containers = dict(_container(pair, where) for pair in description["containers"])
    tensors = []
    for entry in description["tensors"]:
        key, source = source_of(entry)
        tensor = TensorRecord(entry["name"], source, _path(entry["path"], where), key, tuple(entry.get("aliases", ())))
        tensor.box = entry.get("box", "")
        if entry.get("kind"):
            tensor.kind, tensor.key_impl = _kind(entry["kind"], tensor)
        if "layout" in entry:
            tensor.layout = _layout(entry["layout"], tensor)
        tensors.append(tensor)
    tensor_marks.restore(description["tensors"], tensors)
    tree.demote_sequences_with_gaps(tensors, containers)  # 0.2.0 recorded an NNX list as a sequence
    tree.build(((tensor.path, None) for tensor in tensors), containers)
    convention, strays = description.get("convention", ""), description.get("strays", {})
    checkpoint = CheckpointRecord(format, str(where), tensors, containers, convention=convention, strays=strays)
    checkpoint.metadata = description.get("metadata", {})
    checkpoint.set_aside = static_digests.as_tensors(description.get("static", ()))
    checkpoint.numbers = tuple(description.get("numbers", ()))
    checkpoint.list_positions = LIST_POSITION
    tensor_marks.recall(checkpoint, description.get("numbers_its_layers", False))
    return checkpoint


def _container(pair: list[Any], where: object) -> tuple[Path, Container]:
    if len(pair) != 2 or pair[1] not in list(Container):
        raise Malformed("a container is of no known kind")
    return _path(conforming(pair[0], _PATH, "a container's path"), where), Container(pair[1])


def _kind(text: str, tensor: TensorRecord) -> tuple[Kind, str]:
    kind, _, key_impl = text.partition(":")
    dtype = tensor.source.dtype
    if kind == Kind.PRNG_KEY:
        fits = dtype == "uint32" and tensor.shape != ()
    elif kind == Kind.SCALAR:
        fits = dtype != "string" and tensor.shape == ()
    else:
        fits = kind in (Kind.STR, Kind.BYTES) and dtype == "string" and tensor.shape == ()
    if not fits:
        raise Malformed(f"{tensor.name!r} cannot be a {text}")
    return Kind(kind), key_impl


def _layout(data: Mapping[str, Any], tensor: TensorRecord) -> Layout:
    conforming([axes for axes in data["spec"] if isinstance(axes, list)], [[str]], "a layout")
    try:
        layout = Layout.from_json(data)
    except BridgeError as error:
        raise Malformed(str(error)) from error
    if shard_shape(layout, tensor.shape) is None:
        raise Malformed(f"the layout of {tensor.name!r} does not fit its shape")
    return layout


def _path(keys: list[Any], where: object) -> Path:
    limits.check(len(keys), limits.NESTING, "the nesting of a name", where)
    return tuple(keys)
