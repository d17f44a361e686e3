"""The LoRA factors of live Keras layers, which alone know by what multiple they count."""

from __future__ import annotations

from bridge.core.composites import Lora
from bridge.tf import _variables
from bridge.tf._trackables import PresentedRoot


def mark(root: PresentedRoot) -> None:
    layers = [obj for obj in root.objects if _variables.is_keras3(obj, "Layer") and getattr(obj, "lora_enabled", False)]
    if not layers:
        return
    tensors = {id(root.variables[t.key]): t for t in root.checkpoint.tensors if t.key in root.variables}
    for layer in layers:
        weight = "kernel" if hasattr(layer, "lora_kernel_a") else "embeddings"
        variables = [getattr(layer, name, None) for name in (f"_{weight}", f"lora_{weight}_a", f"lora_{weight}_b")]
        base, a, b = (tensors.get(id(_variables.as_variable(variable))) for variable in variables)
        if base and a and b:
            alpha = getattr(layer, "lora_alpha", layer.lora_rank)  # Keras once had no alpha
            base.lora = Lora(base.source, (a.source, b.source), alpha / layer.lora_rank)
