"""Helpers that need no framework."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import bridge
from bridge.core import tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.sources import InMemory
from bridge.core.tensor import TensorRecord

ROOT = Path(__file__).resolve().parents[1]
CORPUS = ROOT.parent / "shared" / "corpus"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def random_bits(shape, dtype="float32", seed=0):
    """Any bit pattern: NaN payloads, denormals and negative zeros among them."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    top = {"bool": 2, "int4": 16, "uint4": 16, "float4_e2m1fn": 16, "int2": 4, "uint2": 4}.get(dtype.name, 256)
    size = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(seed).integers(0, top, size, np.uint8).view(dtype).reshape(shape)


def assert_same(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tolist() == want.tolist() if got.dtype == object else got.tobytes() == want.tobytes()


def assert_holds(checkpoint, values):
    assert sorted(checkpoint) == sorted(values)
    for name, want in values.items():
        assert_same(checkpoint[name].read(), want)


def sha256(array):
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()


def in_memory(values):
    """Names are split at slashes, as a flat file's are."""
    tensors = [TensorRecord(name, InMemory(np.asarray(v)), tree.split(name), name) for name, v in values.items()]
    return bridge.Checkpoint(CheckpointRecord("pytree", "memory", tensors, tree.arrange(tensors, "memory")))


def write(path, values, to="orbax", **options):
    bridge.convert(in_memory(values), path, to=to, **options)
    return path


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def largest_file(folder):
    return max((file for file in Path(folder).rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip_bit(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x10
    file.write_bytes(data)


def run_python(*arguments, timeout=300, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def run_on_the_jax_backend(*arguments):
    """Keras picks its backend once, when it is imported."""
    return run_python(*arguments, cwd=ROOT, env=os.environ | {"KERAS_BACKEND": "jax"})
