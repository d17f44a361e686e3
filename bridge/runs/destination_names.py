"""The names under which a checkpoint would not be found again, since `path_lookup` takes them for something else."""

from __future__ import annotations

from contextlib import suppress

from bridge.core.errors import DeniedError, DestinationError
from bridge.formats import shard_index, table
from bridge.formats.protocol import StoredAs, WrittenFormat
from bridge.formats.tensorflow import tf_files
from bridge.runs import survey
from bridge.storage import claims
from bridge.storage.location import Location, is_litter


def require_findable(destination: Location, format: WrittenFormat) -> None:
    _refuse(destination, _misleading(destination, format) or _taken_by_another(destination, format))


def require_unshared(destination: Location, format: WrittenFormat) -> None:
    """For the commit, by which time another writer may have given the name to another kind of checkpoint."""
    _refuse(destination, _taken_by_another(destination, format))
    with suppress(DeniedError):
        if format.stored_as is StoredAs.PREFIX and (destination.is_file() or destination.is_dir()):
            _refuse(destination, "another writer has made a file or a folder of that name")


def _refuse(destination: Location, cause: str) -> None:
    if cause:
        raise DestinationError(f"{destination} would not open as what is written there: {cause}. Use another name")


def _misleading(destination: Location, format: WrittenFormat) -> str:
    name = destination.name
    if is_litter(name):
        return "macOS gives such names to files of its own, which are passed over"
    if survey.is_named_unfinished(destination.url if format.stored_as is StoredAs.FOLDER else name):
        return "Orbax gives such names to saves that have not finished"
    if format.stored_as is not StoredAs.FILE or name.endswith(format.suffixes):
        return ""
    is_member = name != tf_files.STATE_FILE and any(name in other.members for other in table.FORMATS)
    if is_member or tf_files.OF_A_PREFIX.search(name) or name.endswith(shard_index.SUFFIX):
        return "that is the name of a part of another kind of checkpoint"
    return ""


def _taken_by_another(destination: Location, format: WrittenFormat) -> str:
    """A path opens as the prefix of other files before it does as a file or a folder."""
    for other in table.FORMATS:
        is_own = other.name == format.name or other.stored_as is format.stored_as is StoredAs.PREFIX
        with suppress(DeniedError):
            if not is_own and other.sniff_prefix(destination):
                return f"it is the name of a checkpoint of {other.title}, whose files lie beside it"
    with suppress(DeniedError):
        entries = destination.names() if format.stored_as is StoredAs.FILE else []
        if entries and (claims.in_force(entries) or table.of_folder(destination, entries)):
            return "it is a folder that is itself another kind of checkpoint"
    return ""
