"""What rules need so that their result is the target's own tree, with no template to fill."""

from __future__ import annotations

from bridge.core import tree
from bridge.core.tensor import Purpose
from bridge.core.tree import Container
from bridge.formats.tensorflow.tf_keys import is_name_based, tf_keys_of
from bridge.migration.short_patterns import covering
from bridge.migration.sides import Side
from bridge.rules.patterns import literal
from bridge.rules.tree_outline import BOX, TreeOutline

_SAVE_COUNTER = "save_counter"  # which `tf.train.Checkpoint.save` adds to what a live root has


def outline(side: Side, other: Side) -> TreeOutline:
    """Of a side that is a pytree, as far as the other side does not have the same."""
    checkpoint = side.checkpoint
    if checkpoint.native is not None:
        return TreeOutline()
    shared = {(tree.join(path), kind) for path, kind in other.checkpoint.containers.items()}
    empties = tree.empty_containers(checkpoint.tensors, checkpoint.containers)
    empty = {(tree.join(path), kind) for path, kind in empties.items()}
    dicts = {(tree.join(path), kind) for path, kind in checkpoint.containers.items() if path and kind is Container.DICT}
    boxed = {tensor.name for tensor in checkpoint.tensors if tensor.box == BOX}
    boxed_there = {tensor.name for tensor in other.checkpoint.tensors if tensor.box == BOX}
    return TreeOutline(
        tuple(sorted(empty - shared)),
        tuple(sorted(name for name, _ in dicts - empty - shared)),
        () if boxed <= boxed_there else tuple(covering(boxed, checkpoint.by_name)),
    )


def bookkeeping(source: Side, target: Side) -> list[str]:
    """Patterns of what the source's files hold besides its state, and a pytree has no place for."""
    if target.checkpoint.native is not None:
        return []
    weights = set(source.weights)  # a trace may show that a graph's constant is one
    names = [t.name for t in source.checkpoint.tensors if t.is_for(Purpose.BOOKKEEPING) and t not in weights]
    has_object_graph = tf_keys_of(source.checkpoint) is not None and not is_name_based(source.checkpoint)
    if has_object_graph and _SAVE_COUNTER not in source.checkpoint.by_name:
        names.append(_SAVE_COUNTER)
    return [literal(name) for name in names if name not in target.checkpoint and name not in source.covered]
