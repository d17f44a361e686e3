"""Reads a tree in Flax's msgpack encoding: Flax's own files, old Orbax aggregates and T5X checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgpack

from bridge.core import dtypes, limits, tree, views
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import DamagedError, parsing
from bridge.core.sources import Source
from bridge.core.tensor import Path, Tensor, python_value
from bridge.formats.ranges import FileRange
from bridge.storage.location import Location

if TYPE_CHECKING:
    from bridge.formats.orbax.arrays import Arrays

_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_SIZED_EXTENSIONS, _FIXED_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}, {0xD4 + n: 1 << n for n in range(5)}
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")
_WINDOW_BYTES = 64 << 10


class _Scanner:
    """Unpacks the tree but steps over array data, noting only where it lies."""

    def __init__(self, file: Location) -> None:
        file.require(0)
        self.file, self.size, self.stamp = file, file.size() or 0, file.stamp()
        self.window, self.window_at = b"", 0
        self.values = 0
        self._seek(0)

    def _seek(self, at: int) -> None:
        if at > self.size:
            raise ValueError("it is truncated")
        self.start = self.fed = at
        self.unpacker = msgpack.Unpacker(self, read_size=256, max_buffer_size=limits.METADATA_BYTES)

    @property
    def at(self) -> int:
        return self.start + int(self.unpacker.tell())

    def _peek(self, at: int, size: int) -> bytes:
        size = min(size, self.size - at)
        if not self.window_at <= at <= self.window_at + len(self.window) - size:
            self.window_at, self.window = at, self.file.read_range(at, min(max(size, _WINDOW_BYTES), self.size - at))
        return self.window[at - self.window_at : at - self.window_at + size]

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
            raise ValueError("it is truncated")
        if head[0] in _MAPS:
            return {self.value(depth + 1): self.value(depth + 1) for _ in range(self.unpacker.read_map_header())}
        if head[0] in _LISTS:
            return [self.value(depth + 1) for _ in range(self.unpacker.read_array_header())]
        if head[0] not in _SIZED_EXTENSIONS and head[0] not in _FIXED_EXTENSIONS:
            return self.unpacker.unpack()
        width = _SIZED_EXTENSIONS.get(head[0], 0)
        size = int.from_bytes(head[1 : 1 + width], "big") or _FIXED_EXTENSIONS.get(head[0], 0)
        self._seek(self.at + width + 2)
        end = self.at + size
        found = self._extension(head[1 + width], depth)
        if self.at != end:
            raise ValueError("an array does not fill its record")
        return found

    def _extension(self, code: int, depth: int) -> Any:
        if code == _COMPLEX:
            return complex(*self.value(depth + 1))
        if code == _TUPLE:
            return tuple(self.value(depth + 1))
        if code not in (_ARRAY, _NUMPY_SCALAR) or self.unpacker.read_array_header() != 3:
            raise ValueError(f"it has a msgpack extension of type {code}, which Flax does not write")
        shape, dtype = limits.checked_shape(self.value(depth + 1)), self.value(depth + 1)
        head = self._peek(self.at, 5)
        width = _BINARIES[head[0]]
        dtype = dtypes.known(dtype.decode() if isinstance(dtype, bytes) else dtype)
        source = FileRange(self.file, self.at + 1 + width, shape, dtype, self.stamp)
        if dtype in dtypes.OPAQUE or source.nbytes != int.from_bytes(head[1 : 1 + width], "big"):
            raise ValueError(f"an array of {dtypes.describe(dtype, shape)} has the wrong number of bytes")
        self._seek(source.offset + source.nbytes)
        return source


def read(file: Location, arrays: Callable[[], Arrays]) -> Checkpoint:
    """`arrays` opens those beside the file, to which its leaves may refer."""
    tensors: list[Tensor] = []
    containers: dict[Path, str] = {}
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
                containers[path] = type(node).__name__
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                if type(key) not in (str, int):
                    raise ValueError(f"the key {key!r} is neither text nor an integer")
                visit(child, (*path, key))
        elif node is None:
            containers[path] = "none"
        else:
            tensors.append(Tensor("", node, path) if isinstance(node, Source) else python_value(path, node))

    with parsing(file):
        scanner = _Scanner(file)
        try:
            root = scanner.value()
        except msgpack.UnpackException as error:
            raise ValueError(f"it is truncated, or not msgpack ({type(error).__name__})") from error
        if scanner.at != scanner.size:
            raise ValueError("it goes on after the end of its tree")
        visit(root, ())
        return assemble(format, file, tensors, containers)


def _in_order(items: Any) -> list[Any]:
    return [items[str(i)] for i in range(len(items))] if isinstance(items, dict) else list(items)


def _joined(node: Mapping[str, Any]) -> Source:
    """Flax cuts an array over 1 GiB into flat chunks."""
    chunks = _in_order(node["chunks"])
    if any(len(chunk.shape) != 1 or chunk.dtype != chunks[0].dtype for chunk in chunks):
        raise ValueError("the chunks of a large array do not match")
    return views.reshaped(views.concatenated(chunks, 0), limits.checked_shape(_in_order(node["shape"])))


def _from_spec(spec: Mapping[str, Any], file: Location, arrays: Arrays) -> Source:
    """Of a TensorStore spec in a T5X file only a relative path and the metadata are used: it is never opened."""
    kvstore = spec["kvstore"] if isinstance(spec["kvstore"], dict) else {"path": spec["kvstore"]}
    path = "/".join(part.rstrip("/") for part in (kvstore.get("path"), spec.get("path")) if part)
    if spec["driver"] != "zarr" or kvstore.get("driver", "file") not in ("file", "gfile") or "://" in path:
        raise DamagedError(
            f"{file} refers to data outside the checkpoint ({kvstore}). Such references are not followed"
        )
    metadata = {"dtype": spec["dtype"], **spec["metadata"]} if "dtype" in spec and "metadata" in spec else None
    return arrays.open(path, metadata)


def assemble(format: str, where: Location, tensors: Sequence[Tensor], containers: dict[Path, str]) -> Checkpoint:
    """Names the tensors of a tree that came from a file, and checks that it is one."""
    tree.name_by_paths(tensors, containers)
    tree.build(((tensor._path, None) for tensor in tensors), containers)
    return Checkpoint(format, str(where), tensors, containers)
