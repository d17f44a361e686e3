"""Groups a model's weights into layers, and tells each layer's kind by the names and shapes of its weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow.native import tf_keys_of

Settings = Mapping[str, Mapping[str, Any]]  # a layer's name or path -> its "class" and whatever else is known of it

# `weight` is left out on purpose: PyTorch's are transposed, and nothing in a square one shows that.
_ROLES = {
    "w": "kernel", "depthwise_kernel": "kernel", "b": "bias", "beta": "bias", "offset": "bias", "gamma": "scale",
    "embeddings": "embedding", "moving_mean": "mean", "moving_variance": "var", "attention_output": "out", "if_": "if",
}  # fmt: skip
_KNOWN = {*_ROLES.values(), "recurrent_kernel"}
_KERAS_SIGNS = re.compile(r"/((recurrent|depthwise)_kernel|moving_variance|attention_output/kernel)$")
_FLAX_SIGNS = re.compile(r"(^|/)(batch_stats|opt_state)/")
GATED = {
    "attention": {"query", "key", "value", "out"},
    "lstm_by_gate": {"ii", "if", "ig", "io", "hi", "hf", "hg", "ho"},
    "gru_by_gate": {"ir", "iz", "in", "hr", "hz", "hn"},
    "fused_cell": {"dense_i", "dense_h"},
}


@dataclass(eq=False)
class Layer:
    """`weights` is by role, such as "kernel" or, in a layer that has sublayers, "query/kernel"."""

    name: str
    weights: dict[str, TensorRecord]
    kind: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def other_names(self) -> list[str]:
        """The attribute paths that lead to it, without those that only give a position."""
        role, tensor = next(iter(self.weights.items()))
        paths = ("/".join(alias.split("/")[: -1 - role.count("/")]) for alias in tensor.aliases)
        return [
            path for path in paths if not re.search(r"variables|layer(_with_weights)?-\d|_operations|keras_api", path)
        ]


def is_laid_out_for_tf(checkpoint: CheckpointRecord) -> bool:
    """By its names first, since Keras's weights may have come by way of a pytree, or Flax's by way of TF."""
    in_keras, in_flax = (any(map(sign.search, checkpoint)) for sign in (_KERAS_SIGNS, _FLAX_SIGNS))
    keys = tf_keys_of(checkpoint)
    return in_keras if in_keras != in_flax else keys is not None and keys.names_follow


def role_of(segment: str) -> str:
    segment = segment.removeprefix("_")
    return _ROLES.get(segment, segment)


def find(tensors: Iterable[TensorRecord], settings: Settings) -> list[Layer]:
    groups: dict[str, dict[str, TensorRecord]] = defaultdict(dict)
    layers = []
    for tensor in tensors:
        parts = tensor.name.split("/")
        if parts[-1] == "value" and len(parts) > 1:  # NNX, as Orbax saves it
            parts.pop()
        # linen files a layer's statistics apart from its parameters.
        name = "/".join("params" if part == "batch_stats" else part for part in parts[:-1])
        role = role_of(parts[-1])
        if role in _KNOWN and role not in groups[name]:
            groups[name][role] = tensor
        else:
            layers.append(Layer("/".join(parts), {"value": tensor}, "value"))
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for name in [name for name, weights in groups.items() if weights]:
        parent, _, child = name.rpartition("/")
        children[parent][role_of(child)] = name
    for parent, found in children.items():
        for kind, wanted in GATED.items():
            if wanted <= found.keys():
                weights = {f"{sub}/{role}": t for sub in sorted(wanted) for role, t in groups.pop(found[sub]).items()}
                layers.append(Layer(parent, weights, kind))
    layers += [Layer(name, weights, _kind(weights)) for name, weights in groups.items() if weights]
    for layer in layers:
        parts = layer.name.split("/")
        names = [layer.name, parts[-1], *(parts[-2:-1] if layer.kind == "cell" else ())]
        layer.settings = next((settings[name] for name in names if name in settings), {})
    return layers


def _kind(weights: Mapping[str, TensorRecord]) -> str:
    if "recurrent_kernel" in weights:
        return "cell"
    if "kernel" in weights:
        return "convolution" if len(weights["kernel"].shape) > 2 else "dense"
    if "embedding" in weights:
        return "embedding"
    return "batch_norm" if "mean" in weights else "norm"
