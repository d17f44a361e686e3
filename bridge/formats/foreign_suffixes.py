"""The suffixes of files that other tools load, and that we do not write."""

from __future__ import annotations

from bridge.storage.location import Location

_KINDS = {
    "a PyTorch file": ".pt .pth .pt2 .ptl .pte .bin",
    "a model exported for inference": (
        ".tflite .lite .onnx .ort .gguf .ggml .mlmodel .mlpackage .engine .plan .trt .neff .pdparams .nemo .mar"
    ),
    "a graph": ".pb .pbtxt",
    "a pickle": ".pkl .pickle .joblib .dill",
    "one NumPy array": ".npy",
    "an archive": ".zip .tar .tgz .gz .bz2 .xz .zst .7z .rar",
    "a file of text or data": ".json .yaml .yml .toml .txt .csv .mat .parquet .hdf .tfrecord",
}
_KIND_OF = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes.split()}


def suffix_of(file: Location) -> str:
    """Empty unless it is one of these."""
    stem, dot, suffix = file.name.lower().rpartition(".")
    return dot + suffix if stem and dot + suffix in _KIND_OF else ""


def kind_of(file: Location) -> str:
    return _KIND_OF[suffix_of(file)]
