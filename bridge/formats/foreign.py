"""Files that people mistake for a checkpoint: what each is, and the way forward."""

from __future__ import annotations

import re

from bridge.core.errors import FormatError
from bridge.formats import shard_index
from bridge.formats.npy import MAGIC
from bridge.storage.location import Location

PICKLE_ADVICE = (
    "which is never loaded because it can run code. If you trust it, load it yourself (pickle.load, or numpy.load "
    "with allow_pickle=True), and pass the tree of arrays to bridge.jax.save or, if they are NumPy's, bridge.convert"
)
_PYTORCH = (
    "a PyTorch file, whose pickle is never loaded because it can run code. If you trust it, load it with PyTorch and "
    "save it with safetensors.torch.save_file"
)
_PICKLE = f"a pickle, {PICKLE_ADVICE}. If PyTorch wrote it, use torch.load and safetensors.torch.save_file"
_NPY = (
    "one NumPy array, not a checkpoint. Load it with numpy.load, and pass it to bridge.convert. If Equinox wrote it, "
    "name it .eqx"
)
_ARCHIVE = "an archive. Extract it, and open the folder that comes out"
_ARCHIVE_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")


def explain(file: Location) -> FormatError | None:
    head = file.head(4096)
    file.refuse_pointer(head)
    what = _what_is(file, head)
    return FormatError(f"{file} is {what}") if what else None


def _what_is(file: Location, head: bytes) -> str | None:
    if head.startswith(b"PK"):
        size = file.size() or 0
        members = head + file.read_range(max(0, size - 65536), min(size, 65536))
        if b"data.pkl" in members or file.name.endswith((".pt", ".pth")):
            return _PYTORCH
        return _ARCHIVE
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return _PICKLE
    if file.name.endswith((".pkl", ".pickle")) and head[:1] in (b"(", b"}", b"]", b"c"):  # protocols 0 and 1
        return _PICKLE
    if head.startswith(MAGIC):
        return _PICKLE if b"'|O'" in head[:128] else _NPY
    if shard_index.is_index(file, head):
        return "an index of PyTorch's shards, whose pickles are never loaded. Get the safetensors release"
    if head.startswith(_ARCHIVE_MAGIC) or head[257:262] == b"ustar":
        return _ARCHIVE
    if head.startswith(b"GGUF") or file.name.endswith(".onnx"):
        return "a model exported for inference (GGUF or ONNX). Open the checkpoint that it was exported from"
    if re.search(r"-shard\d+(of\d+)?(\.bin)?$", file.name):
        return "a shard of a TensorFlow.js model. Open the model.json, or the weights manifest, that lists it"
    return None
