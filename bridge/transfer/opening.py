"""`bridge.open`, and the options that every entry point takes to choose and rearrange tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from bridge.core.checkpoint import Checkpoint
from bridge.formats.detect import open_path
from bridge.storage.location import PathLike
from bridge.transfer.collector import collector_paused

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules

Openable = PathLike | Checkpoint | Mapping[str, Any]


class Selection(TypedDict, total=False):
    """Applied before the rules: patterns of names to keep or leave out, optimizer state, and pmap's leading axis."""

    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    optimizer: bool
    unreplicate: bool


def open(
    path: Openable,
    *,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    rules: Rules | PathLike | None = None,
    **selection: Unpack[Selection],
) -> Checkpoint:
    """Opens a checkpoint of any format, reading only its metadata.

    `step` and `item` choose among several in a folder. `names` is "auto", "paths" or "keys".
    """
    if unknown := selection.keys() - Selection.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    with collector_paused():
        found = path if isinstance(path, Checkpoint) else open_path(path, step, item, names)
        include, exclude = selection.get("include"), selection.get("exclude")
        if include or exclude or not selection.get("optimizer", True):
            from bridge.mapping.selecting import selected

            found = _with_graph_pruned(found, selected(found, include, exclude, selection.get("optimizer", True)))
        if selection.get("unreplicate"):
            from bridge.mapping.replicas import unreplicated

            found = unreplicated(found)
        if rules is not None:
            from bridge.mapping.applying import applied
            from bridge.mapping.rules import Rules

            found = _with_graph_pruned(found, applied(found, rules if isinstance(rules, Rules) else Rules.load(rules)))
    return found


def _with_graph_pruned(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    if after._tf_graph and len(after) < len(before):
        from bridge.formats.tensorflow import graph

        kept = {tensor.key for tensor in after._tensors}
        after._tf_graph = graph.without(after._tf_graph, {t.key for t in before._tensors} - kept)
    return after
