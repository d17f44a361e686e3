"""Symbolic links at a destination. A write goes to what they point to, and they stay."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from bridge.storage.local import LocalPath, attempting
from bridge.storage.location import Location


def is_link(path: Location) -> bool:
    return not path.remote and os.path.islink(path.url)


def followed(path: Location) -> Location:
    return path.resolved() if is_link(path) else path


def stem_behind(stem: Location, suffix: str) -> Location:
    """Where a checkpoint of several files really is, if its name or its index, `stem` + `suffix`, is a link."""
    stem = followed(stem)
    index = followed(stem.suffixed(suffix))
    name = index.name.removesuffix(suffix)
    return index.parent / name if is_link(stem.suffixed(suffix)) and name not in ("", index.name) else stem


@contextmanager
def renewed(new: Mapping[Location, Location], there: Callable[[], Sequence[Location]]) -> Iterator[None]:
    """Around a commit that gives data files other names: links to the `new` ones, in place of those that it breaks."""
    _point(new)
    try:
        yield
        _point(new)  # a writer that lost may have taken them for broken
    finally:
        for link in there():
            if is_link(link) and not link.is_file():
                link.remove()


def _point(links: Mapping[Location, Location]) -> None:
    for link, target in links.items():
        if link != target and link.resolved() != target.resolved():
            link.remove()
            with attempting("link to", target):
                os.symlink(os.path.relpath(target.resolved().url, link.parent.resolved().url), link.url)


def targets_in(folder: Location) -> list[Location]:
    """What the links in a folder, at any depth, point to."""
    if folder.remote:
        return []
    try:
        entries = list(os.scandir(folder.url))
    except OSError:
        return []
    targets: list[Location] = []
    for entry in entries:
        if entry.is_symlink():
            targets.append(LocalPath(f"{folder}/{entry.name}").resolved())
        elif entry.is_dir():
            targets += targets_in(LocalPath(f"{folder}/{entry.name}"))
    return targets
