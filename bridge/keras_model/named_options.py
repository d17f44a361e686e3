"""The options of a custom layer, by their names. Its code is not in a file, so any of them may change its outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from bridge.core import limits
from bridge.core.lazy import np
from bridge.keras_model import custom_options, given_arrays, model_numbers, static_digests
from bridge.keras_model.model_config import LayerConfig, snake_case
from bridge.keras_model.model_numbers import Number, NumberUse, Standing

# These say how it is named, stored, trained or run, and what it returns beside its outputs.
_INCIDENTAL = re.compile(
    r"(^|[._])(names?|dtype|seed|train\w*|function|module|shape|path|file|dir|url|version|verbose|debug|log\w*ing|cache"
    r"|return|output|sparse|jit|flash|device|autocast|dynamic|architectures|(initializer|regularizer|constraint)s?)($|[._])"
)


def numbers(layer: LayerConfig, standing: Standing, is_outer: bool) -> Iterator[Number]:
    """A size or a rate stands lower among the weights, where it is more likely a length or that of a dropout."""
    if custom_options.is_idle_at_inference(layer.kind):
        return
    options = {name: _shortened(value) for name, value in layer.options.items()}
    for name, value in given_arrays.flattened(options):
        if not (name.startswith("_") or _INCIDENTAL.search(name)):
            may_scale = is_outer and "prob" not in name
            is_a_setting = custom_options.is_a_setting(name, value, is_applied=may_scale, divides=may_scale)
            owner = layer.name or snake_case(layer.kind)
            yield from of_one(owner, name, value, Standing.INNER if is_a_setting else standing)


def _shortened(value: Any) -> Any:
    """A large dict, such as one of ids, is compared as one list of words."""
    return sorted(map(repr, value.items())) if isinstance(value, dict) and len(value) > limits.RANK else value


def of_one(owner: str, name: str, value: Any, standing: Standing) -> Iterator[Number]:
    label = "_".join(name.split())
    if (values := given_arrays.numeric(value)) is not None:
        number = model_numbers.of_values(owner, standing, NumberUse.NAMED, values)
        yield number._replace(value=f"{label}={np.float32(number.amount)!s}")
    elif spelled := _spelled(value):
        yield Number(
            owner, standing, NumberUse.NAMED, f"{label}={spelled}", len(value) if isinstance(value, list) else 1
        )


def _spelled(value: Any) -> str:
    """Empty for an object. A text is not passed on, since it may be a secret."""
    if isinstance(value, bool | None):
        return str(value)
    texts = value if isinstance(value, list) else [value]
    is_text = bool(texts) and all(isinstance(text, str) and not re.match("<.+>$|tf.Tensor", text) for text in texts[:2])
    return f"[{static_digests.of_tokens(texts)}]" if is_text else ""
