"""Holds a read to one version of each file, so that a checkpoint replaced meanwhile is an error and never a mix."""

from __future__ import annotations

from dataclasses import dataclass, field

from bridge.core.errors import DamagedError

Version = bytes  # what a file system or a bucket says of a file, which changes when the file does
ANY: Version = b"*"  # as the version that a change expects, no condition


@dataclass
class Versions:
    """The version at which each file was first seen. In `whole_folder` no file but those seen may appear."""

    seen: dict[str, Version] = field(default_factory=dict)
    whole_folder: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # of those versions, in a bucket, where asking costs

    def is_in_whole_folder(self, url: str) -> bool:
        return self.whole_folder is not None and url.startswith(f"{self.whole_folder}/")

    def check(self, url: str, now: Version | None, to_keep: Version | None = None) -> None:
        """`now` is None for a missing file. A kept version may be only part of a later one, as a listing's is."""
        first = self.seen.get(url)
        if first is not None:
            is_same = now is not None and first in now
        elif now is None:
            is_same = True
        else:
            is_same = not self.is_in_whole_folder(url) and self.seen.setdefault(url, to_keep or now) in now
        if not is_same:
            raise changed(url, is_missing=now is None)


def changed(file: object, is_missing: bool = False) -> DamagedError:
    what = "is missing: it was removed" if is_missing else "changed"
    return DamagedError(
        f"{file} {what} after the checkpoint was opened, and values of two saves must not be mixed. "
        "Open it again, or read a step that is not being rewritten"
    )
