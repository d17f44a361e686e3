"""Finds the weights that are stored in several tensors. Names tell them, so that every format can hold one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.composites import MINIMUM, NARROW_INTEGERS, PART_INFIX, SCALE, ZERO_POINT, Lora, Quantization, Scheme
from bridge.core.tensor import TensorRecord

if TYPE_CHECKING:
    from bridge.keras_model.variables import KerasModel

_SCALE = re.compile(r"(?P<stem>.+?)(_quantization_|[_./])scales?(:0|/value)?")
_KERAS_FACTOR = re.compile(r"(?P<layer>(.*/)?)lora_(?P<weight>kernel|embeddings)_a")
_NNX_FACTOR = re.compile(r"(?P<adapter>(.*/)?)lora_a(?P<box>(/value)?)")


def mark(checkpoint: CheckpointRecord) -> None:
    """Fills in each tensor's `quantization` and `lora`, unless its reader or the rules have."""
    marker = _Marker(checkpoint)
    for tensor in checkpoint.tensors:
        if "scale" in tensor.name and tensor.role is None:
            marker.follow_scale(tensor)
        for name in (*tensor.aliases, tensor.name):
            if "lora_" in name and tensor.role is None:
                marker.follow_factor(tensor, name)
    if checkpoint.convention == "keras":
        marker.doubt_the_rest()


class _Marker:
    """One pass over a checkpoint's names."""

    def __init__(self, checkpoint: CheckpointRecord) -> None:
        self.checkpoint = checkpoint
        self.taken_for_int8: list[TensorRecord] = []  # kernels that an earlier Keras may have packed by rows

    def follow_scale(self, scale: TensorRecord) -> None:
        if not (found := _SCALE.fullmatch(scale.name)) or not dtypes.is_inexact(scale.source.dtype):
            return
        stem = found["stem"]
        is_ours = scale.name == stem + PART_INFIX + SCALE
        codes = self._first(stem, f"{stem}/value", f"{stem}:0", f"{stem}/kernel", f"{stem}/qvalue", f"{stem}.weight")
        if codes is None or (codes.quantization is not None and codes.quantization.codes is codes.source):
            return
        if is_ours and dtypes.integer_range(dtypes.QUANTIZED.get(codes.source.dtype, codes.source.dtype)):
            codes.quantization = self._with_named_parts(codes, stem)
        elif codes.source.dtype == "int8" and self.checkpoint.convention == "keras":
            codes.quantization = self._of_keras(codes, scale, stem)
        elif codes.source.dtype in NARROW_INTEGERS:
            codes.quantization = Quantization(codes.source, (scale.source,))

    def _with_named_parts(self, codes: TensorRecord, stem: str) -> Quantization:
        parts = {}
        for name in (SCALE, ZERO_POINT, MINIMUM):
            if part := self._first(stem + PART_INFIX + name):
                parts[name] = part.source
        shape = parts[SCALE].shape
        axes = tuple(axis for axis, size in enumerate(shape) if size != 1)
        broadcasts = not axes or (len(shape) == len(codes.shape) and all(shape[a] == codes.shape[a] for a in axes))
        is_sound = broadcasts and all(part.shape == shape and dtypes.is_numeric(part.dtype) for part in parts.values())
        scheme = Scheme(tuple(parts), codes.shape, axes) if is_sound else None
        return Quantization(codes.source, tuple(parts.values()), scheme)

    def _of_keras(self, codes: TensorRecord, scale: TensorRecord, stem: str) -> Quantization:
        from bridge.keras_model import quantized_weights

        weight = stem.rpartition("/")[2]
        layer = stem.removesuffix(weight)
        zero = self._first(f"{stem}_zero", f"{layer}zero_point")
        groups = self._first(f"{layer}g_idx")
        parts = tuple(part.source for part in (scale, zero, groups) if part is not None)
        if weight not in quantized_weights.WEIGHTS:
            return Quantization(codes.source, parts)
        scheme = None
        if zero is not None and groups is not None and zero.shape == scale.shape:
            scheme = quantized_weights.grouped(weight, codes.shape, scale.shape, groups.shape)
        elif len(parts) == 1:
            options = self._options(layer)
            scheme = quantized_weights.per_channel(weight, codes.shape, scale.shape, _last_name(layer), options)
            if scheme is not None and scheme.packed_axis is None and len(codes.shape) == 2 and "dtype" not in options:
                if weight == "kernel" and scale.shape != (1,):
                    self.taken_for_int8.append(codes)
                else:
                    scheme = quantized_weights.by_its_codes(weight, codes.source, scheme)
        return Quantization(codes.source, parts, scheme)

    def doubt_the_rest(self) -> None:
        """Keras has no other use for a matrix of int8, even where a custom layer hides its scale."""
        for tensor in self.checkpoint.tensors:
            if tensor.source.dtype == "int8" and len(tensor.shape) > 1 and tensor.quantization is None:
                tensor.quantization = Quantization(tensor.source)
        if self.taken_for_int8:
            from bridge.keras_model import quantized_weights

            smallest = min(self.taken_for_int8, key=lambda tensor: tensor.nbytes)  # which speaks for the model
            if not quantized_weights.could_be_int8("kernel", smallest.source):
                for tensor in self.taken_for_int8:
                    tensor.quantization = tensor.quantization and tensor.quantization._replace(scheme=None)

    def follow_factor(self, a: TensorRecord, name: str) -> None:
        if found := _KERAS_FACTOR.fullmatch(name):
            base = self._first(found["layer"] + found["weight"]) or self._ending_in(found["layer"] + found["weight"])
            b = self._first(name.removesuffix("a") + "b")
            alpha = self._options(found["layer"]).get("lora_alpha")
            scale = alpha / a.shape[-1] if isinstance(alpha, int | float) and a.shape and a.shape[-1] else None
        elif found := _NNX_FACTOR.fullmatch(name):
            adapter, box = found["adapter"], found["box"]
            base = self._first(f"{adapter}base_module/kernel{box}")
            if base is None and f"/{adapter}".endswith("/lora/"):  # as in LoRALinear
                base = self._first(f"{adapter.removesuffix('lora/')}kernel{box}")
            b = self._first(f"{adapter}lora_b{box}")
            scale = 1.0
        else:
            return
        if base is None or b is None or (base.lora and base.lora.base is base.source):
            return
        base.lora = Lora(base.source, (a.source, b.source), base.lora.scale if base.lora else scale)

    def _ending_in(self, name: str) -> TensorRecord | None:
        """Keras names the factors after their layer alone, and the weight after the models around it too."""
        found = [tensor for tensor in self.checkpoint.tensors if tensor.name.endswith(f"/{name}")]
        return found[0] if len(found) == 1 else None

    def _first(self, *names: str) -> TensorRecord | None:
        for name in names:
            if name in self.checkpoint.by_name:
                return self.checkpoint[name]
        found = self.checkpoint.candidates(names[0]) if self.checkpoint.convention == "keras" else []
        return found[0] if len(found) == 1 else None

    def _options(self, layer: str) -> Mapping[str, Any]:
        model = self._keras_model
        settings = model.settings.get(layer.rstrip("/"), {}) if model else {}
        configured = self._configured.get(_last_name(layer), [])
        return {**settings, **configured[0]} if len(configured) == 1 else settings

    @cached_property
    def _keras_model(self) -> KerasModel | None:
        from bridge.keras_model.variables import keras_model_of

        return keras_model_of(self.checkpoint)

    @cached_property
    def _configured(self) -> dict[str, list[Mapping[str, Any]]]:
        """The options of the layers that have each name."""
        model = self._keras_model
        found: dict[str, list[Mapping[str, Any]]] = {}
        if model is not None and model.config is not None:
            for config in model.config.walk():
                found.setdefault(config.name, []).append(config.options)
        return found


def _last_name(layer: str) -> str:
    return layer.rstrip("/").rpartition("/")[2]
