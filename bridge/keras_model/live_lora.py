"""The LoRA factors of live Keras layers, which alone know by what multiple they count."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from bridge.core.composites import Lora
from bridge.core.tensor import TensorRecord
from bridge.keras_model.live_layers import is_layer


def mark(objects: Iterable[Any], tensor_of: Callable[[Any], TensorRecord | None]) -> None:
    """`tensor_of` gives a variable's record."""
    for layer in (obj for obj in objects if is_layer(obj) and getattr(obj, "lora_enabled", False)):
        weight = "kernel" if hasattr(layer, "lora_kernel_a") else "embeddings"
        names = (f"_{weight}", f"lora_{weight}_a", f"lora_{weight}_b")
        base, a, b = (tensor_of(getattr(layer, name, None)) for name in names)
        if base and a and b:
            alpha = getattr(layer, "lora_alpha", layer.lora_rank)  # Keras once had no alpha
            base.lora = Lora(base.source, (a.source, b.source), alpha / layer.lora_rank)
