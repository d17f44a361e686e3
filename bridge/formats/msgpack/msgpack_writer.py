"""Lays a checkpoint out as `flax.serialization.to_bytes` would, without holding its arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import msgpack

from bridge.core import dtypes, limits, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import MismatchError
from bridge.core.lazy import np
from bridge.core.sources import InMemory
from bridge.core.tensor import Kind, Path, TensorRecord
from bridge.formats import tensor_marks
from bridge.formats.msgpack.msgpack_scanner import ARRAY, CHUNKED, COMPLEX
from bridge.reads import views

CHUNK_BYTES = 1 << 30  # Flax cuts a larger array into flat chunks
_MOST_NESTING = limits.NESTING - 4  # an array's own fields, and its chunks, lie deeper
_OPTIMIZER_STATE = re.compile(r"opt(imizer)?(_state)?")


def pieces(checkpoint: CheckpointRecord) -> list[TensorRecord]:
    """The file, in order: the arrays, and the bytes between them as arrays of uint8."""
    problems = [(tensor.name, problem) for tensor in checkpoint.tensors if (problem := _problem(tensor))]
    if problems:
        raise MismatchError(f"{checkpoint.path} cannot be written for Flax", problems)
    paths = [(*tensor.path, tensor.box) if tensor.box else tensor.path for tensor in checkpoint.tensors]
    root = tree.build(zip(paths, checkpoint.tensors, strict=True), checkpoint.containers)
    packer = _Packer(_marks(checkpoint, paths))
    # A tree that Flax wrote is a state dict already, or was never meant to be one.
    packer.pack(root if checkpoint.format == "flax" else _state_dict(root, ()), may_chunk=True)
    return packer.finish()


def _marks(checkpoint: CheckpointRecord, paths: Sequence[Path]) -> bytes:
    """Empty for a tree whose names say all that Flax would take them to, so that its file is Flax's to the byte."""
    entries = tensor_marks.alone(checkpoint)
    has_automatic_names = any(tensor.identity and tensor.identity.automatic for tensor in checkpoint.tensors)
    has_more = any(entry.keys() - {"convention", "role", "identity"} for entry in entries)
    if checkpoint.convention in ("", "flax") and not has_automatic_names and not has_more:
        return b""
    return tensor_marks.encoded(dict(zip(map(tree.join, paths), entries, strict=True)))


def _problem(tensor: TensorRecord) -> str | None:
    dtype = tensor.source.dtype
    if re.search("[\ud800-\udfff]", tensor.name):
        return "its name is not UTF-8; rename it with a rule"
    if len(tensor.path) + bool(tensor.box) > _MOST_NESTING:
        return f"it is nested over {_MOST_NESTING} deep; rename it with a rule"
    if CHUNKED in tensor.path:
        return "Flax reserves this key; rename it with a rule"
    if dtype == "string" and tensor.shape:
        return "Flax has no arrays of strings; leave it out with --exclude"
    if dtype == "variant" or dtype in dtypes.QUANTIZED:
        return f"Flax has no {dtype}; leave it out with --exclude, or cast it with a rule"
    return None


def _state_dict(node: Any, path: Path, is_in_chain: bool = False) -> Any:
    """All containers become dicts with text for keys.

    Checkpoints hold None for an empty namedtuple, such as Optax's EmptyState, which Flax restores only from a dict.
    """
    if node is None:
        return {} if is_in_chain or any(_OPTIMIZER_STATE.fullmatch(str(key)) for key in path) else None
    if isinstance(node, TensorRecord):
        return node
    is_chain = not isinstance(node, dict) and not any(isinstance(child, TensorRecord) for child in node)
    items: Iterable[tuple[Any, Any]] = node.items() if isinstance(node, dict) else enumerate(node)
    state = {str(key): _state_dict(child, (*path, key), is_chain) for key, child in items}
    if len(state) < len(node):
        raise MismatchError(f"two keys of {tree.join(path)!r} are one as text, and Flax keeps only text. Rename one")
    return state


class _Packer:
    """A msgpack encoder whose output is pieces: each array as it is, and the bytes between them."""

    def __init__(self, marks: bytes) -> None:
        self.marks = marks
        self.packer = msgpack.Packer(unicode_errors="surrogatepass")
        self.pending = bytearray()
        self.pieces: list[TensorRecord] = []

    def finish(self) -> list[TensorRecord]:
        self.pieces.append(TensorRecord("", InMemory(np.frombuffer(bytes(self.pending), np.uint8))))
        self.pending.clear()
        return self.pieces

    def pack(self, node: Any, may_chunk: bool) -> None:
        if isinstance(node, dict):
            self._pack_map_header(node)
            for key, child in node.items():
                self.pending += self.packer.pack(key)
                self.pack(child, may_chunk)
        elif isinstance(node, list | tuple):
            self.pending += self.packer.pack_array_header(len(node))
            for child in node:
                self.pack(child, may_chunk=False)  # Flax does not look for chunks inside a list
        elif isinstance(node, complex):
            self.pending += self.packer.pack(msgpack.ExtType(COMPLEX, msgpack.packb((node.real, node.imag))))
        elif not isinstance(node, TensorRecord):
            self.pending += self.packer.pack(node)
        elif node.kind is Kind.SCALAR or node.source.dtype == "string":
            values = node.read()
            self.pack(node.as_saved(values) if node.kind is Kind.STR else values.item(), may_chunk)
        elif may_chunk and node.nbytes > CHUNK_BYTES:
            self.pack(_chunked(node), may_chunk=False)
        else:
            self._pack_array(node)

    def _pack_map_header(self, node: dict[Any, Any]) -> None:
        """The root's first key comes twice, first with the marks. Flax keeps only the second, and never sees them."""
        if self.marks and node:
            self.pending += self.packer.pack_map_header(len(node) + 1)
            self.pending += self.packer.pack(next(iter(node))) + self.packer.pack(self.marks)
        else:
            self.pending += self.packer.pack_map_header(len(node))
        self.marks = b""

    def _pack_array(self, tensor: TensorRecord) -> None:
        start = b"\x93" + msgpack.packb(tensor.shape) + msgpack.packb(tensor.source.dtype)  # a list of three
        start += b"\xc6" + tensor.nbytes.to_bytes(4)  # bin 32
        self.pending += b"\xc9" + (len(start) + tensor.nbytes).to_bytes(4) + bytes([ARRAY]) + start  # ext 32
        self.finish().append(tensor)


def _chunked(tensor: TensorRecord) -> dict[str, Any]:
    size = prod(tensor.shape)
    step = CHUNK_BYTES // dtypes.ITEMSIZE[tensor.source.dtype]
    flat = views.reshaped(tensor.source, (size,))
    chunks = [views.Sliced(flat, 0, start, min(start + step, size)) for start in range(0, size, step)]
    return {
        CHUNKED: True,
        "shape": {str(axis): dim for axis, dim in enumerate(tensor.shape)},
        "chunks": {str(number): TensorRecord(tensor.name, chunk) for number, chunk in enumerate(chunks)},
    }
