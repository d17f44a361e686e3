"""Who may read a local checkpoint. One that replaces another is open to nobody to whom that was closed."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from bridge.storage import system
from bridge.storage.location import Location


def _statuses(paths: Iterable[Location]) -> dict[str, os.stat_result]:
    found = {}
    for path in paths:
        with suppress(OSError, UnicodeError):
            found[path.url] = os.stat(path.url)
    return found


def _shared_mode(statuses: Iterable[os.stat_result]) -> int:
    """What all of them allow."""
    mode = 0o7777
    for status in statuses:
        mode &= status.st_mode
    return mode


def copy(old: Iterable[Location], new: Iterable[Location]) -> None:
    """Gives files, or folders, the owner, group, mode and access list of the most private of the `old` that exist."""
    statuses = _statuses(old)
    if not statuses:
        return
    model = min(statuses, key=lambda url: (statuses[url].st_mode & 0o077).bit_count())
    mode = _shared_mode(statuses.values()) | stat.S_IRUSR
    if stat.S_ISDIR(statuses[model].st_mode):
        mode |= stat.S_IRWXU  # or the writer could not move it
    for path in new:
        has_group = system.give_to(path.url, statuses[model].st_uid, statuses[model].st_gid)
        system.copy_access_list(model, path.url)
        # Another group gets no more than everybody had.
        _set_mode(path, mode if has_group else mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))


def close_like(old: Iterable[Location], folder: Location) -> None:
    """Closes a staging folder to those who cannot read all of `old`. Others keep it, as a cluster's workers need."""
    statuses = _statuses(old).values()
    allowed = _shared_mode(statuses)
    for own in _statuses([folder]).values():
        is_group_let_in = allowed & stat.S_IRGRP and all(status.st_gid == own.st_gid for status in statuses)
        if not allowed & stat.S_IROTH:
            closed = stat.S_IRWXO if is_group_let_in else stat.S_IRWXO | stat.S_IRWXG
            _set_mode(folder, stat.S_IMODE(own.st_mode) & ~closed)


def _set_mode(path: Location, mode: int) -> None:
    with suppress(OSError):  # a file system that refuses has one mode for all its files
        os.chmod(path.url, mode)
