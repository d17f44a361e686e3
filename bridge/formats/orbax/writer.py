"""Writes the store. Tasks write the data files; one process then writes the index and the metadata."""

from __future__ import annotations

import base64
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from bridge.core import dtypes, regions, tree
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError, DestinationError, StorageError
from bridge.core.layout import shard_shape
from bridge.core.packing import crc32c
from bridge.core.regions import Region
from bridge.core.sources import Mosaic, Shards
from bridge.core.tensor import Path, Tensor
from bridge.formats import description, writing
from bridge.formats.orbax import files, keys, ocdbt, zarr_metadata
from bridge.formats.orbax.chunking import Piece, WriteChunks, chunk_shape
from bridge.formats.orbax.store import STAND_INS
from bridge.formats.writing import Job
from bridge.storage.location import Location

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_EMPTY_TYPES = {"none": "None", "dict": "Dict", "list": "List", "tuple": "Tuple"}
_OUR_DATA_FILE = re.compile(r"[0-9a-f]{16}-[\w-]+")


def check(destination: Location, overwrite: bool) -> None:
    if not destination.remote:
        writing.check_folder(destination, overwrite, files.strangers)
        return
    names = destination.names()
    root = destination / files.DEFAULT_ITEM if names == [files.DEFAULT_ITEM] else destination
    if root.names() == ["d"] and all(map(_OUR_DATA_FILE.fullmatch, (root / "d").names())):
        return  # left by a writer that died, or is about to lose the race
    if names and overwrite and not files.is_uncommitted(destination, names):
        raise writing.not_in_a_bucket(destination)
    if not (overwrite and files.is_uncommitted(destination, names)):
        writing.check_folder(destination, overwrite, files.strangers)


def write(checkpoint: Checkpoint, destination: Location, job: Job, as_step: bool = False) -> None:
    plan = Plan(checkpoint)
    with plan.committing(destination, job.overwrite, as_step) as draft:
        draft.placed = job.run(plan.tasks(draft.root, draft.run, job))


class Draft:
    """A store being written. `run` starts the name of each of its data files."""

    def __init__(self, root: Location) -> None:
        self.root, self.run = root, os.urandom(8).hex()
        self.placed: Sequence[Mapping[bytes, ocdbt.NewValue]] = ()


class Plan:
    """Where each tensor goes. Every process that has the same tree makes the same plan."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        tensors = checkpoint._tensors
        self.empties = tree.empty_containers(tensors, checkpoint._containers)
        self.paths = [(*t._path, t._box) if t._box else t._path for t in tensors] + list(self.empties)
        self.keys = keys.for_orbax(self.paths, checkpoint._containers)
        self.pieces = [_piece(tensor, ".".join(key)) for tensor, key in zip(tensors, self.keys, strict=False)]

    def tasks(
        self, root: Location, stem: str, job: Job, owned: Callable[[Tensor], Sequence[Region] | None] | None = None
    ) -> list[WriteChunks]:
        """`owned` gives the boxes of a tensor that this process writes, or None for all of it."""
        pieces = self.pieces
        if owned is not None:
            shares = ((piece, owned(tensor)) for piece, tensor in zip(pieces, self.checkpoint._tensors, strict=True))
            pieces = [piece if boxes is None else _share(piece, boxes) for piece, boxes in shares]
        groups = writing.batches([piece for piece in pieces if piece.nbytes], lambda p: p.nbytes, job.task_bytes)
        file_bytes = job.task_bytes if root.remote else None
        return [
            WriteChunks(root, f"d/{stem}-{n}", group, job.block_bytes, file_bytes) for n, group in enumerate(groups)
        ]

    @contextmanager
    def committing(self, destination: Location, overwrite: bool, as_step: bool) -> Iterator[Draft]:
        """The block runs the tasks and sets `placed`. A step has the store as its default item."""
        with writing.new_folder(destination, lambda: check(destination, overwrite)) as folder:
            draft = Draft(folder / files.DEFAULT_ITEM if as_step else folder)
            data = draft.root / "d"
            if folder.remote and overwrite:
                (draft.root / files.SIDECAR).remove()  # the claim of a writer that died while committing
            data.make_dir()
            started = time.time_ns()
            try:
                yield draft
                self._finish(draft)
            except BaseException as error:
                if folder.remote and not isinstance(error, StorageError):
                    with suppress(BridgeError):
                        _remove(data, data.names(draft.run))
                raise
            step = {
                "item_handlers": {files.DEFAULT_ITEM: _HANDLER} if as_step else _HANDLER,
                "metrics": {},
                "performance_metrics": {},
                "init_timestamp_nsecs": started,
                "commit_timestamp_nsecs": time.time_ns(),
            }
            (folder / files.STEP).write(json.dumps(step).encode())
            for marked in dict.fromkeys([draft.root, folder]):
                (marked / files.MARKER).write(b"Checkpoint commit was successful\n")
            if folder.remote:
                _remove(data, (name for name in data.names() if not name.startswith(draft.run)))

    def _finish(self, draft: Draft) -> None:
        values: dict[bytes, ocdbt.NewValue] = {}
        for placed in draft.placed:
            values.update(placed)
        expected = 0
        for piece in self.pieces:
            source = piece.source
            shape = (piece.nbytes,) if source.dtype in dtypes.OPAQUE else source.shape
            dtype = STAND_INS.get(source.dtype, source.dtype)
            values[f"{piece.array}/zarr.json".encode()] = zarr_metadata.for_store(shape, dtype, piece.chunk)
            expected += 1 + (1 if shape == piece.chunk else regions.count_cells(shape, piece.chunk))
        if len(values) != expected:
            raise BridgeError(f"{expected - len(values)} chunks have no writer. Call save in every process")
        uuid, node_file = ocdbt.new_uuid(), f"d/{draft.run}-index"
        manifest, nodes = ocdbt.build(values, uuid, node_file)
        for_orbax = self._orbax_files()
        sidecar = description.dumps(self._sidecar(uuid, for_orbax))
        if not draft.root.remote:
            (draft.root / files.SIDECAR).write(sidecar)
        elif not (draft.root / files.SIDECAR).publish(sidecar, replace=False):
            raise DestinationError(f"another writer finished {draft.root} first, and its checkpoint stands")
        for name, data in {node_file: nodes, **for_orbax, files.MANIFEST: manifest}.items():
            (draft.root / name).parent.make_dir()
            (draft.root / name).write(data)

    def _sidecar(self, uuid: bytes, for_orbax: Mapping[str, bytes]) -> dict[str, Any]:
        checkpoint, graph = self.checkpoint, self.checkpoint._tf_graph
        described = description.describe(checkpoint)
        for entry, tensor, piece in zip(described["tensors"], checkpoint._tensors, self.pieces, strict=True):
            entry["array"], entry["dtype"], entry["shape"] = piece.array, piece.source.dtype, piece.source.shape
            if graph is not None:
                entry["key"] = tensor.key
        return described | {
            "tf_graph": None if graph is None else base64.b64encode(graph).decode(),
            "tf_names": checkpoint._tf_names,
            "database": uuid.hex(),
            "files": {name: crc32c(data) for name, data in for_orbax.items()},
        }

    def _orbax_files(self) -> dict[str, bytes]:
        """No `_sharding`, and arrays typed as NumPy's: that is what restores on any machine."""
        strings, prng_keys, kinds = {}, [], list[str | None]()
        for tensor, piece in zip(self.checkpoint._tensors, self.pieces, strict=True):
            if tensor._kind == "str":
                strings[piece.array] = tensor._as_saved(tensor.read())
                kinds.append("string")
            elif piece.source.dtype in dtypes.OPAQUE:
                kinds.append(None)  # Orbax has no such leaf, and overlooks an array that is not listed
            else:
                kinds.append("scalar" if tensor._kind == "scalar" else "np.ndarray")
            if tensor._kind.startswith("key:"):
                shapes = {"write_shape": tensor.shape, "chunk_shape": piece.chunk}
                extra = {"random_key_impl": tensor._kind.removeprefix("key:")}
                prng_keys.append({"array_metadata": {"param_name": piece.array, **shapes, "ext_metadata": extra}})
        kinds += [_EMPTY_TYPES[kind] for kind in self.empties.values()]
        contents: dict[str, Any] = {
            files.TREE: {
                "tree_metadata": self._tree_metadata(kinds),
                "use_ocdbt": True,
                "use_zarr3": True,
                files.ALL_WRITTEN: True,
                "custom_metadata": files.STORE_MARK,
            }
        }
        if strings:
            contents[files.STRINGS] = strings
        if prng_keys:
            contents[f"{files.ARRAY_METADATA}/process_0"] = {files.ARRAY_METADATA: prng_keys}
        return {name: json.dumps(data, check_circular=False).encode() for name, data in contents.items()}

    def _tree_metadata(self, kinds: Sequence[str | None]) -> dict[str, Any]:
        sequences = {path for path, kind in self.checkpoint._containers.items() if kind in tree.SEQUENCES}
        entries = {}
        steps: dict[Path, list[dict[str, Any]]] = {(): []}

        def steps_to(path: Path, key: tuple[str, ...]) -> list[dict[str, Any]]:
            parent = path[:-1]
            if parent not in steps:
                steps[parent] = steps_to(parent, key[:-1])
            key_type = files.SEQUENCE_KEY if parent in sequences else files.DICT_KEY
            return [*steps[parent], {"key": key[-1], "key_type": key_type}]

        # Orbax builds a list by appending, so its items must come in order.
        leaves = list(zip(self.paths, self.keys, kinds, strict=True))
        if sequences:
            leaves.sort(key=lambda leaf: [(k, "") if isinstance(k, int) else (-1, k) for k in leaf[0]])
        for path, key, kind in leaves:
            if kind is None and sequences and any(path[:depth] in sequences for depth in range(len(path))):
                kind = "None"  # keeps the positions of the items after it
            if kind is not None:
                value = {"value_type": kind, "skip_deserialize": kind in files.EMPTY_KINDS}
                entries[str(key)] = {"key_metadata": steps_to(path, key), "value_metadata": value}
        return entries


def _piece(tensor: Tensor, array: str) -> Piece:
    source, nbytes = tensor._source, tensor.nbytes
    if source.dtype in dtypes.OPAQUE:
        return Piece(tensor.name, array, source, chunk_shape((nbytes,), (nbytes,), 1), [((0, nbytes),)], nbytes)
    shape = source.shape
    shard = (tensor.layout and shard_shape(tensor.layout, shape)) or shape
    if tensor.layout is None and isinstance(source, Shards) and source.parts and nbytes:
        shard = source.parts[0][1].shape
    chunk = chunk_shape(shape, shard, dtypes.ITEMSIZE[source.dtype])
    # Shards in memory are cut one at a time; a file is best read straight through.
    boxes = regions.tiles(regions.whole(shape), shard) if isinstance(source, Mosaic) else [regions.whole(shape)]
    return Piece(tensor.name, array, source, chunk, boxes, nbytes)


def _share(piece: Piece, boxes: Sequence[Region]) -> Piece:
    for box in boxes:
        cuts = zip(box, piece.chunk, piece.source.shape, strict=True)
        if any(start % size or (stop % size and stop != dim) for (start, stop), size, dim in cuts):
            raise BridgeError(f"the shards of {piece.name!r} are uneven, so hosts would share a chunk. Reshard it")
    nbytes = sum(map(regions.volume, boxes)) * dtypes.ITEMSIZE[piece.source.dtype]
    return Piece(piece.name, piece.array, piece.source, piece.chunk, boxes, nbytes)


def _remove(folder: Location, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).remove()
