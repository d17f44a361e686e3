"""What is in an HDF5 file. h5py parses it, and is never allowed to look outside it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import h5py  # type: ignore[import-untyped]
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t, h5z

from bridge.core import dtypes, limits, regions
from bridge.core.errors import BridgeError, FormatError, Malformed, damaged, parsing
from bridge.core.regions import Region, Shape
from bridge.core.sources import Source, objects
from bridge.formats import unreadable
from bridge.formats.keras import hdf5_headers
from bridge.formats.keras.hdf5_strings import Guarded
from bridge.storage.extents import Extent, ExtentRange

_ATTRIBUTES = re.compile(r"(layer|weight)_names\d*|(model|training)_config|keras_version|backend|name|nb_layers")
_BUILT_IN_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF)
_OF_H5PY = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError)
_LARGEST_CHUNK = 1 << 30


@dataclass
class Contents:
    """The datasets and groups of an HDF5 file, by their paths, which have no slash at either end."""

    datasets: dict[str, Source] = field(default_factory=dict)
    groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # with the attributes that Keras writes

    def texts(self, group: str, attribute: str) -> list[str]:
        """Keras splits a long list among `name0`, `name1` and so on."""
        own = self.groups.get(group, {})
        found = list(own.get(attribute, ()))
        number = 0
        while attribute not in own and f"{attribute}{number}" in own:
            found += own[f"{attribute}{number}"]
            number += 1
        return found

    def text(self, group: str, attribute: str) -> str:
        return "".join(self.texts(group, attribute))


def contents(extent: Extent) -> Contents:
    found = Contents()
    seen = set()
    hdf5_headers.fetch(extent)
    with _opened(pages := Guarded(extent)) as file:
        due = [("", h5o.open(file.id, b"/"))]
        while due:
            path, group = due.pop()
            if group in seen:
                raise Malformed(f"the group {path!r} is linked in two places")
            seen.add(group)
            limits.check(path.count("/"), limits.NESTING, "the nesting of a name", extent.file)
            limits.check(len(seen) + len(found.datasets), limits.TENSORS, "the number of objects", extent.file)
            found.groups[path] = _attributes(group, pages)
            if extent.file.remote:  # for groups of a later kind than `fetch` follows
                addresses = [group.links.get_info(name).u for name in group]
                extent.prefetch(range(address, address + hdf5_headers.HEADERS_BYTES) for address in addresses)
            for name in group:
                inner = f"{path}/{name.decode()}".removeprefix("/")
                limits.check(len(inner), limits.NAME_LENGTH, "the length of a name", extent.file)
                if b"/" in name or group.links.get_info(name).type != h5l.TYPE_HARD:
                    raise _refused(extent, inner, "is an external or symbolic link")
                child = h5o.open(group, name)
                if isinstance(child, h5g.GroupID):
                    due.append((inner, child))
                elif isinstance(child, h5d.DatasetID):
                    found.datasets[inner] = _source(child, inner, extent)
    return found


@contextmanager
def _opened(pages: Guarded) -> Iterator[Any]:
    """h5py reports bad bytes with Python's own exceptions, so nothing but calls to it belongs in the block."""
    try:
        with h5py.File(pages, "r") as file:
            yield file
    except (BridgeError, Malformed):
        raise
    except _OF_H5PY as error:
        raise Malformed(f"HDF5 cannot read it ({error})") from error


def _refused(extent: Extent, path: str, cause: str) -> FormatError:
    return FormatError(
        f"{extent.file}: {path!r} {cause}. Keras writes no such thing, and to follow it could read other files or run "
        "code. If you trust the file, copy its values into a plain one with h5py"
    )


def _attributes(group: Any, pages: Guarded) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    if not h5a.get_num_attrs(group):  # most have none, and this is the quick way to tell
        return found
    low, high = h5g.get_objinfo(group).objno  # its address, in two parts on Windows
    pages.check_attributes(low + (high << 32))
    attributes, extent = h5py.Group(group).attrs, pages.extent
    for name in attributes:
        if isinstance(name, str) and _ATTRIBUTES.fullmatch(name):
            stored = attributes.get_id(name)
            if stored.shape is None or not _is_text(stored.get_type()):  # an empty list of names has floats
                found[name] = []
                continue
            limits.check(prod(stored.shape), extent.size, "the length of an attribute", extent.file)
            items = np.asarray(attributes[name], object).flat
            found[name] = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    return found


def _is_text(stored_type: Any) -> bool:
    return bool(stored_type.get_class() == h5t.STRING)


def _source(dataset: Any, path: str, extent: Extent) -> Source:
    options = dataset.get_create_plist()
    if options.get_layout() == h5d.VIRTUAL or options.get_external_count():
        raise _refused(extent, path, "has external or virtual storage")
    for number in range(options.get_nfilters()):
        if (code := options.get_filter(number)[0]) not in _BUILT_IN_FILTERS:
            raise _refused(extent, path, f"needs the plug-in filter {code}")
    shape, stored_type = limits.checked_shape(dataset.shape or ()), dataset.get_type()
    dtype = None if dataset.shape is None else _dtype_of(stored_type)
    if dtype is None:
        return unreadable.unsupported(extent.file, path, "has an HDF5 type that is not supported", shape)
    chunk = options.get_chunk() if options.get_layout() == h5d.CHUNKED else None
    if chunk is None:
        is_written = not prod(shape) or dataset.get_storage_size() > 0
    else:
        is_written = len(chunk) == len(shape) and all(chunk) and dataset.get_num_chunks() >= _chunk_count(shape, chunk)
        limits.check(prod(chunk) * dtypes.ITEMSIZE[dtype], _LARGEST_CHUNK, "the size of a chunk", extent.file)
    if not is_written:  # HDF5 would give zeros
        return unreadable.broken(extent.file, "the values were never written, or only in part", shape, dtype)
    is_plain = dtype == "bfloat16" or (
        dtype != "string" and stored_type == h5t.py_create(np.dtype(dtype), logical=True)
    )
    if is_plain and options.get_layout() == h5d.CONTIGUOUS:
        source = ExtentRange(extent, dataset.get_offset() or 0, shape, dtype)
        if source.nbytes and source.nbytes != dataset.get_storage_size():
            return unreadable.broken(extent.file, f"the size of {path!r} does not fit its shape", shape, dtype)
        return source
    return ThroughH5py(extent, path, shape, dtype, chunk)


def _chunk_count(shape: Shape, chunk: Shape) -> int:
    return prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def _dtype_of(stored_type: Any) -> str | None:
    if _is_text(stored_type):
        return "string"
    if stored_type.get_class() == h5t.OPAQUE:  # NumPy has no bfloat16, and Keras no other such type of this size
        return "bfloat16" if stored_type.get_size() == 2 else None
    try:
        dtype = stored_type.dtype
    except (TypeError, ValueError):
        return None
    return dtype.name if dtype.kind in "biufc" and dtype.name in dtypes.ITEMSIZE else None


class ThroughH5py(Source):
    """A dataset that is not a plain run of bytes: compressed, chunked, big-endian or of strings."""

    def __init__(self, extent: Extent, path: str, shape: Shape, dtype: str, chunk: Shape | None) -> None:
        self.extent, self.path, self.shape, self.dtype = extent, path, shape, dtype
        self.grain = chunk and tuple(max(1, min(pair)) for pair in zip(chunk, shape, strict=True))
        self.checksummed = extent.checksummed

    def check_shared_checksum(self) -> None:
        self.extent.check()

    def check_size(self) -> None:
        if prod(self.shape) * dtypes.ITEMSIZE[self.dtype] > self.extent.size * limits.EXPANSION:
            raise damaged(self.extent.file, f"it is too small to hold {dtypes.describe(self.dtype, self.shape)}")

    def read_into(self, region: Region, out: np.ndarray) -> None:
        with parsing(self.extent.file), _opened(pages := Guarded(self.extent)) as file:
            dataset = file[self.path]
            if dataset.dtype.hasobject and (address := dataset.id.get_offset()):
                pages.check_dataset(address, dataset.id.get_storage_size())
            values = dataset[regions.index(region) if region else ()]
        self.extent.check_in_time()
        if self.dtype == "string":
            out[...] = objects([bytes(item) for item in np.asarray(values, object).flat], out.shape)
        else:
            out[...] = np.asarray(values).view(out.dtype) if self.dtype == "bfloat16" else values
