"""Writes the store. Tasks write the data files; one process then writes the index and the metadata."""

from __future__ import annotations

import base64
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import gcd
from typing import Any

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError, DestinationError, StorageError
from bridge.core.layout import shard_shape
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic, Shards
from bridge.core.tensor import TensorRecord
from bridge.formats import description, destinations
from bridge.formats.orbax import files, ownership, step_record
from bridge.formats.orbax.chunk_tasks import CHUNK_BYTES, Piece, WriteChunks, chunk_shape
from bridge.formats.orbax.stock_files import OrbaxTree
from bridge.formats.orbax.store_reader import STAND_INS
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.formats.writer_protocol import Draft, Order, Share, Writer, Written
from bridge.formats.zarr import metadata, ocdbt
from bridge.formats.zarr.file_names import MANIFEST
from bridge.reads import families
from bridge.reads.shard_regions import Divided
from bridge.storage import commits
from bridge.storage.local import LocalPath
from bridge.storage.location import Location
from bridge.storage.paths import locate

_CHUNKS_PER_PART, _SMALLEST_CHUNK = 64, 16 << 10  # more chunks than the one allows must each be as large as the other


class StoreWriter(Writer):
    """A draft's token starts the name of each of its data files."""

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        self.checkpoint, self.order = checkpoint, order
        self.orbax_tree = OrbaxTree(checkpoint)
        self.pieces = list(map(_piece, checkpoint.tensors, self.orbax_tree.arrays))

    def check(self) -> None:
        destination, overwrite = self.order.destination, self.order.overwrite
        if destination.remote and (names := commits.contents(destination)):
            roots = ownership.trees_of(destination)
            root = self._root_in(destination)
            if roots == [root] and ownership.is_only_our_data(root, commits.contents(root)):
                return  # left by a writer that died or is about to lose the race, beside any relayed shards
            if overwrite:
                is_stock = step_record.is_uncommitted(destination, names) and not ownership.strangers(destination)
                if is_stock or (files.MARKER not in names and ownership.is_ours(destination)):
                    return
                raise destinations.not_in_a_bucket(destination)
        if self._was_begun_by_another():
            destinations.check_folder(self._root_in(destination), False, ownership.strangers)
        else:
            destinations.check_folder(destination, overwrite, ownership.strangers)

    def _was_begun_by_another(self) -> bool:
        """Whether another process has made the step since this save began, with an item of its own."""
        step, item = self.order.destination, self.order.item
        return bool(item) and not step.remote and ownership.has_items_besides(step, item)

    def _join_the_other(self, staged: LocalPath) -> bool:
        if not self._was_begun_by_another():
            return False
        (staged / self.order.item).rename(self._root_in(self.order.destination))
        step_record.add_item(self.order.destination, self.order.item, self.checkpoint.metadata)
        return True

    def _root_in(self, folder: Location) -> Location:
        return folder / self.order.item if self.order.item else folder

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        with commits.new_folder(self.order.destination, self.check, self._join_the_other) as folder:
            root = self._root_in(folder)
            draft, data = Draft(root.url, os.urandom(8).hex()), root / "d"
            if folder.remote and self.order.overwrite:
                for stale in (root / files.MARKER, root / files.SIDECAR):  # of a writer that died while committing
                    stale.remove()
            data.make_dir()
            started = time.time_ns()
            try:
                yield draft
            except BaseException as error:
                if folder.remote and not isinstance(error, StorageError):
                    with suppress(BridgeError):
                        _remove(data, data.names(draft.token))
                raise
            self._mark_finished(folder, root, started)
            if folder.remote:
                _remove(data, (name for name in data.names() if not name.startswith(draft.token)))

    def _mark_finished(self, folder: Location, root: Location, started: int) -> None:
        step_record.write(folder, self.order.item, self.checkpoint.metadata, started)
        for marked in dict.fromkeys([root, folder]):
            (marked / files.MARKER).write(b"Checkpoint commit was successful\n")

    def tasks(self, draft: Draft, share: Share) -> list[WriteChunks]:
        """A tensor that is spread over the processes is written by those that own its shards."""
        whole, own_shards = [], []
        for piece in self.pieces:
            if isinstance(piece.source, Shards) and piece.source.owned is not None:
                own_shards.append(_part(piece, piece.source.owned))
            else:
                whole.append(piece)
        pieces = [piece for piece in (*share.of(whole, _size), *own_shards) if piece.nbytes]
        root, order = locate(draft.root), self.order
        file_bytes = order.task_bytes if root.remote else None
        return [
            WriteChunks(root, f"d/{draft.token}-{share.rank}-{number}", group, order.block_bytes, file_bytes)
            for number, group in enumerate(families.batches(pieces, _size, order.task_bytes))
        ]

    def commit(self, draft: Draft, written: Written) -> None:
        root = locate(draft.root)
        values: dict[bytes, ocdbt.NewValue] = {key.encode(): tuple(place) for key, place in written.items()}
        expected = 0
        for piece in self.pieces:
            source = piece.source
            shape = (piece.nbytes,) if source.dtype in dtypes.OPAQUE else source.shape
            dtype = STAND_INS.get(source.dtype, source.dtype)
            values[f"{piece.array}/zarr.json".encode()] = metadata.for_store(shape, dtype, piece.chunk)
            expected += 1 + (1 if shape == piece.chunk else regions.count_cells(shape, piece.chunk))
        if len(values) != expected:
            raise BridgeError(f"{expected - len(values)} chunks have no writer. Call save in every process")
        uuid, node_file = ocdbt.new_uuid(), f"d/{draft.token}-index"
        manifest, nodes = ocdbt.build(values, uuid, node_file)
        for_orbax = self.orbax_tree.files([piece.chunk for piece in self.pieces])
        sidecar = description.dumps(self._sidecar(uuid, for_orbax))
        if not root.remote:
            (root / files.SIDECAR).write(sidecar)
        elif not (root / files.SIDECAR).publish(sidecar, replace=False):
            raise DestinationError(f"another writer finished {root} first, and its checkpoint stands")
        for name, data in {node_file: nodes, **for_orbax, MANIFEST: manifest}.items():
            (root / name).parent.make_dir()
            (root / name).write(data)

    def _sidecar(self, uuid: bytes, for_orbax: Mapping[str, bytes]) -> dict[str, Any]:
        checkpoint, tf_keys = self.checkpoint, tf_keys_of(self.checkpoint)
        described = description.describe(checkpoint)
        for entry, tensor, piece in zip(described["tensors"], checkpoint.tensors, self.pieces, strict=True):
            entry["array"], entry["dtype"], entry["shape"] = piece.array, piece.source.dtype, piece.source.shape
            if tf_keys is not None:
                entry["key"] = tensor.key
        return described | {
            "tf_graph": None if tf_keys is None else base64.b64encode(tf_keys.graph or b"").decode(),
            "tf_names": tf_keys is not None and tf_keys.names_follow,
            "database": uuid.hex(),
            "files": {name: crc32c(data) for name, data in for_orbax.items()},
        }


def chunk_for(tensor: TensorRecord, parts: Sequence[Region], most_bytes: int | None) -> Shape | None:
    """A shape of chunk of which none lies in two parts. None if it would have to be too small."""
    shape, itemsize = tensor.shape, dtypes.ITEMSIZE[tensor.source.dtype]
    if len(parts) == 1:
        shard = (tensor.layout and shard_shape(tensor.layout, shape)) or shape
    else:
        shard = tuple(gcd(*(part[axis][0] for part in parts)) or dim for axis, dim in enumerate(shape))
        if regions.count_cells(shape, shard) > max(_CHUNKS_PER_PART * len(parts), tensor.nbytes // _SMALLEST_CHUNK):
            return None
    return chunk_shape(shape, shard, itemsize * -(-CHUNK_BYTES // (most_bytes or CHUNK_BYTES)))


def _piece(tensor: TensorRecord, array: str) -> Piece:
    source, nbytes = tensor.source, tensor.nbytes
    if source.dtype in dtypes.OPAQUE:
        return Piece(tensor.name, array, source, chunk_shape((nbytes,), (nbytes,), 1), [((0, nbytes),)], nbytes)
    if isinstance(source, Divided):
        return Piece(tensor.name, array, source, source.chunk, [region for region, _ in source.writers], nbytes)
    shape = source.shape
    shard = (tensor.layout and shard_shape(tensor.layout, shape)) or shape
    if tensor.layout is None and isinstance(source, Shards) and source.parts and nbytes:
        shard = source.parts[0][1].shape
    chunk = chunk_shape(shape, shard, dtypes.ITEMSIZE[source.dtype])
    # Shards in memory are cut one at a time; a file is best read straight through.
    boxes = regions.tiles(regions.whole(shape), shard) if isinstance(source, Mosaic) else [regions.whole(shape)]
    return Piece(tensor.name, array, source, chunk, boxes, nbytes)


def _size(piece: Piece) -> int:
    return piece.nbytes


def _part(piece: Piece, boxes: Sequence[Region]) -> Piece:
    for box in boxes:
        cuts = zip(box, piece.chunk, piece.source.shape, strict=True)
        if any(start % size or (stop % size and stop != dim) for (start, stop), size, dim in cuts):
            raise BridgeError(f"the shards of {piece.name!r} are uneven, so hosts would share a chunk. Reshard it")
    nbytes = sum(map(regions.volume, boxes)) * dtypes.ITEMSIZE[piece.source.dtype]
    return Piece(piece.name, piece.array, piece.source, piece.chunk, boxes, nbytes)


def _remove(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).remove()
