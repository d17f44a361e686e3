"""A tensor's quantization and LoRA's factors, as entries in the description of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

from bridge.core import dtypes, limits, regions
from bridge.core.composites import GROUPS, MINIMUM, SCALE, ZERO_POINT, Lora, Quantization, Scheme
from bridge.core.errors import Malformed
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.formats.schema import conforming

_SCHEME = {
    "parts": [str],
    "shape": [int],
    "axes": [int],
    "divides": bool,
    "packed_axis": (int, NoneType),
    "group_axis": (int, NoneType),
}


def add(entries: Sequence[dict[str, Any]], tensors: Sequence[TensorRecord]) -> None:
    if not any(tensor.quantization or tensor.lora for tensor in tensors):
        return
    names = {tensor.source: tensor.name for tensor in tensors}
    for entry, tensor in zip(entries, tensors, strict=True):
        if tensor.quantization and tensor.quantization.codes is tensor.source:
            entry["quantization"] = _described(tensor.quantization, names)
        if tensor.lora and all(factor in names for factor in tensor.lora.factors):
            entry["lora"] = {"tensors": [names[factor] for factor in tensor.lora.factors], "scale": tensor.lora.scale}


def restore(entries: Sequence[Mapping[str, Any]], tensors: Sequence[TensorRecord]) -> None:
    if not any("quantization" in entry or "lora" in entry for entry in entries):
        return
    sources = {tensor.name: tensor.source for tensor in tensors}
    for entry, tensor in zip(entries, tensors, strict=True):
        if "quantization" in entry:
            tensor.quantization = _rebuilt(entry["quantization"], tensor.source, sources)
        if "lora" in entry:
            lora = conforming(entry["lora"], {"tensors": [str], "scale": (float, NoneType)}, "LoRA's entry")
            tensor.lora = Lora(tensor.source, _named(lora["tensors"], sources), lora["scale"])


def _named(names: Sequence[str], sources: Mapping[str, Source]) -> tuple[Source, ...]:
    if not sources.keys() >= set(names):
        raise Malformed("a weight's scales or factors are missing")
    return tuple(sources[name] for name in names)


def _described(quantization: Quantization, names: Mapping[Source, str]) -> dict[str, Any]:
    """Without its scheme, if some of its parts are not written."""
    parts = [names[part] for part in quantization.parts if part in names]
    if quantization.scheme is None or len(parts) < len(quantization.parts):
        return {"tensors": parts}
    return {"tensors": parts, "scheme": quantization.scheme._asdict()}


def _rebuilt(entry: Any, codes: Source, sources: Mapping[str, Source]) -> Quantization:
    conforming(entry, {"tensors": [str], "scheme?": _SCHEME}, "a quantization")
    parts = _named(entry["tensors"], sources)
    if "scheme" not in entry:
        return Quantization(codes, parts)
    stored = entry["scheme"]
    scheme = Scheme(
        tuple(stored["parts"]),
        limits.checked_shape(stored["shape"]),
        tuple(stored["axes"]),
        stored["divides"],
        stored["packed_axis"],
        stored["group_axis"],
    )
    if not _is_well_formed(scheme) or not _fits_codes(scheme, codes) or not _fits_parts(scheme, parts):
        raise Malformed("a quantized tensor does not fit its scales")
    return Quantization(codes, parts, scheme)


def _is_well_formed(scheme: Scheme) -> bool:
    axes = {*scheme.axes, scheme.packed_axis, scheme.group_axis} - {None}
    names = set(scheme.parts)
    return (
        axes <= set(range(len(scheme.shape)))
        and len(set(scheme.axes)) == len(scheme.axes)
        and len(names) == len(scheme.parts)
        and {SCALE} <= names <= {SCALE, ZERO_POINT, MINIMUM, GROUPS}
        and (GROUPS in names) == (scheme.group_axis is not None)
    )


def _fits_codes(scheme: Scheme, codes: Source) -> bool:
    if (packed := scheme.packed_axis) is None:
        return codes.shape == scheme.shape and codes.dtype not in dtypes.OPAQUE
    halved = regions.with_axis(scheme.shape, packed, (scheme.shape[packed] + 1) // 2)
    return codes.shape == halved and codes.dtype == "int8"


def _fits_parts(scheme: Scheme, parts: tuple[Source, ...]) -> bool:
    if len(parts) != len(scheme.parts) or not all(dtypes.is_numeric(part.dtype) for part in parts):
        return False
    shapes = dict(zip(scheme.parts, (part.shape for part in parts), strict=True))
    if scheme.group_axis is not None and shapes.pop(GROUPS) != (scheme.shape[scheme.group_axis],):
        return False
    sizes = [size for size in shapes[SCALE] if size != 1]
    if len(set(shapes.values())) > 1 or len(sizes) != len(scheme.axes):
        return False
    return all(
        axis == scheme.group_axis or size == scheme.shape[axis] for axis, size in zip(scheme.axes, sizes, strict=True)
    )
