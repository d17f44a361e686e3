"""Reads a pytree that stock Orbax wrote, of any generation."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any

from bridge.core import limits, tree
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import BridgeError, DamagedError, FormatError, Malformed, parsing
from bridge.core.layout import Layout, Mesh, shard_shape, split_axes
from bridge.core.sources import Source
from bridge.core.tensor import Kind, Path, TensorRecord, python_value
from bridge.core.tree import Container
from bridge.formats import unreadable
from bridge.formats.msgpack import msgpack_tree
from bridge.formats.orbax import files, step_record
from bridge.formats.schema import MapOf, Schema, load_json
from bridge.formats.zarr.arrays import Arrays
from bridge.formats.zarr.file_names import MANIFEST
from bridge.storage.location import Location

_LEAF = {"key_metadata": [{"key": (str, int), "key_type": int}], "value_metadata": {"value_type": str}}
_TREE = {"tree_metadata": MapOf(_LEAF)}
_ARRAY_METADATA = {"array_metadatas": [{"array_metadata": {"param_name": str, "ext_metadata?": (dict, NoneType)}}]}


def read(root: Location, names: Sequence[str]) -> CheckpointRecord:
    root.prefetch_starts([files.TREE, files.STRINGS, files.SHARDING, MANIFEST])
    has_tree = files.TREE in names
    with parsing(root / files.TREE if has_tree else root):
        metadata = load_json((root / files.TREE).read(), _TREE, root) if has_tree else {}
        if metadata.get("custom_metadata") == files.STORE_MARK:
            raise DamagedError(
                f"the file {root / files.SIDECAR} is missing, and with it the store's keys, types and strings. "
                "Copy the whole checkpoint again"
            )
        is_ocdbt = MANIFEST in names or any(name.startswith("ocdbt.process_") for name in names)
        is_ocdbt |= bool(metadata.get("use_ocdbt")) and files.AGGREGATE not in names
        all_written = bool(metadata.get(files.ALL_WRITTEN))
        reader = _Tree(root, names, lambda: Arrays(root, is_ocdbt, all_written, of_checkpoint=True))
        if has_tree:
            reader.from_metadata(metadata["tree_metadata"])
        elif files.AGGREGATE in names:
            return reader.annotated(msgpack_tree.read(root / files.AGGREGATE, reader.arrays))
        else:
            reader.from_arrays()
        checkpoint = reader.annotated(of_tree("orbax", root, reader.tensors, reader.containers))
        checkpoint.metadata = step_record.custom_metadata(metadata)
        return checkpoint


class _Tree:
    """The leaves and containers of a pytree, gathered from whichever files its generation of Orbax wrote."""

    def __init__(self, root: Location, names: Sequence[str], open_arrays: Callable[[], Arrays]) -> None:
        self.root = root
        self.names = names
        self._opened: dict[str, Source] = {}
        self._open_arrays = open_arrays
        self._arrays: Arrays | None = None
        self.tensors: list[TensorRecord] = []
        self.containers: dict[Path, Container] = {}
        self.strings = self._json(files.STRINGS, MapOf(str))

    def arrays(self) -> Arrays:
        self._arrays = self._arrays or self._open_arrays()
        return self._arrays

    def _json(self, name: str, schema: Schema) -> dict[str, Any]:
        if name.partition("/")[0] not in self.names:
            return {}
        with parsing(self.root / name):
            return dict(load_json((self.root / name).read(), schema, self.root / name))

    def from_metadata(self, entries: Mapping[str, Any]) -> None:
        limits.check(len(entries), limits.TENSORS, "the number of tensors", self.root)
        aggregated: dict[str, TensorRecord] | None = None
        if self.root.remote and MANIFEST not in self.names:
            self._open_together(
                ".".join(str(key["key"]) for key in entry["key_metadata"]) for entry in entries.values()
            )
        for entry in entries.values():
            path = self._path(entry["key_metadata"])
            key = ".".join(map(str, path))
            value = entry["value_metadata"]
            kind = value["value_type"]
            if kind in files.EMPTY_KINDS:
                self.containers[path] = files.EMPTY_KINDS[kind]
            elif value.get("skip_deserialize"):
                if aggregated is None:
                    inside = msgpack_tree.read(self.root / files.AGGREGATE, self.arrays).tensors
                    aggregated = {".".join(map(str, tensor.path)): tensor for tensor in inside}
                if found := aggregated.get(key):
                    self.tensors.append(TensorRecord("", found.source, path, key, kind=found.kind))
                else:
                    self._add_lost(path, key, files.AGGREGATE)
            elif kind != "string":
                source = self._array(key)
                is_scalar = kind == "scalar" and not source.shape
                self.tensors.append(TensorRecord("", source, path, key, kind=Kind.SCALAR if is_scalar else Kind.ARRAY))
            elif key in self.strings:
                self.tensors.append(python_value(path, self.strings[key], key))
            else:
                self._add_lost(path, key, files.STRINGS)
        if shared := [key for key, uses in Counter(tensor.key for tensor in self.tensors).items() if uses > 1]:
            raise FormatError(
                f"{self.root}: Orbax wrote several leaves to the one array {shared[0]!r}, so all but one are lost. "
                "Save it again with no dots in keys, or with bridge.jax.save"
            )

    def _array(self, key: str) -> Source:
        return self._opened.pop(key, None) or unreadable.deferring(self.root, partial(self.arrays().open, key))

    def _open_together(self, keys: Iterable[str]) -> None:
        """Where each array is a folder, opening it takes requests of its own."""
        present = set(self.names)
        folders = list({key for key in keys if key.partition("/")[0] in present})
        if folders:
            self.arrays()
            self._opened = dict(zip(folders, self.root.each(self._array, folders), strict=True))

    def _add_lost(self, path: Path, key: str, file: str) -> None:
        lost = unreadable.broken(self.root, f"tensor {key!r} is missing from the file {file}")
        self.tensors.append(TensorRecord("", lost, path, key))

    def _path(self, keys: list[Any]) -> Path:
        limits.check(len(keys), limits.NESTING, "the nesting of a name", self.root)
        path: Path = ()
        for key in keys:
            text = str(key["key"])
            if key["key_type"] != files.SEQUENCE_KEY:
                path = (*path, text)
            elif text.isdecimal() and len(text) < 10:
                self.containers[path] = Container.LIST
                path = (*path, int(text))
            else:
                raise Malformed(f"{text!r} is not a position in a list")
        return path

    def from_arrays(self) -> None:
        """With no record of the tree, the dots in the arrays' names are all that is left of it."""
        names = self.arrays().names()
        self._open_together(names)
        self.tensors = [TensorRecord("", self._array(name), tuple(name.split(".")), name) for name in names]
        self.tensors += [python_value(tuple(key.split(".")), text, key) for key, text in self.strings.items()]
        if not self.tensors:
            raise DamagedError(
                f"{self.root} has neither {files.TREE} nor any array. If it was just removed, open the run again"
            )
        self.containers = tree.arrange(self.tensors, self.root)

    def annotated(self, checkpoint: CheckpointRecord) -> CheckpointRecord:
        """Adds layouts, and marks PRNG keys."""
        shardings = self._json(files.SHARDING, dict)
        key_impls = {}
        for name in (self.root / files.ARRAY_METADATA).names()[:1]:
            for entry in self._json(f"{files.ARRAY_METADATA}/{name}", _ARRAY_METADATA)["array_metadatas"]:
                extra = entry["array_metadata"].get("ext_metadata") or {}
                if "random_key_impl" in extra:
                    key_impls[entry["array_metadata"]["param_name"]] = str(extra["random_key_impl"])
        if not shardings and not key_impls:
            return checkpoint
        for tensor in checkpoint.tensors:
            name = ".".join(map(str, tensor.path))
            if name in key_impls and tensor.source.dtype == "uint32" and tensor.shape:
                tensor.kind, tensor.key_impl = Kind.PRNG_KEY, key_impls[name]
            if sharding := shardings.get(base64.urlsafe_b64encode(name.encode()).decode(), shardings.get(name)):
                tensor.layout = _layout(sharding, tensor.shape)
        return checkpoint


def _layout(text: str, shape: tuple[int, ...]) -> Layout | None:
    """A sharding is only a hint at a placement: one that names devices, or makes no sense, is left out."""
    with suppress(BridgeError, ValueError, LookupError, TypeError, RecursionError):
        sharding = json.loads(text)
        layout = Layout(Mesh(sharding["axis_names"], sharding["shape"]), sharding["partition_spec"])
        if shard_shape(layout, shape) is not None:
            return Layout(layout.mesh, split_axes(layout, len(shape)))
    return None
