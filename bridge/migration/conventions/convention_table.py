"""The table of conventions, and which of them a checkpoint has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from bridge.core.checkpoint import CheckpointRecord
from bridge.formats.tensorflow.tf_formats import FrozenGraph
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.formats.tfjs.tfjs_format import TensorFlowJs
from bridge.migration.conventions.equinox_convention import EQUINOX
from bridge.migration.conventions.flax_convention import FLAX
from bridge.migration.conventions.forms import Convention
from bridge.migration.conventions.haiku_convention import HAIKU
from bridge.migration.conventions.keras_convention import KERAS
from bridge.migration.conventions.old_keras_conventions import KERAS_1, KERAS_ON_THEANO
from bridge.migration.conventions.optax_convention import OPTAX
from bridge.migration.conventions.sonnet_convention import SONNET
from bridge.migration.conventions.unknown_convention import UNKNOWN

CONVENTIONS = (KERAS, FLAX, HAIKU, SONNET, EQUINOX, OPTAX, UNKNOWN)
# These count only where a checkpoint is recorded to have them: anyone may call a tensor W.
_EVERY = (*CONVENTIONS, KERAS_1, KERAS_ON_THEANO)
_JAX_COLLECTIONS = re.compile(r"(^|/)(batch_stats|opt_state|~)/")


class Belief(NamedTuple):
    """Which conventions a checkpoint's layers may have."""

    presumed: Convention
    rivals: tuple[Convention, ...] = ()  # that its names hint at
    others: tuple[Convention, ...] = ()  # that nothing rules out

    @property
    def possible(self) -> list[Convention]:
        return [known for known in _EVERY if known in (self.presumed, *self.rivals, *self.others)]


def belief(checkpoint: CheckpointRecord) -> Belief:
    """What was recorded comes first, then names: Keras's weights may have come by way of a pytree, or Flax's by TF."""
    keys = tf_keys_of(checkpoint)
    in_tf = (keys is not None and keys.names_follow) or checkpoint.format in (FrozenGraph.name, TensorFlowJs.name)
    name = checkpoint.convention or _signed(checkpoint, in_tf)
    if known := next((convention for convention in _EVERY if convention.name == name), None):
        return Belief(known)
    if in_tf and not any(map(_JAX_COLLECTIONS.search, checkpoint)):
        return Belief(KERAS, others=(FLAX,))
    rivals = tuple(c for c in CONVENTIONS if c.hints and any(map(re.compile(c.hints).search, checkpoint)))
    return Belief(FLAX, rivals, (KERAS,))


def of_live(checkpoint: CheckpointRecord, types: Iterable[type], in_tf: bool) -> str:
    """The convention to record for a live model that is made of these types, or "" if none is sure."""
    modules = {base.__module__ for kind in set(types) for base in kind.__mro__}
    found = [c for c in CONVENTIONS if any(module.startswith(c.packages) for module in modules)]
    return found[0].name if len(found) == 1 else _signed(checkpoint, in_tf)


def _signed(checkpoint: CheckpointRecord, in_tf: bool) -> str:
    found = [c for c in CONVENTIONS if c.signs and any(map(re.compile(c.signs).search, checkpoint))]
    # In TF, a person may well call a layer what Flax or Haiku would. It takes a JAX library's collections to tell.
    if in_tf and not any(map(_JAX_COLLECTIONS.search, checkpoint)):
        found = [convention for convention in found if convention.is_tf]
    return found[0].name if len(found) == 1 else ""
