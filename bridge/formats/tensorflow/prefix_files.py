"""The files beside a TF prefix: reserving names for new ones, and removing those that no index refers to."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from bridge.core.errors import DamagedError, Malformed
from bridge.formats.tensorflow import bundle, protobufs, sstable
from bridge.storage import staging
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


def is_ours(prefix: Location) -> bool:
    return bool(_header(prefix).HasField("description"))


def _data_files(prefix: Location) -> dict[Location, int]:
    """The data files beside a prefix, in order, each with the shard count in its name."""
    names = prefix.parent.names(f"{prefix.name}.data-")
    found = ((name, _DATA_SUFFIX.fullmatch(name, len(prefix.name))) for name in names)
    return {prefix.parent / name: int(suffix[1]) for name, suffix in found if suffix}


def reserve(prefix: Location, at_least: int) -> int:
    """In a bucket an unused last shard, created only if absent, reserves a shard count and with it a set of names."""
    in_use = {shard_count(prefix), *_data_files(prefix).values()}
    shards, claim = at_least, _RESERVATION + os.urandom(8).hex().encode()
    while shards in in_use or not bundle.data_file(prefix, shards - 1, shards).publish(claim, replace=False):
        shards += 1
    return shards


def is_reserved(prefix: Location) -> bool:
    """Whether there are data files, and all are under names that we reserved."""
    last_shards = [bundle.data_file(prefix, shards - 1, shards) for shards in set(_data_files(prefix).values())]
    return bool(last_shards) and all(file.head(len(_RESERVATION)) == _RESERVATION for file in last_shards)


def remove_data(prefix: Location, but: int) -> None:
    """Reservations go first, so that a rival writer learns that its data is going."""
    for file, shards in reversed(_data_files(prefix).items()):
        if shards != but and file.is_file():
            file.remove()


def remove_unindexed(prefix: Location) -> None:
    shards = shard_count(prefix)
    if shards or not prefix.suffixed(".index").is_file():
        remove_data(prefix, but=shards)


def remove(prefix: Location) -> None:
    """After a kill, what is left is known by an abandoned staging folder, or by its reservation, which goes last."""
    if not prefix.remote:
        staging.scratch_beside(prefix).make_dir()
    prefix.suffixed(".index").remove()
    for file in _data_files(prefix):
        file.remove()
