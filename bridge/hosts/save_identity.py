"""What one process asks to save, in a form that the others can compare with their own."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from bridge.core import dtypes
from bridge.core.byte_codecs import crc32c
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.core.sources import Source, packed, raw_bytes
from bridge.core.tensor import TensorRecord
from bridge.formats import table
from bridge.hosts.channel import Message, message_of
from bridge.reads.shard_regions import Spread, is_held_whole, is_spread
from bridge.rules.language import Rules
from bridge.storage.location import Location
from bridge.storage.paths import locate
from bridge.transfer import live_save
from bridge.transfer.public_checkpoint import Checkpoint
from bridge.transfer.save_request import SaveRequest
from bridge.transfer.task_runner import Runner

_SMALL_BYTES = 1 << 20  # larger replicas are compared later, so that a background save need not wait for it
# What frameworks and their users call the number that every training step raises.
_STEP_COUNTER = re.compile(
    r"(^|/)_?((global_|train_)?steps?|step_count(er)?|iter|iterations?|count(er)?)(/value)?$", re.IGNORECASE
)
_COUNTS_SOMETHING_ELSE = re.compile(r"rng|metric", re.IGNORECASE)


@dataclass(frozen=True)
class Identity:
    """One call of `save`. It is plain data."""

    destination: str
    facts: list[str] = field(default_factory=list)  # the options and the tree
    checksums: dict[str, int] = field(default_factory=dict)  # of values that other processes may hold too
    hides_its_step: bool = False  # another step's call could look just the same, and yet have other shards
    overwrites: bool = False
    failure: Message | None = None  # why there is nothing to compare

    @cached_property
    def digest(self) -> str:
        if self.failure:
            return ""
        return hashlib.sha256(json.dumps([self.facts, self.checksums]).encode()).hexdigest()


def identity_of(request: SaveRequest, checkpoint: CheckpointRecord) -> Identity:
    saved = live_save.selected(checkpoint, request)
    compared = [tensor for tensor in saved.tensors if _is_compared(tensor.source)]
    hides_its_step = not all(is_held_whole(tensor.source) for tensor in saved.tensors)
    if hides_its_step and _names_its_step(request, saved):
        hides_its_step = False
    if hides_its_step:  # a counter that is left out of the checkpoint serves as well
        counters = [tensor for tensor in checkpoint.tensors if _is_counter(tensor) and _is_compared(tensor.source)]
        compared += counters
        hides_its_step = not counters
    return Identity(
        _destination(request),
        [*options_of(request), *tree_of(saved)],
        {tensor.name: _checksum(tensor.source) for tensor in compared},
        hides_its_step,
        bool(request.overwrite),
    )


def identity_of_failure(request: SaveRequest | None, error: BaseException) -> Identity:
    return Identity("" if request is None else _destination(request), failure=message_of(error))


def checksums_of_large_replicas(spreads: Sequence[Spread], rank: int, on_block: Callable[[], None]) -> dict[str, int]:
    """Of each shard that this process and another both hold, and that their identities did not cover."""
    checksums = {}
    for spread in spreads:
        is_whole = len(spread.held) == 1
        for part in spread.held:
            is_replica = rank in part.holders and len(part.holders) > 1
            if is_replica and not (is_whole and part.source.nbytes <= _SMALL_BYTES):
                spans = ", ".join(f"{start}:{stop}" for start, stop in part.region)
                checksums[spread.name if is_whole else f"{spread.name}[{spans}]"] = _checksum(part.source, on_block)
    return checksums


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


def _names_its_step(request: SaveRequest, saved: CheckpointRecord) -> bool:
    if request.step is not None or any(map(_STEP_COUNTER.search, request.metadata)):
        return True
    # With `unreplicate`, a counter that has one entry for each device is compared entry by entry.
    counters = filter(_is_counter, saved.tensors)
    return any(request.reading.unreplicate or _is_compared(counter.source) for counter in counters)


def _is_counter(tensor: TensorRecord) -> bool:
    """By its name, since other values may well be the same at every step: a seed, a rate or a frozen weight."""
    is_a_number = len(tensor.shape) <= 1 and tensor.source.dtype not in dtypes.OPAQUE
    return is_a_number and bool(_STEP_COUNTER.search(tensor.name)) and not _COUNTS_SOMETHING_ELSE.search(tensor.name)


def _checksum(source: Source, on_block: Callable[[], None] = lambda: None) -> int:
    if source.dtype in dtypes.OPAQUE:
        return packed(source)[1]
    crc = 0
    for block in source.scan(source.blocks()):
        crc = crc32c(raw_bytes(block), crc)
        on_block()
    return crc


def _destination(request: SaveRequest) -> str:
    return f"{request.path} {request.step}"
