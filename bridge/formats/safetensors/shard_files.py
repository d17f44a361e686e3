"""The files that one safetensors checkpoint can have: a whole file, or shards under an index."""

from __future__ import annotations

import re

from bridge.formats import shard_index
from bridge.storage import links
from bridge.storage.location import Location

SUFFIX = ".safetensors"
_SHARD = re.compile(r"(?P<stem>.*?)(?P<token>-[0-9a-f]{8})?-\d{5,}-of-\d{5,}\.safetensors", re.DOTALL)


class ShardFiles:
    """The names that go with the file `whole`. A shard's may have a token, which sets it apart from older ones."""

    def __init__(self, whole: Location) -> None:
        self.whole = whole
        self.index = whole.suffixed(shard_index.SUFFIX)
        self.folder = whole.parent
        self.stem = whole.name.removesuffix(SUFFIX)

    def numbered(self, count: int, token: str) -> list[Location]:
        names = [f"{self.stem}{token}-{number:05d}-of-{count:05d}{SUFFIX}" for number in range(1, count + 1)]
        return [self.folder / name for name in names]

    def is_shard(self, name: str) -> bool:
        found = _SHARD.fullmatch(name.removeprefix(self.stem))
        return name.startswith(self.stem) and found is not None and not found["stem"]

    def has_token(self, shard: Location) -> bool:
        found = _SHARD.fullmatch(shard.name.removeprefix(self.stem))
        return found is not None and bool(found["token"])

    def shards(self) -> list[Location]:
        """Those that are there."""
        return [self.folder / name for name in self.folder.names(self.stem) if self.is_shard(name)]

    def holds(self, file: Location) -> bool:
        file = file.resolved()
        is_named_so = file.name in (self.whole.name, self.index.name) or self.is_shard(file.name)
        return is_named_so and file.parent == self.folder.resolved()


def as_typed(destination: Location) -> Location:
    """The whole file that shards stand for. A destination may name it, its index or its folder."""
    name = destination.name.removesuffix(shard_index.SUFFIX)
    return destination.parent / name if name.endswith(SUFFIX) else destination / f"model{SUFFIX}"


def behind(whole: Location) -> ShardFiles:
    """Where the files really are, if the whole one or the index is a link to another of its kind."""
    real = links.stem_behind(whole, shard_index.SUFFIX)
    return ShardFiles(real if real.name.endswith(SUFFIX) else whole)


def of_one_file(file: Location) -> ShardFiles:
    """The same for a write of a whole file, which follows a link to anything."""
    file = links.followed(file)
    return behind(file) if links.is_link(file.suffixed(shard_index.SUFFIX)) and not file.is_file() else ShardFiles(file)


def whole_of(name: str) -> str:
    """The name of the whole file that a shard or an index goes with; empty for any other name."""
    if shard := _SHARD.fullmatch(name):
        return shard["stem"] + SUFFIX
    return name.removesuffix(shard_index.SUFFIX) if name.endswith(SUFFIX + shard_index.SUFFIX) else ""
