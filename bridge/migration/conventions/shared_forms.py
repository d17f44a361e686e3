"""The forms that several libraries have in common."""

from __future__ import annotations

from bridge.migration.conventions.forms import Form, Layer, Steps, convolution_odds, cut, join, reshape

KERNEL = {"kernel": "kernel", "bias": "bias"}
PROJECTIONS = ("query", "key", "value", "out")
SWAP_GATES = [cut(3), {"regroup": [[1], [0], [2]]}, join(3)]  # a GRU's r, z, n to z, r, n
MERGED_BIASES = "Keras's GRU trains two biases where the other has one. Outputs agree; further training drifts"


def is_convolution(layer: Layer) -> bool:
    return len(layer.shape("kernel")) > 2


def channels_swapped(layer: Layer) -> Steps:
    window = len(layer.shape("kernel")) - 2
    return {"kernel": [{"transpose": [*range(window), window + 1, window]}]}


def as_gradient(layer: Layer) -> Steps:
    """The kernel is that of the convolution whose gradient the layer computes."""
    window = range(len(layer.shape("kernel")) - 2)
    return {"kernel": [{"flip": list(window)}, *channels_swapped(layer)["kernel"]]}


def projections(stored: str, roles: tuple[str, str] = ("kernel", "bias")) -> dict[str, str]:
    """The weights of attention, whose four sublayers have these names."""
    return {
        f"{name}/{role}": f"{theirs}/{spelled}"
        for name, theirs in zip(PROJECTIONS, stored.split(), strict=True)
        for role, spelled in zip(KERNEL, roles, strict=True)
    }


def _heads_merged(layer: Layer) -> Steps:
    steps = {}
    for role, tensor in layer.weights.items():
        shape = tensor.shape
        if role == "out/kernel" and len(shape) == 3:
            steps[role] = [reshape(shape, [shape[0] * shape[1], shape[2]])]
        elif role != "out/bias" and len(shape) == (3 if role.endswith("kernel") else 2):
            steps[role] = [reshape(shape, [*shape[:-2], shape[-2] * shape[-1]])]
    return steps


DENSE = Form("dense", KERNEL, when=lambda layer: not is_convolution(layer))
CONV = Form("conv", KERNEL, when=is_convolution, odds=convolution_odds("conv", "depthwise"))
EMBEDDING = Form("embedding", {"embedding": "embedding"})
PRELU = Form("prelu", {"alpha": "alpha"})
ATTENTION = Form("attention", projections("query key value out"), _heads_merged, is_divisible=True)
