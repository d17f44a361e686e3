"""Finds the zarr arrays in a checkpoint's folder, whether in an OCDBT database or each in a folder of its own."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bridge.core import limits
from bridge.core.errors import DamagedError, parsing
from bridge.core.sources import Source
from bridge.formats import unreadable
from bridge.formats.zarr import metadata as zarr_metadata
from bridge.formats.zarr import ocdbt, values
from bridge.formats.zarr.chunks import Chunks, open_array
from bridge.formats.zarr.file_names import METADATA, is_array
from bridge.storage.location import Location

_MOST_METADATA_BYTES = 1 << 20
_MOST_FOLDER_DEPTH = 8  # keys with slashes nest folders


class Arrays:
    """A checkpoint's writer stores every chunk of an array with no fill value. Any other array may have gaps."""

    def __init__(self, root: Location, is_ocdbt: bool, all_written: bool, of_checkpoint: bool = False) -> None:
        self.root = root.pinned()
        self.all_written = all_written
        self.of_checkpoint = of_checkpoint
        self.index = ocdbt.Index(self.root) if is_ocdbt else None
        stored = self.index.values if self.index else {}
        self.values = {key.decode("utf-8", "surrogateescape"): value for key, value in stored.items()}
        self.keys = sorted(self.values)

    def names(self) -> list[str]:
        if self.index is None:
            return list(_array_folders(self.root, ""))
        return [name for name, _, file in (key.rpartition("/") for key in self.keys) if file in METADATA]

    def open(self, name: str, metadata: Mapping[str, Any] | None = None) -> Source:
        """`metadata` stands in where the array has none of its own."""
        try:
            return self._open(name, metadata)
        except zarr_metadata.UnknownDtype as error:
            return unreadable.of_unknown_dtype(self.root, name, error.args[0], ())

    def _open(self, name: str, metadata: Mapping[str, Any] | None) -> Source:
        if self.index is None:
            chunks = Chunks(self.root.pinned_with(name), name)
        else:
            chunks = Chunks(self.root, name)
            inside = self.keys[bisect_left(self.keys, name + "/") : bisect_left(self.keys, name + "0")]
            chunks.listed = {key[len(name) + 1 :]: self.values[key] for key in inside}
        for file in METADATA:
            if (value := chunks.get(file)) is not None:
                where = f"{chunks}/{file}"
                limits.check(values.size_of(value), _MOST_METADATA_BYTES, "the size of an array's metadata", where)
                data = values.read(value)
                self.root.refuse_pointer(data)
                with parsing(where):
                    return self._array(chunks, zarr_metadata.parse(data))
        if metadata is None:
            raise DamagedError(
                f"tensor {name!r}: {chunks} is missing its .zarray or zarr.json file, so its shape and dtype are "
                "lost. Copy the checkpoint again, hidden files included"
            )
        with parsing(chunks):
            return self._array(chunks, zarr_metadata.from_json(metadata))

    def _array(self, chunks: Chunks, metadata: zarr_metadata.Metadata) -> Source:
        if metadata.fill is None and not self.of_checkpoint:
            metadata = replace(metadata, fill=0)  # as TensorStore and zarr read it
        return open_array(chunks, metadata, self.all_written)


def _array_folders(folder: Location, prefix: str) -> Iterator[str]:
    for name in folder.names():
        child = folder / name
        if is_array(child):
            yield prefix + name
        elif prefix.count("/") < _MOST_FOLDER_DEPTH and child.is_dir():
            inside = child.names()
            is_chunk = [
                part == "c" or (part.replace(".", "").isdigit() and (child / part).is_file()) for part in inside
            ]
            if is_chunk and all(is_chunk):
                yield prefix + name  # chunks whose metadata is gone: opening it says so
            else:
                yield from _array_folders(child, f"{prefix}{name}/")
