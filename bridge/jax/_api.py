"""`bridge.jax.save` and `bridge.jax.load`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from bridge.core import tree as trees
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import warn
from bridge.jax import _private
from bridge.jax._placing import place
from bridge.jax._present import present
from bridge.mapping import matching
from bridge.storage.location import PathLike, locate
from bridge.transfer import opening, saving
from bridge.transfer.collector import collector_paused
from bridge.transfer.opening import Openable, Selection
from bridge.transfer.saving import SaveOptions

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules


def save(
    path: PathLike,
    tree: Any,
    *,
    to: str = "orbax",
    like: PathLike | Checkpoint | None = None,
    rules: Rules | PathLike | None = None,
    overwrite: bool = False,
    step: int | None = None,
    keep: int | None = None,
    wait: bool = True,
    **options: Unpack[SaveOptions],
) -> Any:
    """Saves a pytree with its layouts. Each distinct shard is written once, and nothing is gathered.

    Returns a `Report` or, with `wait=False`, a `concurrent.futures.Future` of one as soon as the values are copied.
    With `step`, `path` is a run's folder, and `keep` prunes it. With several processes, all must call this.
    """
    request = saving.Request(locate(path), to, like, rules, overwrite, step, keep, options)
    return saving.save(lambda: present(tree, values=True).checkpoint, request, wait, _private.runtime())


def load(
    path: Openable,
    *,
    like: Any = None,
    mesh: Any = None,
    rules: Rules | PathLike | None = None,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    shard: bool = False,
    **selection: Unpack[Selection],
) -> Any:
    """Loads any checkpoint as a pytree: in the structure, dtypes and shardings of `like`, if given.

    Saved layouts go onto `mesh` by axis name. Tensors that have none are replicated on it, or with `shard`, split
    if they are large. With `partial`, leaves that nothing matches stay as they are, and a warning lists them.
    """
    with collector_paused():
        source = opening.open(path, step=step, item=item, names=names, rules=rules, **selection)
        if like is None:
            values = place([(tensor, None) for tensor in source._tensors], mesh, shard, source._is_remote)
            return trees.build(zip((t._path for t in source._tensors), values, strict=True), source._containers)
        target = present(like, values=False)
        found = matching.match(source, target.checkpoint, "restored", partial=partial, cast=cast, resize=resize)
        leaves = dict(zip(target.checkpoint._tensors, target.leaves, strict=True))
        pairs = [(replace(tensor, _kind=leaf._kind), leaves[leaf]) for leaf, tensor in found.values.items()]
        leaves.update(zip(found.values, place(pairs, mesh, shard, source._is_remote), strict=True))
    if found.missing or found.unused:
        warn(str(found.report("restored")))
    return target.structure.unflatten(leaves.values())
