"""The schemes of Keras's int8 and int4 weights, from their shapes and their layers' options."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import regions
from bridge.core.composites import GROUPS, SCALE, ZERO_POINT, Scheme
from bridge.core.errors import BridgeError
from bridge.core.regions import Shape
from bridge.core.sources import Source

# For each weight: the axis that one scale covers, and the axis along which int4 is packed.
_AXES = {"kernel": (0, 1), "embeddings": (1, 1), "reverse_embeddings": (0, 0)}
WEIGHTS = frozenset(_AXES)
FLOAT_PARTS = frozenset({"g_idx", *(f"{weight}_scale" for weight in WEIGHTS)})
_ATTENTION_EQUATIONS = {
    r"_?(query|key|value)(_dense)?": "abc,cde->abde",
    r"attention_output|_?output_dense": "abcd,cde->abe",
}
_MOST_AXES = 6
_SAMPLED_CHANNELS = 16


def roles(weight: str, weights: Sequence[Source]) -> list[str]:
    """The names of a quantized layer's variables, in the order in which Keras saves them."""
    if weight == "kernel":
        is_grouped = any(other.dtype == "int8" for other in weights[1:])
        scales = ["kernel_scale", "zero_point", "g_idx"] if is_grouped else ["kernel_scale"]
        return ["kernel", "bias", *scales] if len(weights) > 1 + len(scales) else ["kernel", *scales]
    forward = [weight, f"{weight}_scale"]
    reverse = [f"reverse_{name}" for name in forward]
    if len(weights) > 2 and weights[2].dtype == "int8" and weights[2].shape == weights[1].shape:
        forward += [f"{weight}_zero", "g_idx"]
        reverse.append(f"reverse_{weight}_zero")
    return forward + reverse if len(weights) > len(forward) else forward


def grouped(weight: str, codes: Shape, scale: Shape, groups: Shape) -> Scheme | None:
    """int4 with a scale and a zero point for each group of rows."""
    covered, packed = _AXES[weight]
    if len(scale) != 2 or len(groups) != 1:
        return None
    shape = regions.with_axis(scale, covered, groups[0])
    if codes != _halved(shape, packed):
        return None
    axes = tuple(axis for axis in (0, 1) if scale[axis] != 1)
    return Scheme((SCALE, ZERO_POINT, GROUPS), shape, axes, packed_axis=packed, group_axis=covered)


def per_channel(weight: str, codes: Shape, scale: Shape, layer: str, options: Mapping[str, Any]) -> Scheme | None:
    """int8 or int4, to be divided by one scale for each output. None where that could be done in several ways."""
    if len(codes) != 2 or len(scale) != 1:
        return None if is_int4(options) else _of_einsum(codes, scale, layer, options.get("equation"))
    covered, packed = _AXES[weight]
    channels = 1 - covered
    axes = (channels,) if scale[0] != 1 else ()
    shape = regions.with_axis(codes, channels, scale[0])
    if shape == codes and not is_int4(options):
        return Scheme((SCALE,), shape, axes, divides=True)
    if packed == covered and isinstance(options.get("output_dim"), int):
        shape = regions.with_axis(shape, packed, options["output_dim"])
    elif packed == covered:
        return None
    if codes != _halved(shape, packed):
        return None
    return Scheme((SCALE,), shape, axes, divides=True, packed_axis=packed)


def by_its_codes(weight: str, codes: Source, as_int8: Scheme) -> Scheme | None:
    """For a matrix whose shape would be the same in int4. A kernel of one column then fills only the low halves."""
    if could_be_int8(weight, codes):
        return as_int8
    is_half_empty = weight == "kernel" and not (codes.read() >> 4).any()
    return as_int8._replace(packed_axis=_AXES[weight][1]) if is_half_empty else None


def could_be_int8(weight: str, codes: Source) -> bool:
    """Keras scales each channel so that its largest code is 127, which packed int4 hardly ever reaches."""
    covered = _AXES[weight][0]
    channels = min(codes.shape[1 - covered], _SAMPLED_CHANNELS)
    try:
        sample = codes.read(regions.whole(regions.with_axis(codes.shape, 1 - covered, channels)))
    except BridgeError:  # it is abstract or damaged, so nothing will be made of its values
        return True
    return set(abs(sample.astype(int)).max(covered, initial=0).tolist()) <= {0, 127}


def is_int4(options: Mapping[str, Any]) -> bool:
    """The dtype policy is a name, or a nested configuration."""
    return "int4" in str(options.get("dtype"))


def _halved(shape: Shape, axis: int) -> Shape:
    return regions.with_axis(shape, axis, (shape[axis] + 1) // 2)


def _of_einsum(codes: Shape, scale: Shape, layer: str, equation: object) -> Scheme | None:
    """The scale has the axes of the layer's output, in their order."""
    if len(codes) > _MOST_AXES:
        return None
    sizes = tuple(size for size in scale if size != 1)
    choices = itertools.permutations(range(len(codes)), len(sizes))
    fitting = [axes for axes in choices if regions.permuted(codes, axes) == sizes]
    if equation is None and len(fitting) > 1 and len(codes) == 3:
        equation = next((known for name, known in _ATTENTION_EQUATIONS.items() if re.fullmatch(name, layer)), None)
    if (found := re.fullmatch(r".*,(\w+)->(.*)", str(equation))) and len(found[1]) == len(codes):
        kernel, output = found.groups()
        kept = [kernel.index(letter) for letter in output if letter in kernel]
        fitting = [axes for axes in fitting if list(axes) == [axis for axis in kept if codes[axis] != 1]]
    return Scheme((SCALE,), codes, fitting[0], divides=True) if len(fitting) == 1 else None
