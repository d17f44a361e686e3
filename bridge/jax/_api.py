"""`bridge.jax.save` and `bridge.jax.load`."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

from bridge.core import tree as trees
from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.report import Report
from bridge.core.user_warnings import warn
from bridge.hosts.savers import saver_for
from bridge.jax import _flax_annotations, _keras_statics, _private
from bridge.jax._device_arrays import Destination, DeviceChooser, place
from bridge.jax._live_trees import live_tree
from bridge.keras_model import live_statics
from bridge.reads.scheduler import Progress
from bridge.rules import target_fit
from bridge.rules.target_fit import Fit
from bridge.storage.paths import PathLike
from bridge.transfer import live_save, opener
from bridge.transfer.device_loads import LoadOptions
from bridge.transfer.opener import Openable
from bridge.transfer.options import ReadKeywords, ReadOptions
from bridge.transfer.save_request import SaveKeywords


@overload
def save(path: PathLike, tree: Any, *, wait: Literal[True] = True, **options: Unpack[SaveKeywords]) -> Report: ...
@overload
def save(path: PathLike, tree: Any, *, wait: Literal[False], **options: Unpack[SaveKeywords]) -> Future[Report]: ...
@overload
def save(path: PathLike, tree: Any, *, wait: bool, **options: Unpack[SaveKeywords]) -> Report | Future[Report]: ...
def save(path: PathLike, tree: Any, *, wait: bool = True, **options: Unpack[SaveKeywords]) -> Report | Future[Report]:
    """Saves a pytree with its layouts.

    Each distinct shard is written once, and nothing is gathered. With several processes, all must call this.

    Args:
        path: Where to write. With `step`, the run's folder.
        tree: Any pytree of arrays, Python scalars and strings. Leaves that are functions are skipped.
            A Keras model on the JAX backend, or one in the tree, is saved with its optimizer.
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
        >>> bridge.jax.save("run", {"w": jax.numpy.ones(3)}, step=100, keep=2).tensors
        1
    """

    def present(naming: Naming) -> CheckpointRecord:
        checkpoint = live_tree(tree).present(True, naming).checkpoint
        if options.get("like") is None:
            return _keras_statics.with_digests(checkpoint, tree)
        return _keras_statics.with_static_state(checkpoint, tree)

    return live_save.save(path, present, wait, options, saver_for(_private.runtime(), options))


def load(
    path: Openable,
    *,
    like: Any = None,
    mesh: Any = None,
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    shard: bool = False,
    memory: int | str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Any:
    """Loads any checkpoint as a pytree.

    Args:
        path: Anything that `bridge.open` takes.
        like: A real or abstract pytree, whose structure, dtypes and shardings the result takes. Its functions
            pass through. A Keras model, or one in the tree, gets the values in place and is returned.
        mesh: A `jax.sharding.Mesh` or `bridge.Mesh`. Saved layouts go onto it by axis name.
        partial: Leaves that nothing matches stay as they are, and a warning lists them.
        cast: Converts to the dtypes of `like`.
        resize: Crops or pads with zeros to the shapes of `like`.
        shard: Splits large tensors that have no layout over `mesh`, where they would be replicated.
        memory: The budget for host memory beside the result, 1 GiB by default. A larger shard is held alone.
        progress: Is called, from any thread, with the bytes done and the bytes in all.
        **options: The reading options of `bridge.open`, such as `layouts`.

    Returns:
        The pytree.

    Example:
        >>> report = bridge.jax.save("model", {"w": jax.numpy.ones(3)})
        >>> bridge.jax.load("model")
        {'w': Array([1., 1., 1.], dtype=float32)}
    """
    reading = ReadOptions.of(options)
    source, fit = opener.opened(path, reading), Fit(partial, cast, resize)
    fetching = LoadOptions(source.is_remote, progress, memory)
    chooser = DeviceChooser(mesh, shard, reading.layouts)
    if like is None:
        fit.warn_of_no_target()
        values = place([Destination(tensor) for tensor in source.tensors], chooser, fetching)
        return trees.build(zip((t.path for t in source.tensors), values, strict=True), source.containers)
    unpacked = live_tree(like, to_receive=source)
    target = unpacked.present(False, reading.naming)
    found = target_fit.match(source, _keras_statics.with_static_state(target.checkpoint, like), "restored", fit)
    leaves = dict(zip(target.records, target.leaves, strict=True))
    annotations = _flax_annotations.of_target(target)
    destinations = []
    for leaf, tensor in found.values.items():
        as_leaf = replace(tensor, kind=leaf.kind, key_impl=leaf.key_impl)
        destinations.append(Destination(as_leaf, leaves[leaf], annotations.get(leaf)))
    leaves.update(zip(found.values, place(destinations, chooser, fetching), strict=True))
    if found.missing or found.unused:
        warn(str(found.report("restored")))
    both = zip(target.records, target.leaves, strict=True)
    live_statics.forget_traces(_keras_statics.layers_in(like))
    return unpacked.assigned(target.structure.unflatten(leaf if r is None else leaves[r] for r, leaf in both))
