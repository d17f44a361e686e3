"""`bridge.open`, and the opening of whatever any entry point is given to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from bridge.core.checkpoint import CheckpointRecord, renamed
from bridge.formats import composite_marks, table
from bridge.keras_model import static_digests
from bridge.rules import model_parts
from bridge.runs import path_lookup, step_choice
from bridge.storage.paths import PathLike, locate
from bridge.transfer import pending_saves, static_strings
from bridge.transfer.options import ReadKeywords, ReadOptions
from bridge.transfer.public_checkpoint import Checkpoint, Live, record_of, state_of

Openable = PathLike | Checkpoint | Live | Mapping[str, Any] | Sequence[Any]


def open(path: Openable, **options: Unpack[ReadKeywords]) -> Checkpoint:
    """Opens a checkpoint of any format, reading only its metadata.

    Args:
        path: A file, folder, prefix or run, local or in a bucket; an open checkpoint; a trace; a nest of NumPy
            arrays; or the TensorStore spec of a zarr array.
        **options: The reading options, which every function that reads takes too.
            step: The step of a run. By default, the latest finished one.
            item: Which checkpoint, where a folder holds several.
            names: How tensors are named: "auto", "paths" or "keys".
            include: A pattern, or several, of the names to keep.
            exclude: A pattern, or several, of the names to leave out.
            optimizer: False leaves out optimizer state.
            unreplicate: True drops pmap's leading axis, after checking that the replicas agree.
            layouts: A `LayoutMap`, or a list of (regular expression, spec). The rules carry each layout along.
            rules: `Rules`, or the path of a rules file. They apply last.

    Returns:
        The checkpoint: a mapping of names to lazy tensors.

    Example:
        >>> report = bridge.convert({"enc": {"kernel": np.ones((8, 4))}, "step": 3}, "model")
        >>> list(bridge.open("model", include="enc"))
        ['enc/kernel']
    """
    record = opened(path, ReadOptions.of(options))
    return path if isinstance(path, Checkpoint) and record is record_of(path) else Checkpoint(record)


def opened(source: Openable | CheckpointRecord, options: ReadOptions) -> CheckpointRecord:
    found = renamed(_found(source, options), options.naming)
    composite_marks.mark(found)
    static_strings.recognize(found)
    if options.include or options.exclude or not options.optimizer:
        from bridge.rules.selection import selected

        found = _after_dropping(found, selected(found, options.include, options.exclude, options.optimizer))
    if options.unreplicate:
        from bridge.rules.replicas import unreplicated

        found = unreplicated(found)
    if options.layouts is not None:
        found = options.layouts.applied(found)
    if options.rules is not None:
        from bridge.rules.application import applied
        from bridge.rules.composite_weights import through_rules
        from bridge.rules.optimizer_rules import set_aside

        rules = options.rules if options.optimizer else set_aside(options.rules, found)
        found = _without_waived(found, options.exclude)
        found = _after_dropping(found, through_rules(found, partial(applied, rules=rules)))
        found = static_digests.remembered(found, rules.target_model.static)
    return _without_waived(found, options.exclude)


def _without_waived(found: CheckpointRecord, exclude: Sequence[str]) -> CheckpointRecord:
    if not exclude:
        return found
    from bridge.rules.selection import without_waived

    return without_waived(found, exclude)


def _found(source: Any, options: ReadOptions) -> CheckpointRecord:
    if isinstance(source, CheckpointRecord):
        found = source
    elif isinstance(source, Checkpoint):
        found = record_of(source)
    elif isinstance(source, Live):
        found = state_of(source, options.naming)
    elif type(source).__name__ == "Spec":
        return _found(source.to_json(), options)
    elif _is_spec(source):
        pending_saves.wait_for_all()
        found = table.read_spec(source)
    elif isinstance(source, Mapping | list | tuple) or type(source).__name__ == "ndarray":
        from bridge.formats import numpy_trees

        found = numpy_trees.present(source)
    else:
        path = locate(source)
        pending_saves.wait_for(path)
        return path_lookup.open_path(path, options.choice, options.naming)
    step_choice.require_named(found.path, options.choice)
    return found


def _is_spec(source: Any) -> bool:
    """A model may have a layer called "driver", but that is no text."""
    return (
        isinstance(source, Mapping)
        and isinstance(source.get("driver"), str)
        and ("kvstore" in source or not _holds_arrays(source))
    )


def _holds_arrays(node: Any) -> bool:
    if isinstance(node, Mapping):
        node = list(node.values())
    return any(map(_holds_arrays, node)) if isinstance(node, list | tuple) else hasattr(node, "shape")


def _after_dropping(before: CheckpointRecord, after: CheckpointRecord) -> CheckpointRecord:
    if after.native is not None and len(after) < len(before):
        after.native = after.native.without({t.key for t in before.tensors} - {t.key for t in after.tensors})
    model_parts.follow(before, after)
    return after
