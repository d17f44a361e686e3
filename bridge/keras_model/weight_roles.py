"""What the weights of Keras's own layers are called, for the files that only number them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from bridge.core.sources import Source
from bridge.keras_model import quantized_weights

_CELL = ("kernel", "recurrent_kernel", "bias")
_STATISTICS = ("moving_mean", "moving_variance")
UNTRAINED = frozenset({*_STATISTICS, *quantized_weights.FLOAT_PARTS, "mean", "variance", "count", "vector_u"})
# By class, in snake case. The last may be absent if it is a bias.
_ROLES = {
    r"(einsum_|time_distributed_)?dense|conv(olution)?[123]d(_transpose)?|locally_connected[12]d": ("kernel", "bias"),
    r"depthwise_conv[12]d": ("depthwise_kernel", "bias"),
    r"separable_conv[12]d": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"(simple_rnn|lstm|gru|conv_lstm([123]d)?)(_cell)?|cu_dnn(lstm|gru)": _CELL,
    r"embedding": ("embeddings",),
    r"reversible_embedding": ("embeddings", "reverse_embeddings"),
    r"position_embedding": ("embeddings",),
    r"p_re_lu": ("alpha",),
    r"normalization": ("mean", "variance", "count"),
    r"rms_normalization|additive_attention": ("scale",),
    r"mean|mean_metric_wrapper": ("total", "count"),
}
_NORM = re.compile(r"(sync_)?(batch|layer|group)_normalization")
_CALLED_A_NORM = re.compile(r"norm|(^|_)[lb]n($|_|\d)")


@lru_cache(1024)
def is_known(kind: str) -> bool:
    return bool(_NORM.fullmatch(kind)) or any(re.fullmatch(pattern, kind) for pattern in _ROLES)


def of_class(kind: str, options: Mapping[str, Any], weights: Sequence[Source]) -> list[str | None]:
    """None for a weight whose name the class, its options and the number of weights do not settle."""
    roles: Sequence[str | None] = next((r for pattern, r in _ROLES.items() if re.fullmatch(pattern, kind)), ())
    if _NORM.fullmatch(kind):
        roles = _of_norm(_STATISTICS if "batch" in kind else (), options, len(weights))
    elif kind == "attention":
        is_made = {"scale": options.get("use_scale"), "concat_score_weight": options.get("score_mode") == "concat"}
        roles = [role for role in is_made if is_made[role]]
    elif kind == "spectral_normalization" and len(weights) == 2:  # it stores its layer's kernel once more
        roles = ["vector_u" if weight.shape[:-1] == (1,) else "kernel" for weight in weights]
        roles = roles if len(set(roles)) == 2 else ()
    elif roles and weights and weights[0].dtype == "int8":  # quantized
        roles = quantized_weights.roles(str(roles[0]), weights)
    elif len(weights) == len(roles) - 1 and roles[-1] in ("bias", "reverse_embeddings"):
        roles = roles[:-1]
    return list(roles) if len(roles) == len(weights) else [None] * len(weights)


def _of_norm(statistics: Sequence[str], options: Mapping[str, Any], count: int) -> list[str | None]:
    learned: list[str | None] = ["gamma", "beta"]
    if count - len(statistics) == 1:
        if options.get("center") is False or options.get("rms_scaling"):
            learned = ["gamma"]
        else:
            learned = ["beta"] if options.get("scale") is False else [None]
    return [*(learned if count > len(statistics) else ()), *statistics]


def class_by_shapes(names: str, weights: Sequence[Source]) -> str:
    """The file has no class for a layer that is an attribute of a custom one. `names` are all that it is called."""
    shapes = [weight.shape for weight in weights]
    ranks = [len(shape) for shape in shapes]
    if len(set(shapes)) == 1 and ranks[0] == 1 and _CALLED_A_NORM.search(names):
        return "batch_normalization" if len(shapes) == 4 else "layer_normalization"
    if ranks == [2] and "emb" in names:
        return "embedding"
    if len(shapes) == 1 and ranks[0] > 1 and re.search("dense|conv|proj|linear", names):
        return "dense"
    if len(shapes) == 2 and ranks[0] > ranks[1] > 0 and shapes[0][-ranks[1] :] == shapes[1]:
        return "dense"
    return ""
