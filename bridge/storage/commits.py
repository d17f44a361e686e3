"""What a folder holds while a commit is under way, or after one was killed."""

from __future__ import annotations

from collections.abc import Callable

from bridge.storage import claims, staging
from bridge.storage.location import Location

# Inside a folder that is being overwritten in place, the whole new checkpoint. While it is there, it is what opens.
ARRIVING = f"whole{staging.UNFINISHED}-arriving"
# Release 0.1.0 set the old checkpoint aside under this suffix, where it could not swap two folders.
PREVIOUS = f"{staging.UNFINISHED}-previous"
DATA_FOLDER = "d"  # in a bucket, tasks may write straight into this part of a folder, under names of their own


def standing_for(folder: Location) -> Location:
    """Where a folder's checkpoint is: elsewhere, if a commit is under way or was killed."""
    if folder.remote:
        return folder
    arriving = (folder / ARRIVING).names()
    if arriving and not claims.in_force(arriving):
        return folder / ARRIVING
    if not folder.is_dir() and folder.suffixed(PREVIOUS).is_dir():
        return folder.suffixed(PREVIOUS)
    return folder


def is_bookkeeping(path: str) -> bool:
    """Whether a path in a folder is in one of our staging folders, is a claim, or came with a new file system."""
    name = path.partition("/")[0]
    return is_staged(path) or name.endswith(claims.CLAIM) or name == "lost+found"


def is_staged(path: str) -> bool:
    """Whether a path in a folder is in one of our staging folders, or is a part of an upload."""
    names = path.split("/")
    return staging.is_scratch(names[0]) or staging.PARTS in names


def contents(folder: Location) -> list[str]:
    return [name for name in folder.names() if not is_bookkeeping(name)]


def is_vacant(folder: Location, is_task_file: Callable[[str], bool] = lambda path: False) -> bool:
    """Whether a folder holds nothing but what writers who have not committed put there."""
    entries = folder.names()
    names = {name for name in entries if not is_bookkeeping(name)}
    if not names:
        return True
    if not claims.in_force(entries) and names != {DATA_FOLDER}:
        return False
    paths = folder.files()
    claimed: set[str] = set()
    for name in claims.in_force(paths):
        claimed |= claims.read(folder / name).files
    return all(path in claimed or is_bookkeeping(path) or is_task_file(path) for path in paths)
