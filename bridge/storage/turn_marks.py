"""Turns in a folder that several hosts share, where the kernel's locks are missing or reach only one of them.

A writer puts an empty file in the folder, its mark, and then lists the folder. It has the turn if there is no other.
Of two that see each other, the later name withdraws. A mark that its writer has stopped touching is removed.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bridge.core import log
from bridge.core.errors import StorageError
from bridge.storage.location import TURN_MARK

_PAUSE_SECONDS = 0.05
_BEAT_SECONDS = 5
_PATIENCE_SECONDS = 120  # longer than NFS and gcsfuse remember a file's times


@contextmanager
def marked(folder: str, name: str) -> Iterator[None]:
    """Writers that use the same `name` must be kept apart by other means."""
    mark = Path(folder, TURN_MARK + name)
    is_over = threading.Event()
    try:
        _wait_for_turn(mark)
        place = _identity(folder) if mark.exists() else None
        threading.Thread(target=_show_life, args=(mark, is_over), daemon=True).start()
        yield
        if place is not None and not mark.exists() and _identity(folder) == place:  # a mark moves with its folder
            raise StorageError(
                f"this process stood still while it was committing in {folder}, and another took over. "
                "Verify the checkpoint, and save again"
            )
    finally:
        is_over.set()
        _remove(mark)


def _wait_for_turn(mark: Path) -> None:
    first_seen: dict[tuple[Path, int], float] = {}  # by our own clock, since the hosts' clocks may differ
    must_withdraw = False
    while True:
        if must_withdraw:
            _remove(mark)
        else:
            with suppress(OSError):  # a parent that is read-only is locked all the same
                mark.touch(0o600)
        rivals = [other for other in mark.parent.glob(f"{TURN_MARK}*") if other != mark]
        if not rivals and not must_withdraw:
            return
        must_withdraw = any(rival < mark for rival in rivals)
        for rival in rivals:
            if _has_gone_still(rival, first_seen):
                log.debug(f"removing {rival}, whose writer has died")
                rival.unlink(missing_ok=True)
        if rivals:
            _pause()


def _has_gone_still(mark: Path, first_seen: dict[tuple[Path, int], float]) -> bool:
    try:
        sign = (mark, mark.stat().st_mtime_ns)
    except FileNotFoundError:
        return False
    return time.monotonic() - first_seen.setdefault(sign, time.monotonic()) > _PATIENCE_SECONDS


def _pause() -> None:
    time.sleep(_PAUSE_SECONDS)


def _show_life(mark: Path, is_over: threading.Event) -> None:
    while not is_over.wait(_BEAT_SECONDS):
        with suppress(OSError):
            os.utime(mark)


def _identity(folder: str) -> int | None:
    return os.stat(folder).st_ino if os.path.isdir(folder) else None


def _remove(mark: Path) -> None:
    with suppress(OSError):
        mark.unlink()
