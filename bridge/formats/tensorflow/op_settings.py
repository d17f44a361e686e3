"""An operation's attributes. A SavedModel leaves out those that have their defaults, and other graphs may not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from bridge.core.lazy import np
from bridge.formats.tensorflow.flat_graph import GraphOp

_WITHOUT_EFFECT = re.compile(
    "_.*|seed2?|token|shared_name|parallel_iterations|exponential_avg_factor|use_cudnn_on_gpu|validate_.*|.*_error"
    "|squeeze_dims|num_elements"
)
# Nearly every other default is empty, 0 or -1.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("is_training", "sorted", "signed_input", "replace_global", "skip_empty", "clip_boxes"), (True,)),
    **dict.fromkeys(("use_quote_delim", "little_endian", "fancy_upscaling", "expand_animations"), (True,)),
    **dict.fromkeys(("bias", "ratio", "acceptable_fraction", "forget_bias"), (1,)),
    "alpha": (0.2,), "epsilon": (1e-4,), "min": (-6,), "max": (6,), "num_bits": (8,), "depth_radius": (5,),
    "beta": (0.5,), "replacement_char": (0xFFFD,), "dilations": ([1] * 4, [1] * 5), "data_format": (b"NHWC", b"NDHWC"),
    "method": (b"bilinear",), "unit": (b"BYTE",), "field_delim": (b",",), "errors": (b"replace",),
    "fill_mode": (b"CONSTANT",), "mode": (b"MIN_COMBINED",), "round_mode": (b"HALF_TO_EVEN", b"HALF_AWAY_FROM_ZERO"),
}  # fmt: skip


def as_stored(op: GraphOp) -> Iterator[tuple[str, Any]]:
    """Those that may change its results, but for dtypes."""
    for entry in op.node.attr:
        if not (entry.value.type or _WITHOUT_EFFECT.fullmatch(entry.key)):
            value = entry.value
            listed = [*value.list.s, *value.list.i, *value.list.f]
            yield entry.key, value.s or value.i or _as_typed(value.f) or value.b or listed or 0


def without_defaults(op: GraphOp) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in as_stored(op) if value not in _DEFAULTS.get(name, (0, -1)))


def amount(op: GraphOp, name: str) -> Any:
    return dict(as_stored(op)).get(name, _DEFAULTS[name][0])


def _as_typed(number: float) -> float:
    return number and float(str(np.float32(number)))
