"""What a user gives to `bridge.jax`: a pytree, or a tree that holds Keras models, which are no pytrees."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.jax._pytrees import PresentedTree, present


class LiveTree(Protocol):
    """The user's tree. `filled` is a tree like the one that was presented, with other arrays."""

    def present(self, values: bool, naming: Naming = Naming.AUTO) -> PresentedTree: ...

    def assigned(self, filled: Any) -> Any:
        """The user's kind of tree, with those arrays."""

    def holding(self, filled: Any) -> AbstractContextManager[Any]:
        """The same, but whatever is changed in place has them only within the block."""


class PlainTree:
    """A pytree, which is its arrays and nothing more."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def present(self, values: bool, naming: Naming = Naming.AUTO) -> PresentedTree:
        return present(self.tree, values)

    def assigned(self, filled: Any) -> Any:
        return filled

    def holding(self, filled: Any) -> AbstractContextManager[Any]:
        return nullcontext(filled)


def live_tree(tree: Any, to_receive: CheckpointRecord | None = None) -> LiveTree:
    if not holds_keras(tree):
        return PlainTree(tree)
    from bridge.jax._keras_models import KerasTree

    return KerasTree(tree, to_receive)


def holds_keras(tree: Any) -> bool:
    """Whether it has a model, an optimizer or a variable of Keras on the JAX backend."""
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "StatelessScope") or keras.backend.backend() != "jax":
        return False
    from bridge.jax._keras_models import keras_objects_in

    return bool(keras_objects_in(tree))
