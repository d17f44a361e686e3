"""Reads a tree in Flax's msgpack encoding: Flax's own files, old Orbax aggregates and T5X checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import DamagedError, Malformed, parsing
from bridge.core.sources import Source
from bridge.core.tensor import Path, TensorRecord, python_value
from bridge.core.tree import Container
from bridge.formats import tensor_marks, unreadable
from bridge.formats.msgpack.msgpack_scanner import CHUNKED, Unsupported, scan
from bridge.formats.schema import MapOf, conforming, load_json
from bridge.reads import views
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.zarr.arrays import Arrays

_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")
_IN_GDA_FOLDER = "//GDAPlaceholder:"  # Flax saves an array that spans hosts in a folder beside its file
_SPEC = {"kvstore": (dict, str), "path?": (str, NoneType), "metadata?": dict}


def read(file: Location, arrays: Callable[[], Arrays]) -> CheckpointRecord:
    """`arrays` opens those beside the file, to which its leaves may refer."""
    tensors: list[TensorRecord] = []
    containers: dict[Path, Container] = {}
    format = "flax"

    def visit(node: Any, path: Path) -> None:
        nonlocal format
        if isinstance(node, dict) and node.get(CHUNKED) is True:
            node = unreadable.deferring(file, partial(_joined, node, file, path))
        elif isinstance(node, dict) and isinstance(node.get("driver"), str) and "kvstore" in node:
            node = unreadable.deferring(file, partial(_from_spec, node, file, arrays()))
            format = "t5x"
        elif isinstance(node, str) and node.startswith(_PLACEHOLDERS):
            node = unreadable.deferring(file, partial(arrays().open, node.partition("://")[2]))
            format = "orbax"
        elif isinstance(node, str) and node.startswith(_IN_GDA_FOLDER):
            array = f"{file.name}_gda/{node.removeprefix(_IN_GDA_FOLDER)}"
            node = unreadable.deferring(file, partial(arrays().open, array))
        elif isinstance(node, Unsupported):
            node = unreadable.unsupported(file, tree.join(path), node.cause, node.shape)
        if isinstance(node, dict | list | tuple):
            if not node or not isinstance(node, dict) or "0" in node or 0 in node:
                containers[path] = Container(type(node).__name__)
            children = node.items() if isinstance(node, dict) else enumerate(node)
            for key, child in children:
                visit(child, (*path, key))
        elif node is None:
            containers[path] = Container.NONE
        else:
            tensors.append(TensorRecord("", node, path) if isinstance(node, Source) else python_value(path, node))

    with parsing(file):
        root, hidden = scan(file)
        visit(root, ())
        checkpoint = of_tree(format, file, tensors, containers)
        if marks := tensor_marks.decoded(hidden, file):
            tensor_marks.restore_alone([marks.get(tree.join(tensor.path), {}) for tensor in tensors], checkpoint)
        return checkpoint


def read_sharded(index: Location, arrays: Callable[[], Arrays]) -> CheckpointRecord:
    """Each shard holds some branches of one tree."""
    with parsing(index):
        shard_of = load_json(index.read(), {"weight_map": MapOf(str)}, index)["weight_map"]
        tensors: dict[Path, TensorRecord] = {}
        containers: dict[Path, Container] = {}
        for name in sorted(set(shard_of.values())):
            file = index.parent / name
            file.refuse_pointer(file.head())
            shard = read(file, arrays)
            containers |= shard.containers
            for tensor in shard.tensors:
                if tensor.path in tensors:
                    tensor.source = unreadable.broken(index, f"tensor {tensor.name!r} is in two shards")
                tensors[tensor.path] = tensor
        found = set(map(tree.join, [*tensors, *containers]))
        for key, name in shard_of.items():
            if key not in found:
                limits.check(key.count("/"), limits.NESTING, "the nesting of a name", index)
                lost = unreadable.broken(index, f"tensor {key!r} is missing from its shard, {name}")
                tensors[tree.split(key)] = TensorRecord("", lost, tree.split(key))
        return of_tree("flax", index, list(tensors.values()), containers)


def _in_order(items: Any) -> list[Any]:
    if isinstance(items, dict) and items.keys() == {str(i) for i in range(len(items))}:
        return [items[str(i)] for i in range(len(items))]
    return list(conforming(items, [object], "a large array"))


def _joined(node: Mapping[str, Any], file: Location, path: Path) -> Source:
    """Flax cuts an array over 1 GiB into flat chunks."""
    chunks = _in_order(node.get("chunks"))
    if chunks and isinstance(chunks[0], Unsupported):
        return unreadable.unsupported(file, tree.join(path), chunks[0].cause)
    is_flat = all(isinstance(chunk, Source) and len(chunk.shape) == 1 for chunk in chunks)
    if not is_flat or len({chunk.dtype for chunk in chunks}) != 1:
        raise Malformed("the chunks of a large array do not match")
    return views.reshaped(views.concatenated(chunks, 0), limits.checked_shape(_in_order(node.get("shape"))))


def _from_spec(spec: Mapping[str, Any], file: Location, arrays: Arrays) -> Source:
    """Of a TensorStore spec in a T5X file only a relative path and the metadata are used: it is never opened."""
    conforming(spec, _SPEC, "a TensorStore spec")
    kvstore = spec["kvstore"] if isinstance(spec["kvstore"], dict) else {"path": spec["kvstore"]}
    conforming(kvstore, {"path?": (str, NoneType)}, "a TensorStore spec")
    path = "/".join(part.rstrip("/") for part in (kvstore.get("path"), spec.get("path")) if part)
    if spec["driver"] != "zarr" or kvstore.get("driver", "file") not in ("file", "gfile") or "://" in path:
        raise DamagedError(
            f"{file} refers to data outside the checkpoint ({kvstore}). Such references are not followed"
        )
    metadata = {"dtype": spec["dtype"], **spec["metadata"]} if "dtype" in spec and "metadata" in spec else None
    return arrays.open(path, metadata)
