"""The rules for what a write may replace."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from bridge.core.errors import DeniedError, DestinationError
from bridge.storage import commits
from bridge.storage.location import Location


def taken(destination: Location) -> DestinationError:
    return DestinationError(f"{destination} exists. Pass --overwrite (overwrite=True) to replace it")


def not_a_checkpoint(destination: Location, stranger: str = "") -> DestinationError:
    cause = f"holds {stranger!r}, which is not part of a checkpoint" if stranger else "is not a checkpoint"
    return DestinationError(f"{destination} exists and {cause} of this format, so it is never replaced. Use a new path")


def not_in_a_bucket(destination: Location) -> DestinationError:
    return DestinationError(
        f"{destination} exists, and a bucket cannot overwrite a folder in one step. Use a new path or step"
    )


def check_folder(destination: Location, overwrite: bool, strangers: Callable[[Location], list[str]]) -> None:
    """`strangers` lists what in a folder is not part of a checkpoint: everything, if it holds none."""
    with suppress(DeniedError):  # a bucket's policy may open only what is inside the folder
        if destination.is_file():
            raise not_a_checkpoint(destination)
    if commits.contents(destination):
        if found := strangers(destination):
            raise not_a_checkpoint(destination, found[0])
        if not overwrite:
            raise taken(destination)


def check_file(destination: Location, overwrite: bool, is_same_format: Callable[[Location], bool]) -> None:
    if destination.is_dir():
        raise DestinationError(f"{destination} is a folder, and this format is one file. Name a file inside it")
    if destination.is_file():
        if not is_same_format(destination):
            raise not_a_checkpoint(destination)
        if not overwrite:
            raise taken(destination)
