"""`bridge.tf.save`, `restore` and `load`."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future
from typing import Any, Literal, Unpack, overload

import tensorflow as tf

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.report import Report
from bridge.core.sources import Abstract, InMemory
from bridge.core.tensor import Purpose
from bridge.formats.tensorflow.object_graph import SAVE_COUNTER
from bridge.formats.tensorflow.tf_keys import is_name_based
from bridge.hosts.savers import saver_for
from bridge.reads.scheduler import Progress
from bridge.rules import target_fit
from bridge.rules.target_fit import Fit
from bridge.storage.paths import PathLike
from bridge.tf import (
    _device_values,
    _layouts,
    _new_variables,
    _normalization,
    _private,
    _static_state,
    _variables,
)
from bridge.tf._loaded_functions import LoadedFunctions
from bridge.tf._trackables import PresentedRoot
from bridge.transfer import live_save, opener
from bridge.transfer.device_loads import LoadOptions
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadKeywords, ReadOptions
from bridge.transfer.save_request import SaveKeywords


@overload
def save(path: PathLike, root: Any, *, wait: Literal[True] = True, **options: Unpack[SaveKeywords]) -> Report: ...
@overload
def save(path: PathLike, root: Any, *, wait: Literal[False], **options: Unpack[SaveKeywords]) -> Future[Report]: ...
@overload
def save(path: PathLike, root: Any, *, wait: bool, **options: Unpack[SaveKeywords]) -> Report | Future[Report]: ...
def save(path: PathLike, root: Any, *, wait: bool = True, **options: Unpack[SaveKeywords]) -> Report | Future[Report]:
    """Saves TF objects with the keys and graph of `tf.train.Checkpoint.write`, and their layouts.

    Each distinct shard is written once, and nothing is gathered. With several DTensor clients, all must call this.
    Under a MultiWorkerMirroredStrategy any or all of the workers may, and one writes for them.

    Args:
        path: Where to write. With `step`, the run's folder.
        root: A trackable, or a dict of them.
        wait: False returns as soon as the values are copied, and writes in the background.
        **options: `to`, `like`, `max_shard_size`, `overwrite`, `memory`, `partial`, `cast`, `resize` and `progress`,
            as in `bridge.convert`; `names`, `include`, `exclude`, `optimizer`, `unreplicate` and `rules`, as in
            `bridge.open`; and these:
            step: Writes this step of a run.
            item: The name of the step's Orbax item. By default, the one that the run has.
            metadata: A dict that JSON can hold, kept as Orbax's custom metadata.
            collective: False saves from this process alone, which must hold every array whole.
            keep: Removes our older steps, leaving this many.
            timeout: How many seconds another process may be silent before it counts as dead.

    Returns:
        A report or, with `wait=False`, a `concurrent.futures.Future` of one.

    Example:
        >>> bridge.tf.save("run", {"w": tf.Variable([1.0, 2.0])}, step=100, keep=2).tensors
        1
    """

    def present(naming: Naming) -> CheckpointRecord:
        presented = PresentedRoot(root, True, naming, as_loaded=True)
        if options.get("like") is None:
            return _static_state.with_digests(presented)
        return _static_state.with_static_state_aside(presented, has_template=True)

    return live_save.save(path, present, wait, options, saver_for(_private.runtime(), options))


def restore(
    path: Openable,
    root: Any,
    *,
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Report:
    """Assigns any checkpoint to existing variables, each in its own layout.

    Everything is matched and read before anything is assigned, so an error leaves `root` as it was.

    Args:
        path: Anything that `bridge.open` takes.
        root: A trackable, or a dict of them, with its variables built.
        partial: Variables that nothing matches stay as they are, and the report lists them.
        cast: Converts to the variables' dtypes.
        resize: Crops or pads with zeros to the variables' shapes.
        memory: The budget for host memory beside the variables. A larger state is read twice: once to check it, and
            once to assign it. By default it is 1 GiB if any variable is on an accelerator, and otherwise unlimited.
        progress: Is called, from any thread, with the bytes done and the bytes in all.
        **options: The reading options of `bridge.open`.

    Returns:
        A report of what was restored.

    Example:
        >>> w = tf.Variable([0.0, 0.0])
        >>> report = bridge.tf.restore({"w": np.float32([1, 2])}, {"w": w})
        >>> w.numpy().tolist()
        [1.0, 2.0]
    """
    reading = ReadOptions.of(options)
    source, target = opener.opened(path, reading), PresentedRoot(root, False, reading.naming)
    _answer_to_variable_names(target, always=is_name_based(source))
    _take_open_sizes(source, target)
    loaded = LoadedFunctions(target)
    whole = _static_state.with_static_state(target, loaded)
    found = target_fit.match(source, whole, "restored", Fit(partial, cast, resize))
    _static_state.refuse_baked_changes(target, loaded, found.values)
    assignments = [(target.variables[leaf.key], t) for leaf, t in found.values.items() if leaf.key in target.variables]
    assign = _device_values.checked(assignments, LoadOptions(source.is_remote, progress, memory))
    others = {leaf.key: tensor for leaf, tensor in found.values.items() if leaf.key not in target.variables}
    counter = _unclaimed_save_counter(source, root, target)
    target.stateful.restore({key: InMemory(t.read(), t.source.dtype) for key, t in others.items()})
    assign()
    _normalization.refresh(_normalization.among(target.objects))
    _static_state.forget_traces(target)
    if counter is not None:
        root.save_counter.assign(counter)
    return found.report("restored")


def _answer_to_variable_names(target: PresentedRoot, always: bool) -> None:
    """As in TF, a name-based checkpoint goes by each variable's own name. A loaded TF1 model has no other."""
    names = {key: _variables.name_of(variable) for key, variable in target.variables.items()}
    uses = Counter(names.values())
    for leaf in target.checkpoint.tensors:
        if leaf.key in names and uses[names[leaf.key]] == 1 and (always or leaf.name.startswith("variables/")):
            leaf.aliases = (*leaf.aliases, names[leaf.key])


def _take_open_sizes(source: CheckpointRecord, target: PresentedRoot) -> None:
    """Where a variable's shape has None, it takes the checkpoint's size, as in TF."""
    open_shapes = {key: v.shape for key, v in target.variables.items() if not v.shape.is_fully_defined()}
    if not open_shapes:
        return
    for leaf, tensors in target_fit.candidates(source, target.checkpoint).items():
        if leaf.key in open_shapes and len(tensors) == 1:
            declared, stored = open_shapes[leaf.key], tensors[0].shape
            if declared.rank is None:
                leaf.source = Abstract(stored, leaf.source.dtype)
            elif declared.rank == len(stored):
                sizes = (size if fixed is None else fixed for fixed, size in zip(declared, stored, strict=True))
                leaf.source = Abstract(tuple(sizes), leaf.source.dtype)


def _unclaimed_save_counter(source: CheckpointRecord, root: Any, target: PresentedRoot) -> int | None:
    """A Checkpoint makes its counter on first use, and goes on numbering from the restored one."""
    if isinstance(root, tf.train.Checkpoint) and SAVE_COUNTER in source and SAVE_COUNTER not in target.checkpoint:
        return int(source[SAVE_COUNTER].read()) if source[SAVE_COUNTER].is_for(Purpose.BOOKKEEPING) else None
    return None


def load(
    path: Openable,
    *,
    mesh: Any = None,
    shard: bool = False,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Any:
    """Loads any checkpoint as new variables: DVariables, given a mesh or saved layouts.

    Args:
        path: Anything that `bridge.open` takes.
        mesh: A `dtensor.Mesh` or `bridge.Mesh`. Saved layouts go onto it by axis name.
        shard: Splits large tensors that have no layout over `mesh`, where they would be replicated.
        memory: The budget for host memory beside the result, 1 GiB by default. A larger shard is held alone.
        progress: Is called, from any thread, with the bytes done and the bytes in all.
        **options: The reading options of `bridge.open`.

    Returns:
        A trackable whose children are attributes, and also items. If it came from a TF checkpoint, `bridge.tf.save`
        writes it back with that one's keys and graph.

    Example:
        >>> bridge.tf.load({"dense": {"bias": np.float32([1, 2])}}).dense.bias.numpy().tolist()
        [1.0, 2.0]
    """
    _variables.require_eager()
    reading = ReadOptions.of(options)
    if reading.layouts is not None:
        reading.layouts.require_axes_in(None if mesh is None else _layouts.from_mesh(_layouts.to_mesh(mesh)))
    source = opener.opened(path, reading)
    return _new_variables.build(source, mesh, shard, LoadOptions(source.is_remote, progress, memory))
