"""What one process asks to save, in a form that the others can compare with their own."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from bridge.core import dtypes, regions
from bridge.core.byte_codecs import crc32c
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.sources import Shards, Source, packed, raw_bytes
from bridge.formats import table
from bridge.hosts.channel import Message, message_of
from bridge.rules.language import Rules
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import opener
from bridge.transfer.public_checkpoint import Checkpoint
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import Runner

_SMALL_BYTES = 1 << 20  # larger replicas are not compared, since every process would have to read all of each


@dataclass(frozen=True)
class Identity:
    """One call of `save`. It is plain data."""

    destination: str
    site: str  # a digest of the lines of code that made the call
    facts: list[str] = field(default_factory=list)  # the options and the tree
    checksums: dict[str, int] = field(default_factory=dict)  # of values that other processes may hold too
    is_repeatable: bool = False  # a later save could look just the same, and yet have other shards
    failure: Message | None = None  # why there is nothing to compare

    @cached_property
    def digest(self) -> str:
        return "" if self.failure else _digest([self.facts, self.checksums])


def identity_of(request: SaveRequest, checkpoint: CheckpointRecord) -> Identity:
    saved = chosen(request, checkpoint)
    checksums = {tensor.name: _checksum(tensor.source) for tensor in saved.tensors if _is_compared(tensor.source)}
    is_numbered = request.step is not None and not request.overwrite
    return Identity(
        _destination(request),
        _site(),
        [*options_of(request), *tree_of(saved)],
        checksums,
        is_repeatable=len(checksums) < len(saved) and not is_numbered,
    )


def identity_of_failure(request: SaveRequest | None, error: BaseException) -> Identity:
    return Identity("" if request is None else _destination(request), _site(), failure=message_of(error))


def chosen(request: SaveRequest, checkpoint: CheckpointRecord) -> CheckpointRecord:
    """The tensors that the request does not leave out, as this process holds them."""
    return opener.opened(checkpoint, replace(request.reading, rules=None, unreplicate=False))


def options_of(request: SaveRequest) -> list[str]:
    """Whatever a request holds, so that a new option is compared without being listed here."""
    return list(_options("", replace(request, to=request.to or table.DEFAULT, like=_template_name(request.like))))


def tree_of(checkpoint: CheckpointRecord) -> list[str]:
    facts = []
    for tensor in checkpoint.tensors:
        origin = f" from {tensor.origin}" if tensor.origin else ""
        layout = f" {tensor.layout or 'in shards'}" if tensor.layout or is_spread(tensor.source) else ""
        facts.append(f"{tensor.name}, {tensor.signature}{origin}{layout}")
    return facts


def is_spread(source: Source) -> bool:
    """Whether devices of other processes have a part in it, be that a shard or a replica."""
    return isinstance(source, Shards) and source.owned is not None


def is_held_whole(source: Source) -> bool:
    if not isinstance(source, Shards):
        return True
    return sum(regions.volume(region) for region, _ in source.parts) == regions.volume(regions.whole(source.shape))


def require_same_facts(everyones: Sequence[Sequence[str]]) -> None:
    for rank, facts in enumerate(everyones):
        for first, other in zip_longest(everyones[0], facts, fillvalue="nothing more"):
            if first != other:
                raise _disagreement(0, first, rank, other)


def require_same_values(everyones: Sequence[Mapping[str, int]]) -> None:
    seen: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(everyones):
        for name, crc in checksums.items():
            holder, first = seen.setdefault(name, (rank, crc))
            if first != crc:
                raise _disagreement(holder, f"{name} with CRC {first:08x}", rank, f"{name} with CRC {crc:08x}")


def _disagreement(rank: int, fact: str, other_rank: int, other_fact: str) -> BridgeError:
    return BridgeError(
        f"the processes disagree on what to save: process {rank} has {fact:.300}, and process {other_rank} has "
        f"{other_fact:.300}. Give each the same path, options and tree, and shard any value that differs between them, "
        "or save it apart with collective=False"
    )


def _template_name(like: Any) -> str | None:
    if like is None:
        return None
    if isinstance(like, Checkpoint):
        return like.path
    return locate(like).url if isinstance(like, str | os.PathLike) else type(like).__name__


def _options(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Runner):
        return  # each process has a budget of its own
    if isinstance(value, Location):
        yield f"{name}={value}"
    elif isinstance(value, Rules):
        yield f"{name}={value.to_toml()!r}"
    elif is_dataclass(value):
        for part in fields(value):
            yield from _options(part.name, getattr(value, part.name))
    elif hasattr(value, "_fields"):
        for part_name, part_value in zip(value._fields, value, strict=True):
            yield from _options(part_name, part_value)
    else:
        yield f"{name}={_text(value)}"


def _text(value: Any) -> str:
    """As `repr`, but whatever the order of a mapping's keys."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    return repr(value)


def _is_compared(source: Source) -> bool:
    """Only one process's copy is saved, so all had better be the same."""
    return not is_spread(source) or (is_held_whole(source) and source.nbytes <= _SMALL_BYTES)


def _checksum(source: Source) -> int:
    if source.dtype in dtypes.OPAQUE:
        return packed(source)[1]
    crc = 0
    for block in source.scan(source.blocks()):
        crc = crc32c(raw_bytes(block), crc)
    return crc


def _destination(request: SaveRequest) -> str:
    return f"{request.path} {request.step}"


def _site() -> str:
    stack = traceback.walk_stack(sys._getframe())
    return _digest([(frame.f_code.co_name, line) for frame, line in stack if not _is_ours(frame.f_globals)])


def _is_ours(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("bridge.")


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()
