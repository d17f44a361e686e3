"""Writes the store. Tasks write the data files; one process then writes the index and the metadata."""

from __future__ import annotations

import base64
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import Any

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.layout import shard_shape
from bridge.core.regions import Region, Shape
from bridge.core.sources import Mosaic, Shards
from bridge.core.tensor import TensorRecord
from bridge.formats import description, destinations
from bridge.formats.orbax import files, ownership, step_record, store_destinations
from bridge.formats.orbax.chunk_tasks import CHUNK_BYTES, Piece, WriteChunks, chunk_shape
from bridge.formats.orbax.stock_files import OrbaxTree
from bridge.formats.orbax.store_reader import STAND_INS
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.formats.writer_protocol import Draft, Order, Share, Writer, Written
from bridge.formats.zarr import metadata, ocdbt
from bridge.formats.zarr.file_names import MANIFEST
from bridge.reads import families
from bridge.reads.shard_regions import Divided
from bridge.storage import folder_moves
from bridge.storage.commits import DATA_FOLDER
from bridge.storage.local import LocalPath
from bridge.storage.local_transactions import LocalFolder
from bridge.storage.paths import locate
from bridge.storage.transaction import FolderTransaction

_CHUNKS_PER_PART, _SMALLEST_CHUNK = 64, 16 << 10  # more chunks than the one allows must each be as large as the other


class StoreWriter(Writer):
    """The writer of the store, as a folder of its own or as an item of a step.

    Locally a new step is staged whole. In a bucket the item commits by itself, for the caller to record in the step.
    """

    transaction: FolderTransaction

    def __init__(self, checkpoint: CheckpointRecord, order: Order) -> None:
        self.checkpoint = checkpoint
        self.order = order
        self.orbax_tree = OrbaxTree(checkpoint)
        self.pieces = list(map(_piece, checkpoint.tensors, self.orbax_tree.arrays))
        self.root = order.destination / order.item if order.item else order.destination
        self.started = time.time_ns()
        if self.root.remote:
            self.transaction = destinations.folder_transaction(self.root, self.check, ownership.is_task_file)
            self.transaction.look_ahead = partial(store_destinations.look_ahead, order)
        else:
            self.transaction = LocalFolder(order.destination, self.check, order.item, self._join_the_other)

    def check(self) -> None:
        store_destinations.check(self.order)

    @contextmanager
    def staged(self) -> Iterator[Draft]:
        if self.order.item:
            store_destinations.record_committed_items(self.order.destination)
        with super().staged() as draft:
            yield draft

    def token(self) -> str:
        store_destinations.reopen_unfinished_item(self.order)
        return super().token()

    def _join_the_other(self, staged: LocalPath, scratch: LocalPath) -> bool:
        step, item = self.order.destination, self.order.item
        if not (item and ownership.has_items_besides(step, item)):
            return False
        folder_moves.move(staged / item, LocalPath(self.root.url), scratch)
        step_record.add_item(step, item, self.checkpoint.metadata)
        return True

    def tasks(self, draft: Draft, share: Share) -> list[WriteChunks]:
        """A tensor that is spread over the processes is written by those that own its shards."""
        whole, own_shards = [], []
        for piece in self.pieces:
            if isinstance(piece.source, Shards) and piece.source.owned is not None:
                own_shards.append(_part(piece, piece.source.owned))
            else:
                whole.append(piece)
        pieces = [piece for piece in (*share.of(whole, _size), *own_shards) if piece.nbytes]
        order = self.order
        folder = self.root / DATA_FOLDER if self.root.remote else locate(draft.root)
        return [
            WriteChunks(folder, draft.token, f"{share.rank}-{number}", group, order.block_bytes)
            for number, group in enumerate(families.batches(pieces, _size, order.task_bytes))
        ]

    def commit(self, draft: Draft, written: Written) -> None:
        item, metadata = self.order.item, self.checkpoint.metadata
        is_whole_step = bool(item) and not self.root.remote
        inside = f"{item}/" if is_whole_step else ""
        contents = {inside + name: data for name, data in self._files_of_the_tree(draft, written).items()}
        if is_whole_step:
            contents[files.MARKER] = files.MARKER_TEXT
        if is_whole_step or not item:
            contents[files.STEP] = step_record.dumps(item, metadata, self.started)
        for path in {place[0] for place in written.values()}:
            self.transaction.add(inside + path, path.removeprefix(f"{DATA_FOLDER}/"))
        self.transaction.write(contents)
        self.transaction.commit(files.MARKER, ownership.is_of_a_tree)

    def _files_of_the_tree(self, draft: Draft, written: Written) -> dict[str, bytes]:
        """All but those that the tasks wrote."""
        uuid = ocdbt.new_uuid()
        node_file = f"{DATA_FOLDER}/{draft.token}{os.urandom(4).hex()}-index"
        manifest, nodes = ocdbt.build(self._values(written), uuid, node_file)
        for_orbax = self.orbax_tree.files([piece.chunk for piece in self.pieces])
        sidecar = description.dumps(self._sidecar(uuid, for_orbax))
        for data in (sidecar, *for_orbax.values()):
            destinations.readable(data, self.root)
        return {
            files.SIDECAR: sidecar,
            node_file: nodes,
            MANIFEST: manifest,
            files.MARKER: files.MARKER_TEXT if self.order.is_step else files.MARKER_TEXT_OF_NO_STEP,
            **for_orbax,
        }

    def _values(self, written: Written) -> dict[bytes, ocdbt.NewValue]:
        """The database's: where each chunk is, and the metadata of each array."""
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
        return values

    def _sidecar(self, uuid: bytes, for_orbax: Mapping[str, bytes]) -> dict[str, Any]:
        checkpoint = self.checkpoint
        tf_keys = tf_keys_of(checkpoint)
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
    if not source.depth and tensor.layout is None:  # stored as a whole, as most are
        chunk = chunk_shape(source.shape, source.shape, dtypes.ITEMSIZE[source.dtype])
        return Piece(tensor.name, array, source, chunk, [regions.whole(source.shape)], nbytes)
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
