"""Sources of every kind for one array, and what reading them costs."""

import tracemalloc
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import h5py
import numpy as np
import tensorstore

import bridge
from bridge.core import regions, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow.tile_checksums import Tiling
from tests.support import write

KINDS = ("tf", "untiled", "orbax", "safetensors", "zstd", "npz", "deflated", "flax", "eqx", "hdf5")


def zarr_array(path, values, chunk=None, compressor="zstd"):
    """As stock Orbax writes one: a compressed chunk for each shard."""
    metadata = {"compressor": {"id": compressor}, "chunks": chunk or values.shape}
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(values).result()
    return path


def source_of(kind, path, values, chunk=None):
    if kind in ("zstd", "blosc"):
        zarr_array(path, values, chunk, kind)
    elif kind == "untiled":  # a bundle with one checksum for each entry, as TF writes it
        with mock.patch.object(Tiling, "of", return_value=None):
            write(path, {"w": values}, "tf")
    elif kind == "deflated":
        archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0)
        with archive, archive.open("w.npy", "w") as member:
            np.save(member, values)
    elif kind == "eqx":  # in Fortran's order
        with open(path := path.with_suffix(".eqx"), "wb") as file:
            np.save(file, np.asfortranarray(values))
    elif kind.startswith("hdf5"):
        packing = {"compression": 0, "chunks": values.shape} if kind == "hdf5-gzip" else {}
        with h5py.File(path := path.with_suffix(".weights.h5"), "w") as file:
            file.create_dataset("layers/dense/vars/0", data=values, **packing)
    else:
        write(path, {"w": values}, kind)
    (tensor,) = record_of(bridge.open(path)).tensors
    return tensor.source


def checkpoint_of(**sources):
    tensors = [TensorRecord(name, source, (name,), name) for name, source in sources.items()]
    return bridge.Checkpoint(CheckpointRecord("pytree", "sources", tensors, tree.arrange(tensors, "sources")))


def record_of(checkpoint):
    return checkpoint._record


def shards(shape, axis, count):
    cell = regions.with_axis(shape, axis, -(-shape[axis] // count))
    return regions.tiles(regions.whole(shape), cell)


@dataclass
class Cost:
    read: int = 0  # from any file, temporary ones too
    peak: int = 0  # allocated at one time


@contextmanager
def measured(memory=False):
    cost, before = Cost(), _bytes_read()
    if memory:
        tracemalloc.start()
    try:
        yield cost
        cost.read, cost.peak = _bytes_read() - before, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])
