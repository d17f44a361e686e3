"""Where the store may be written: as a folder of its own, or as one item among those of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from bridge.core.errors import DamagedError, DeniedError, DestinationError, FormatError, parsing, some
from bridge.formats import description, destinations
from bridge.formats.orbax import files, ownership, step_record
from bridge.formats.writer_protocol import Order
from bridge.storage import commits, overlap
from bridge.storage.location import Location
from bridge.storage.transaction import superseded


def look_ahead(order: Order) -> None:
    folder = order.destination
    overlap.ask_ahead(folder, folder.is_file, *([folder.names] if order.item else []))


def check(order: Order) -> None:
    folder, item = order.destination, order.item
    overlap.ask_ahead(folder, folder.is_file, folder.names)
    if item and folder.remote and ownership.trees_of(folder) != [folder]:
        _check_item_in_a_bucket(folder, item, order.overwrite)
    elif item and ownership.has_items_besides(folder, item):  # another process has made the step meanwhile
        if order.overwrite and not commits.is_vacant(folder / item):
            raise superseded(folder / item)
        _check_tree(folder / item, False, lambda entries: False)
    elif item and folder.remote:
        raise destinations.not_in_a_bucket(folder)
    else:
        if not item:
            _refuse_several_items(folder)
        _check_tree(folder, order.overwrite, partial(step_record.is_uncommitted, folder))


def _refuse_several_items(step: Location) -> None:
    """One tree in their place would take the others with it."""
    step_now = commits.standing_for(step)
    if files.STEP in step_now.names() and len(trees := ownership.trees_of(step_now)) > 1:
        items = [tree.name for tree in trees]
        raise DestinationError(
            f"{step} is a step that holds {some(items)}, and a write replaces only one item. Name it, as in "
            f"{step / items[0]}"
        )


def _check_tree(root: Location, overwrite: bool, is_unfinished: Callable[[Sequence[str]], bool]) -> None:
    destinations.check_folder(root, overwrite, ownership.strangers, is_unfinished, ownership.is_task_file)


def _check_item_in_a_bucket(step: Location, item: str, overwrite: bool) -> None:
    """The other items stay, whether they have committed or are still being written."""
    with suppress(DeniedError):
        if step.is_file():
            raise destinations.not_a_checkpoint(step)
    entries = step.names()
    destinations.refuse_half_removed(step, entries)
    for other in ownership.trees_of(step):
        if other.name != item and files.STEP not in entries and not _is_an_item(other):
            raise destinations.not_a_checkpoint(step, other.name)
    is_unfinished = step_record.is_uncommitted(step, entries)
    if is_unfinished and not overwrite:
        raise destinations.taken(step)
    root = step / item
    _check_tree(root, overwrite, lambda inside: is_unfinished or step_record.is_uncommitted(root, inside))


def _is_an_item(entry: Location) -> bool:
    return not entry.is_file() and (commits.is_vacant(entry, ownership.is_task_file) or not ownership.strangers(entry))


def record_committed_items(step: Location) -> None:
    """In a bucket an item commits first, and a kill may leave its step without the record that Orbax reads."""
    if not step.remote or files.STEP in step.names():
        return
    for root in ownership.trees_of(step):
        if root != step and {files.SIDECAR, files.MARKER} <= set(root.names()):
            sidecar = root / files.SIDECAR
            with suppress(DamagedError, FormatError), parsing(sidecar):
                described = description.loads(sidecar.read(), sidecar, {})
                step_record.add_item(step, root.name, described.get("metadata", {}))


def reopen_unfinished_item(order: Order) -> None:
    """Removes the marker of an item that Orbax, or an earlier release, finished in a step that it did not."""
    step = order.destination
    if order.item and order.overwrite and step.remote and step_record.is_uncommitted(step, step.names()):
        with step.unchanging():  # the answer may have been an old one
            if step_record.is_uncommitted(step, step.names()):
                (step / order.item / files.MARKER).remove()
