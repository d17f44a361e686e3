"""The rules for what a write may replace, and the transaction that replaces it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from bridge.core import limits
from bridge.core.errors import DeniedError, DestinationError
from bridge.storage import claims, commits
from bridge.storage.local_transactions import LocalFiles, LocalFolder
from bridge.storage.location import Location
from bridge.storage.transaction import FileTransaction, FolderTransaction, OtherForm


def taken(destination: Location) -> DestinationError:
    return DestinationError(f"{destination} exists. Pass --overwrite (overwrite=True) to replace it")


def not_a_checkpoint(destination: Location, stranger: str = "") -> DestinationError:
    cause = f"holds {stranger!r}, which is not part of a checkpoint" if stranger else "is not a checkpoint"
    return DestinationError(f"{destination} exists and {cause} of this format, so it is never replaced. Use a new path")


def not_in_a_bucket(destination: Location) -> DestinationError:
    return DestinationError(
        f"{destination} exists, and a bucket cannot overwrite a folder in one step. Use a new path or step"
    )


def readable(metadata: bytes, destination: Location) -> bytes:
    """An index or a header, unless it is larger than a reader will take."""
    if len(metadata) > limits.METADATA_BYTES:
        raise DestinationError(
            f"{destination} would need {len(metadata):,} bytes of metadata, and could not be read back with over "
            f"{limits.METADATA_BYTES:,}. Write it in parts, with --include"
        )
    return metadata


def refuse_half_removed(folder: Location, entries: Sequence[str]) -> None:
    """In a bucket, a removal that is only slow could still delete what a writer put there."""
    if folder.remote and claims.CLAIM in entries:
        raise DestinationError(f"{folder} is being removed, or its removal was killed. Delete it, or use another step")


def check_folder(
    destination: Location,
    overwrite: bool,
    strangers: Callable[[Location], list[str]],
    is_unfinished: Callable[[Sequence[str]], bool],
    is_task_file: Callable[[str], bool] = lambda path: False,
) -> None:
    """`strangers` lists what in a folder is not part of a checkpoint: everything, if it holds none.

    `is_unfinished` tells from the entries whether, in a bucket, the save that wrote them has not committed.
    """
    with suppress(DeniedError):  # a bucket's policy may open only what is inside the folder
        if destination.is_file():
            raise not_a_checkpoint(destination)
    entries = destination.names()
    refuse_half_removed(destination, entries)
    if commits.is_vacant(destination, is_task_file):
        return
    if found := strangers(destination):
        raise not_a_checkpoint(destination, found[0])
    if destination.remote and not (claims.in_force(entries) or is_unfinished(entries)):
        raise not_in_a_bucket(destination)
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


def file_transaction(
    file: Location,
    check: Callable[[], None],
    data_files: Callable[[], Sequence[Location]] = tuple,
    other: OtherForm | None = None,
    is_data_file: Callable[[str], bool] = lambda name: False,
) -> FileTransaction:
    if not file.remote:
        return LocalFiles(file, check, data_files, other, is_data_file)
    from bridge.storage.bucket_files import BucketFiles

    return BucketFiles(file, check, data_files, other, is_data_file)


def folder_transaction(
    folder: Location, check: Callable[[], None], is_task_file: Callable[[str], bool] = lambda path: False
) -> FolderTransaction:
    if not folder.remote:
        return LocalFolder(folder, check)
    from bridge.storage.bucket_folders import BucketFolder

    return BucketFolder(folder, check, is_task_file)
