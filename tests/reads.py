"""Sources of every kind for one array, and what reading them costs."""

import io
import tracemalloc
import zlib
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorstore

import bridge
from bridge.core import regions, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import Source, read_flat
from bridge.core.tensor import TensorRecord
from bridge.storage.paths import locate
from tests.support import write

KINDS = ("tf", "orbax", "safetensors", "zstd", "stream")


class Deflated(Source):
    """Can only stream, as a zip's member can: each call starts again from the first byte."""

    def __init__(self, path, values):
        path.write_bytes(zlib.compress(values.tobytes(), 0))
        self.file, self.shape, self.dtype = locate(path), values.shape, values.dtype.name

    def read_into(self, region, out):
        out[...] = next(self.scan([region]))

    def scan(self, blocks):
        stream, at = None, 0

        def read_at(element, flat):
            nonlocal stream, at
            if stream is None or element < at:
                stream, at = self._decoded(), 0
            stream.read((element - at) * flat.itemsize)
            flat[...] = np.frombuffer(stream.read(flat.nbytes), flat.dtype)
            at = element + flat.size

        return self.scan_with(lambda block, out: read_flat(read_at, self.shape, block, out), blocks)

    def _decoded(self):
        return io.BytesIO(zlib.decompress(self.file.read_range(0, self.file.size())))


def zarr_array(path, values, chunk=None, compressor="zstd"):
    """As stock Orbax writes one: a compressed chunk for each shard."""
    metadata = {"compressor": {"id": compressor}, "chunks": chunk or values.shape}
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(values).result()
    return path


def source_of(kind, path, values, chunk=None):
    if kind == "stream":
        return Deflated(path, values)
    if kind in ("zstd", "blosc"):
        zarr_array(path, values, chunk, kind)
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
