"""What a result of `bridge.tf.load` remembers of its TF checkpoint, so that saving it loses nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import some
from bridge.core.sources import InMemory
from bridge.core.tensor import Purpose, TensorRecord
from bridge.core.user_warnings import warn
from bridge.formats.tensorflow import object_graph
from bridge.formats.tensorflow.loaded_graph import Origin
from bridge.formats.tensorflow.tf_keys import tf_keys_of
from bridge.keras_model import static_digests

_ORIGIN = "_bridge_origin"
_REMEMBERED = "_bridge_remembered"
_DEPENDENT = "_bridge_dependent"


def of(source: CheckpointRecord) -> Origin | None:
    """None where the tree says all that the graph does."""
    tf_keys = tf_keys_of(source)
    if tf_keys is None or not tf_keys.graph or not tf_keys.names_follow:
        return None
    keys = {tuple(map(str, t.path)): t.key for t in source.tensors}
    opaque = {t.key: InMemory(t.read(), "variant") for t in source.tensors if t.source.dtype == "variant"}
    return Origin(tf_keys.graph, keys, opaque)


def attach(root: Any, origin: Origin) -> None:
    if hasattr(root, "__dict__"):  # a checkpoint may hold nothing
        setattr(root, _ORIGIN, origin)


def attached_to(obj: Any) -> Origin | None:
    origin: Origin | None = getattr(obj, "__dict__", {}).get(_ORIGIN)
    return origin


@dataclass(frozen=True)
class Remembered:
    """The numbers and the digests that some loaded weights go by."""

    numbers: tuple[str, ...]
    static: tuple[str, ...]


def remember(root: Any, source: CheckpointRecord) -> None:
    if hasattr(root, "__dict__") and (source.numbers or source.set_aside):
        setattr(root, _REMEMBERED, Remembered(source.numbers, tuple(static_digests.lines(source.set_aside))))


def remembered_by(obj: Any) -> Remembered | None:
    found: Remembered | None = getattr(obj, "__dict__", {}).get(_REMEMBERED)
    return found


def note_dependence(variable: Any, tensor: TensorRecord) -> None:
    """Marks what TF finds only through the stored graph: a slot, or a part of a table or of other state."""
    is_variable = tensor.key.endswith(object_graph.ATTRIBUTES + object_graph.VALUE)
    if tensor.is_for(Purpose.SLOT) or not (is_variable or tensor.is_for(Purpose.BOOKKEEPING)):
        setattr(variable, _DEPENDENT, tensor.name)


def warn_of_dependents(loose: Mapping[str, Any]) -> None:
    """`loose` has the variables that are saved with no stored graph around them."""
    if names := [name for variable in loose.values() if (name := vars(variable).get(_DEPENDENT))]:
        warn(
            f"{some(names)} will be saved as plain variables, which TF does not restore into an optimizer, a table or "
            "Python state. To keep them so, save the whole result of bridge.tf.load, with these where they were"
        )
