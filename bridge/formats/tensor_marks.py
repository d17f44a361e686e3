"""What makes a tensor's name safe to go by, as JSON: its identity, its role and its scales.

A description has these in each tensor's entry. npz and msgpack files, which have no description, keep them alone.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import byte_codecs
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed
from bridge.core.identity import ListOrder, WeightIdentity
from bridge.core.tensor import Purpose, Role, TensorRecord
from bridge.formats import composite_entries
from bridge.formats.schema import conforming, load_json
from bridge.keras_model import static_digests

SIGNATURE = b"checkpoint-bridge:"
_IDENTITY = {
    "variable?": str, "model?": str, "path?": str, "keys?": [str], "layers?": [[int]], "order?": int, "listed?": str,
    "is_frozen?": bool, "is_named?": bool, "automatic?": [str], "outline?": [str], "trained_as?": int,
    "read_as?": int, "needed_as?": int,
}  # fmt: skip
_MARKS = {
    "role?": [str], "identity?": _IDENTITY, "convention?": str, "stray?": str, "static?": [str], "numbers?": [str],
}  # fmt: skip
_USUAL = WeightIdentity()


def add(entries: Sequence[dict[str, Any]], tensors: Sequence[TensorRecord]) -> None:
    for entry, tensor in zip(entries, tensors, strict=True):
        if tensor.role:
            entry["role"] = tensor.role
        if tensor.identity:
            fields = zip(WeightIdentity._fields, tensor.identity, _USUAL, strict=True)
            entry["identity"] = {name: value for name, value, usual in fields if value != usual}
            entry["identity"].pop("is_drafted", None)
    composite_entries.add(entries, tensors)


def restore(entries: Sequence[Mapping[str, Any]], tensors: Sequence[TensorRecord]) -> None:
    for entry, tensor in zip(entries, tensors, strict=True):
        if "role" in entry:
            tensor.role = _role(conforming(entry["role"], [str], "a role"))
        if "identity" in entry:
            tensor.identity = _identity(conforming(entry["identity"], _IDENTITY, "an identity"))
    composite_entries.restore(entries, tensors)


def recall(checkpoint: CheckpointRecord, were_numbered: bool) -> None:
    """Release 0.2.0 recorded no identities, but its convention and its names tell some."""
    if any(tensor.identity for tensor in checkpoint.tensors):
        return
    if checkpoint.convention == "equinox" and all(name.isdecimal() and len(name) < 10 for name in checkpoint):
        for tensor in checkpoint.tensors:
            tensor.identity = WeightIdentity(order=int(tensor.name))
    elif checkpoint.convention.startswith("keras"):
        from bridge.keras_model import layer_positions

        layer_positions.recall(checkpoint.tensors, were_numbered)


def alone(checkpoint: CheckpointRecord) -> list[dict[str, Any]]:
    """Each tensor's marks, with its share of the checkpoint's."""
    entries: list[dict[str, Any]] = [{} for _ in checkpoint.tensors]
    add(entries, checkpoint.tensors)
    for entry, tensor in zip(entries, checkpoint.tensors, strict=True):
        if checkpoint.convention:
            entry["convention"] = checkpoint.convention
        if tensor.name in checkpoint.strays:
            entry["stray"] = checkpoint.strays[tensor.name]
    for field, lines in (("static", static_digests.lines(checkpoint.set_aside)), ("numbers", checkpoint.numbers)):
        for position, line in enumerate(lines if entries else ()):  # in order, and few to a tensor
            entries[position * len(entries) // len(lines)].setdefault(field, []).append(line)
    return entries


def restore_alone(entries: Sequence[Any], checkpoint: CheckpointRecord) -> None:
    from bridge.keras_model import layer_positions

    conforming(list(entries), [_MARKS], "what it records of its tensors")
    restore(entries, checkpoint.tensors)
    marked = zip(entries, checkpoint.tensors, strict=True)
    checkpoint.strays = {tensor.name: entry["stray"] for entry, tensor in marked if "stray" in entry}
    checkpoint.convention = next((entry["convention"] for entry in entries if "convention" in entry), "")
    static = [line for entry in entries for line in entry.get("static", ())]
    checkpoint.set_aside = static_digests.as_tensors(static)
    checkpoint.numbers = tuple(line for entry in entries for line in entry.get("numbers", ()))
    checkpoint.list_positions = layer_positions.LIST_POSITION


def encoded(marks: Mapping[str, Any]) -> bytes:
    """With a checksum, since the files that hold these have none over them."""
    text = json.dumps(marks, separators=(",", ":")).encode()
    return SIGNATURE + b"%08x" % byte_codecs.crc32c(text) + text


def decoded(data: bytes, where: object) -> dict[str, Any]:
    """Empty for what someone else wrote."""
    if not data.startswith(SIGNATURE):
        return {}
    rest = data.removeprefix(SIGNATURE)
    if rest[:8] != b"%08x" % byte_codecs.crc32c(rest[8:]):
        raise Malformed("what it records of its tensors does not match its checksum")
    marks: dict[str, Any] = load_json(rest[8:], dict, where)
    return marks


def _role(fields: list[str]) -> Role:
    try:
        purpose, optimizer, slot, variable = fields
        return Role(Purpose(purpose), optimizer, slot, variable)
    except ValueError:
        raise Malformed(f"{fields!r} is not a role") from None


def _identity(fields: Mapping[str, Any]) -> WeightIdentity:
    if fields.get("listed", "") not in list(ListOrder):
        raise Malformed(f"{fields['listed']!r:.60} is no known order of weights")
    return WeightIdentity(
        variable=fields.get("variable", ""),
        model=fields.get("model", ""),
        path=fields.get("path", ""),
        keys=tuple(fields.get("keys", ())),
        layers=tuple(map(tuple, fields.get("layers", ()))),
        order=fields.get("order"),
        listed=ListOrder(fields.get("listed", "")),
        is_frozen=fields.get("is_frozen"),
        is_named=fields.get("is_named", True),
        automatic=tuple(fields.get("automatic", ())),
        outline=tuple(fields.get("outline", ())),
        trained_as=fields.get("trained_as"),
        read_as=fields.get("read_as"),
        needed_as=fields.get("needed_as"),
    )
