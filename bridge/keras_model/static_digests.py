"""The vocabularies and statistics that weights go by, where a checkpoint or a rules file does not hold them.

A layer's are kept as a line, such as `mean/3=1f0c,variance/3=77aa norm`: each part with its shape and digest, then the
layer's name. An open checkpoint has them as tensors that are set aside.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.lazy import np
from bridge.core.regions import Shape
from bridge.core.sources import Abstract, Source, raw_bytes
from bridge.core.static_state import CONSTANT, CONTENT, DEFAULT, KEYS, PREFIX, ROWS, STRINGS, VALUES, is_static
from bridge.core.tensor import TensorRecord
from bridge.keras_model.given_arrays import OF_STATISTICS

_NOT_KEPT = (STRINGS, CONTENT, VALUES)
_PART = re.compile(r"(\w+)((?:/[0-9]{1,18})*)=([0-9a-f]+)")


class Digested(Abstract):
    """Values of which only a digest is left."""

    def __init__(self, shape: Shape, digest: str) -> None:
        super().__init__(shape, "float32")
        self.digest = digest


def of_layer(parts: Mapping[str, Source]) -> dict[str, str]:
    """Of each part, and of a table's rows, which are in no order."""
    found = {part: _digest(part, source) for part, source in parts.items()}
    if KEYS in parts and VALUES in parts:
        found[ROWS] = _short(repr(sorted(set(zip(_tokens(parts[KEYS]), _tokens(parts[VALUES]), strict=False)))))
    return found


def _digest(part: str, source: Source) -> str:
    """Alike for all the widths in which files and live objects hold numbers."""
    if isinstance(source, Digested):
        return source.digest
    if part in (KEYS, VALUES, DEFAULT) or source.dtype in dtypes.OPAQUE:
        return of_tokens(_tokens(source))
    values = source.read().view(dtypes.to_numpy(source.dtype)).reshape(-1)
    if dtypes.is_inexact(source.dtype):
        values = values.astype(np.complex64 if values.dtype.kind == "c" else np.float32, copy=False)
    elif values.dtype != np.uint8:
        values = values.astype(np.int64, copy=False)
    if part in ("mean", "variance") and (values == values[:1]).all():  # a graph has one for each feature
        values = values[:1]
    return _short(raw_bytes(values).data)


def of_tokens(tokens: Iterable[object]) -> str:
    return _short(repr([_spelled(token) for token in tokens]))


def _spelled(token: object) -> bytes:
    return token if isinstance(token, bytes) else str(token).encode("utf-8", "surrogatepass")


def _short(content: str | memoryview) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:12]


def _tokens(source: Source) -> list[bytes]:
    """Alike for all the ways in which files hold a token: a vocabulary file has integers as text."""
    values = source.read().reshape(-1)
    if dtypes.is_inexact(source.dtype):
        values = values.astype(np.float32).view(np.uint32)
    return [_spelled(item) for item in values.tolist()]


def by_layer(tensors: Iterable[TensorRecord]) -> dict[str, dict[str, TensorRecord]]:
    """The static ones, by their owners and their parts."""
    layers: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    for tensor in filter(is_static, tensors):
        owner, _, part = tensor.name.rpartition(PREFIX)
        layers[owner.removesuffix("/")].setdefault(part, tensor)
    return layers


def may_be_adapted(tensor: TensorRecord) -> bool:
    return tensor.name.endswith(("/mean", "/variance")) and tensor.role is None


def of_adapted(tensors: Sequence[TensorRecord]) -> dict[TensorRecord, TensorRecord]:
    """The variables of Normalization layers, each as the static state that it is where no variable takes it."""
    named = {t.name: t for t in tensors if may_be_adapted(t)}
    found = {}
    for name, tensor in named.items():
        owner, _, part = name.rpartition("/")
        if {f"{owner}/mean", f"{owner}/variance"} <= named.keys() and not isinstance(tensor.source, Abstract):
            static = f"{owner}/{PREFIX}{part}"
            found[tensor] = TensorRecord(static, tensor.source, tree.split(static), static, is_fixed=True)
    return found


def digested(parts: Mapping[str, Source]) -> dict[str, Source]:
    """What is worth keeping of a layer. Nothing, if it has no vocabulary yet."""
    if set(parts).issubset(_NOT_KEPT) or (KEYS in parts and 0 in parts[KEYS].shape):
        return {}
    found: dict[str, Source] = {}
    for part, digest in of_layer(parts).items():
        is_of_a_table = part in (ROWS, DEFAULT)
        if part not in _NOT_KEPT:
            found[part] = Digested(() if is_of_a_table else tuple(n for n in parts[part].shape if n != 1), digest)
    return found


def line(owner: str, parts: Mapping[str, Source]) -> str:
    """Empty if there is nothing to keep."""
    if CONSTANT in parts and not (len(parts[CONSTANT].shape) == 1 and OF_STATISTICS.search(owner.rpartition(".")[2])):
        return ""  # a live layer's other arrays may be left from its last call, and a graph may have hundreds
    kept = digested(parts)
    listed = ["/".join(map(str, (part, *kept[part].shape))) + f"={digest}" for part, digest in of_layer(kept).items()]
    return f"{','.join(listed)} {owner}" if listed else ""


def lines(tensors: Iterable[TensorRecord]) -> list[str]:
    found = (line(owner, {part: t.source for part, t in parts.items()}) for owner, parts in by_layer(tensors).items())
    return list(filter(None, found))


def as_tensors(recorded: Iterable[str]) -> tuple[TensorRecord, ...]:
    found = []
    for text in recorded:
        parts, _, owner = text.partition(" ")
        for part, sizes, digest in _PART.findall(parts):
            name = f"{owner}/{PREFIX}{part}".removeprefix("/")
            source = Digested(tuple(map(int, sizes.split("/")[1:])), digest)
            found.append(TensorRecord(name, source, tree.split(name), name, is_fixed=True))
    return tuple(found)


def unknown_to(known: Iterable[TensorRecord], tensors: Iterable[TensorRecord]) -> tuple[TensorRecord, ...]:
    """The static ones, but for layers with a part, such as keys or a mean, of a kind that is among the known."""
    known_parts = {part for parts in by_layer(known).values() for part in parts}
    new = [parts for parts in by_layer(tensors).values() if known_parts.isdisjoint(parts)]
    return tuple(tensor for parts in new for tensor in parts.values())


def remembered(checkpoint: CheckpointRecord, recorded: Sequence[str]) -> CheckpointRecord:
    new = unknown_to((*checkpoint.tensors, *checkpoint.set_aside), as_tensors(recorded)) if recorded else ()
    return replace(checkpoint, set_aside=(*checkpoint.set_aside, *new)) if new else checkpoint
