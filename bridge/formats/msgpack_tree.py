"""Reads a tree in Flax's msgpack encoding: Flax's own files, old Orbax aggregates and T5X checkpoints."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any

import msgpack

from bridge.core import dtypes, limits, views
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import DamagedError, Malformed, parsing
from bridge.core.sources import Source
from bridge.core.tensor import Path, TensorRecord, python_value
from bridge.core.tree import Container
from bridge.formats.ranges import FileRange
from bridge.formats.schema import conforming
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.zarr.arrays import Arrays

_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_SIZED_EXTENSIONS, _FIXED_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}, {0xD4 + n: 1 << n for n in range(5)}
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")
_SPEC = {"kvstore": (dict, str), "path?": (str, NoneType), "metadata?": dict}


class _Scanner:
    """Unpacks the tree but steps over array data, noting only where it lies."""

    def __init__(self, file: Location) -> None:
        self.file, self.stream = file, file.open()
        self.size = self.stream.seek(0, io.SEEK_END)
        self.values = 0
        self._seek(0)

    def _seek(self, at: int) -> None:
        if at > self.size:
            raise Malformed("it is truncated")
        self.start = self.fed = at
        self.unpacker = msgpack.Unpacker(self, read_size=256, max_buffer_size=limits.METADATA_BYTES)

    @property
    def at(self) -> int:
        return self.start + int(self.unpacker.tell())

    def _peek(self, at: int, size: int) -> bytes:
        self.stream.seek(at)
        return self.stream.read(size)

    def read(self, size: int) -> bytes:
        data = self._peek(self.fed, size)
        self.fed += len(data)
        return data

    def value(self, depth: int = 0) -> Any:
        self.values += 1
        limits.check(depth, limits.NESTING, "the nesting of the tree", self.file)
        limits.check(self.values, 4 * limits.TENSORS, "the number of values", self.file)
        head = self._peek(self.at, 6)
        if not head:
            raise Malformed("it is truncated")
        if head[0] in _MAPS:
            return {self._key(depth): self.value(depth + 1) for _ in range(self._next(self.unpacker.read_map_header))}
        if head[0] in _LISTS:
            return [self.value(depth + 1) for _ in range(self._next(self.unpacker.read_array_header))]
        if head[0] not in _SIZED_EXTENSIONS and head[0] not in _FIXED_EXTENSIONS:
            return self._next(self.unpacker.unpack)
        width = _SIZED_EXTENSIONS.get(head[0], 0)
        size = int.from_bytes(head[1 : 1 + width], "big") or _FIXED_EXTENSIONS.get(head[0], 0)
        self._seek(self.at + width + 2)
        end = self.at + size
        found = self._extension(head[1 + width], depth)
        if self.at != end:
            raise Malformed("an array does not fill its record")
        return found

    @staticmethod
    def _next(unpack: Callable[[], Any]) -> Any:
        try:
            return unpack()
        except (msgpack.UnpackException, ValueError) as error:
            raise Malformed(f"it is truncated, or not msgpack ({type(error).__name__})") from error

    def _key(self, depth: int) -> str | int:
        key = self.value(depth + 1)
        if isinstance(key, bool) or not isinstance(key, str | int):
            raise Malformed(f"the key {key!r} is neither text nor an integer")
        return key

    def _extension(self, code: int, depth: int) -> Any:
        if code == _COMPLEX:
            parts = conforming(self.value(depth + 1), [(int, float)], "a complex number")
            if len(parts) != 2:
                raise Malformed("a complex number does not have two parts")
            return complex(*parts)
        if code == _TUPLE:
            return tuple(conforming(self.value(depth + 1), list, "a tuple"))
        if code not in (_ARRAY, _NUMPY_SCALAR) or self._next(self.unpacker.read_array_header) != 3:
            raise Malformed(f"it has a msgpack extension of type {code}, which Flax does not write")
        shape = limits.checked_shape(conforming(self.value(depth + 1), [int], "a shape"))
        dtype = self.value(depth + 1)
        head = self._peek(self.at, 5)
        if not head or head[0] not in _BINARIES:
            raise Malformed("an array has no bytes")
        width = _BINARIES[head[0]]
        dtype = dtypes.known(dtype.decode() if isinstance(dtype, bytes) else dtype)
        source = FileRange(self.file, self.at + 1 + width, shape, dtype)
        if dtype in dtypes.OPAQUE or source.nbytes != int.from_bytes(head[1 : 1 + width], "big"):
            raise Malformed(f"an array of {dtypes.describe(dtype, shape)} has the wrong number of bytes")
        self._seek(source.offset + source.nbytes)
        return source


def read(file: Location, arrays: Callable[[], Arrays]) -> CheckpointRecord:
    """`arrays` opens those beside the file, to which its leaves may refer."""
    tensors: list[TensorRecord] = []
    containers: dict[Path, Container] = {}
    format = "flax"

    def visit(node: Any, path: Path) -> None:
        nonlocal format
        if isinstance(node, dict) and node.get(_CHUNKED) is True:
            node = _joined(node)
        elif isinstance(node, dict) and isinstance(node.get("driver"), str) and "kvstore" in node:
            node, format = _from_spec(node, file, arrays()), "t5x"
        elif isinstance(node, str) and node.startswith(_PLACEHOLDERS):
            node, format = arrays().open(node.partition("://")[2]), "orbax"
        if isinstance(node, dict | list | tuple):
            if not node or not isinstance(node, dict) or "0" in node:
                containers[path] = Container(type(node).__name__)
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                visit(child, (*path, key))
        elif node is None:
            containers[path] = Container.NONE
        else:
            tensors.append(TensorRecord("", node, path) if isinstance(node, Source) else python_value(path, node))

    with parsing(file):
        scanner = _Scanner(file)
        root = scanner.value()
        if scanner.at != scanner.size:
            raise Malformed("it goes on after the end of its tree")
        visit(root, ())
        return of_tree(format, file, tensors, containers)


def _in_order(items: Any) -> list[Any]:
    if isinstance(items, dict) and items.keys() == {str(i) for i in range(len(items))}:
        return [items[str(i)] for i in range(len(items))]
    return list(conforming(items, [object], "a large array"))


def _joined(node: Mapping[str, Any]) -> Source:
    """Flax cuts an array over 1 GiB into flat chunks."""
    chunks = _in_order(node.get("chunks"))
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
