"""The files beside a TF prefix: reserving names for new ones, and removing those that no index refers to."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from bridge.core.errors import DamagedError, Malformed
from bridge.formats.tensorflow import bundle, protobufs, sstable
from bridge.storage import links, overlap, staging
from bridge.storage.location import Location

_DATA_SUFFIX = re.compile(r"\.data-\d{5,}-of-(\d{5,})")
_RESERVATION = b"reserved by checkpoint-bridge "


def _header(prefix: Location) -> Any:
    """An empty one where there is no index, or a damaged one, which may be overwritten too."""
    with suppress(Malformed, DamagedError):
        return protobufs.parse(protobufs.Header, sstable.first_value(prefix.suffixed(".index")))
    return protobufs.Header()


def shard_count(prefix: Location) -> int:
    return int(_header(prefix).shards)


def behind(prefix: Location) -> Location:
    """The prefix that a write goes to, if this one or its index is a link."""
    return links.stem_behind(prefix, ".index")


def was_written_by_us(prefix: Location) -> bool:
    return bool(_header(prefix).HasField("description"))


def is_ours(prefix: Location) -> bool:
    """Whether we wrote it as a step of a run."""
    header = _header(prefix)
    return header.HasField("description") and not header.is_no_step


def data_files(prefix: Location) -> dict[Location, int]:
    """The data files beside a prefix, in order, each with the shard count in its name."""
    names = prefix.parent.names(f"{prefix.name}.data-")
    found = ((name, _DATA_SUFFIX.fullmatch(name, len(prefix.name))) for name in names)
    return {prefix.parent / name: int(suffix[1]) for name, suffix in found if suffix}


def is_data_file(prefix: Location, name: str) -> bool:
    return name.startswith(prefix.name) and _DATA_SUFFIX.fullmatch(name, len(prefix.name)) is not None


def reserve(prefix: Location, at_least: int) -> int:
    """In a bucket an unused last shard, created only if absent, reserves a shard count and with it a set of names.

    It is above every count that is there, so that the names of a checkpoint that was replaced never come round again.
    """
    shards = max(at_least, shard_count(prefix) + 1, max(data_files(prefix).values(), default=0) + 1)
    reservation = _RESERVATION + os.urandom(8).hex().encode()
    while not bundle.data_file(prefix, shards - 1, shards).publish(reservation, None):
        shards += 1
    return shards


def is_reserved(prefix: Location) -> bool:
    """Whether there are data files, and all are under names that we reserved."""
    last_shards = [bundle.data_file(prefix, shards - 1, shards) for shards in set(data_files(prefix).values())]
    return bool(last_shards) and all(file.head(len(_RESERVATION)) == _RESERVATION for file in last_shards)


def remove_unindexed(prefix: Location) -> None:
    in_use = shard_count(prefix)
    if in_use or not prefix.suffixed(".index").is_file():
        for file, shards in data_files(prefix).items():
            if shards != in_use and file.is_file():
                file.remove()


def remove(prefix: Location) -> None:
    """After a kill, what is left is known by an abandoned staging folder, or by its reservation, which goes last."""
    index = prefix.suffixed(".index")
    if prefix.remote:
        from bridge.storage.bucket_litter import discard_uploads

        overlap.together(prefix, index.remove, lambda: discard_uploads(prefix.parent, f"{prefix.name}.data-"))
    else:
        staging.scratch_beside(prefix).make_dir()
        index.remove()
    found = data_files(prefix)
    last_shards = {bundle.data_file(prefix, shards - 1, shards) for shards in found.values()}
    prefix.each(lambda file: file.remove(), found.keys() - last_shards)
    prefix.each(lambda file: file.remove(), last_shards)
