"""`bridge.tf.save`, `restore` and `load`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, Unpack

import tensorflow as tf

from bridge.core.checkpoint import Checkpoint
from bridge.core.report import Report
from bridge.core.sources import InMemory
from bridge.formats.tensorflow.graph import SAVE_COUNTER
from bridge.mapping import matching
from bridge.storage.location import PathLike, locate
from bridge.tf import _building, _private, _variables
from bridge.tf._present import Presented
from bridge.transfer import opening, saving
from bridge.transfer.fetching import fetch
from bridge.transfer.opening import Openable, Selection
from bridge.transfer.saving import SaveOptions

if TYPE_CHECKING:
    from bridge.mapping.rules import Rules


def save(
    path: PathLike,
    root: Any,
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
    """Saves a trackable, or a dict of them, with the keys and graph of `tf.train.Checkpoint.write`, and layouts.

    Returns a `Report` or, with `wait=False`, a `concurrent.futures.Future` of one as soon as the values are copied.
    With `step`, `path` is a run's folder, and `keep` prunes it. With several processes, all must call this.
    """
    request = saving.Request(locate(path), to, like, rules, overwrite, step, keep, options)
    names = options.get("names", "auto")
    return saving.save(lambda: Presented(root, True, names).checkpoint, request, wait, _private.runtime())


def restore(
    path: Openable,
    root: Any,
    *,
    rules: Rules | PathLike | None = None,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    partial: bool = False,
    cast: bool = False,
    resize: bool = False,
    **selection: Unpack[Selection],
) -> Report:
    """Assigns any checkpoint to the variables under `root`, each in its own layout.

    Everything is matched and read before anything is assigned, so an error leaves `root` as it was.
    """
    source = opening.open(path, step=step, item=item, names=names, rules=rules, **selection)
    target = Presented(root, False, names)
    _answer_to_variable_names(target, always=source._tf_graph == b"")
    found = matching.match(source, target.checkpoint, "restored", partial=partial, cast=cast, resize=resize)
    assignments = [(target.variables[leaf.key], t) for leaf, t in found.values.items() if leaf.key in target.variables]
    requests = [(tensor, _variables.regions_of(variable, tensor.shape)) for variable, tensor in assignments]
    buffers = list(fetch(requests, source._is_remote))
    others = {leaf.key: tensor for leaf, tensor in found.values.items() if leaf.key not in target.variables}
    counter = _unclaimed_save_counter(source, root, target)
    target.stateful.restore({key: InMemory(t.read(), t._source.dtype) for key, t in others.items()})
    for variable, _ in reversed(assignments):
        _variables.assign(variable, buffers.pop())
    if counter is not None:
        root.save_counter.assign(counter)
    return found.report("restored")


def _answer_to_variable_names(target: Presented, always: bool) -> None:
    """As in TF, a name-based checkpoint goes by each variable's own name. A loaded TF1 model has no other."""
    names = {key: _variables.name_of(variable) for key, variable in target.variables.items()}
    uses = Counter(names.values())
    for leaf in target.checkpoint._tensors:
        if leaf.key in names and uses[names[leaf.key]] == 1 and (always or leaf.name.startswith("variables/")):
            leaf.aliases = (*leaf.aliases, names[leaf.key])


def _unclaimed_save_counter(source: Checkpoint, root: Any, target: Presented) -> int | None:
    """A Checkpoint makes its counter on first use, and goes on numbering from the restored one."""
    if isinstance(root, tf.train.Checkpoint) and SAVE_COUNTER in source and SAVE_COUNTER not in target.checkpoint:
        return int(source[SAVE_COUNTER].read()) if source[SAVE_COUNTER]._is("bookkeeping") else None
    return None


def load(
    path: Openable,
    *,
    mesh: Any = None,
    rules: Rules | PathLike | None = None,
    step: int | None = None,
    item: str | None = None,
    names: str = "auto",
    shard: bool = False,
    **selection: Unpack[Selection],
) -> Any:
    """Loads any checkpoint as a trackable of new variables: DVariables, given a `mesh` or saved layouts."""
    _variables.require_eager()
    return _building.build(opening.open(path, step=step, item=item, names=names, rules=rules, **selection), mesh, shard)
