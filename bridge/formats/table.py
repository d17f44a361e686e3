"""The table of formats. Detection, `to=`, the command's choices and the errors that list formats all come from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import BridgeError
from bridge.formats.jax_pytree.pytree_format import JaxPytree
from bridge.formats.keras.keras_formats import KerasArchive, KerasFolder, KerasHdf5, KerasOrbax, KerasShards
from bridge.formats.msgpack.flax_format import Flax
from bridge.formats.npy.npy_formats import Equinox, Npz
from bridge.formats.orbax.orbax_format import Orbax
from bridge.formats.protocol import Format, WrittenFormat
from bridge.formats.safetensors.safetensors_format import Safetensors
from bridge.formats.tensorflow.name_based import NameBasedBundle
from bridge.formats.tensorflow.tf_formats import Bundle, FrozenGraph, SavedModel, V1Table
from bridge.formats.tfjs.tfjs_format import TensorFlowJs
from bridge.formats.tflite.tflite_format import TfLite
from bridge.formats.zarr.zarr_format import Zarr, from_spec
from bridge.storage.location import Location

# In the order in which they are sniffed.
FORMATS: list[Format] = [
    SavedModel(),
    KerasArchive(),
    KerasFolder(),
    KerasHdf5(),
    KerasShards(),
    KerasOrbax(),
    JaxPytree(),
    Orbax(),
    Bundle(),
    NameBasedBundle(),
    Zarr(),
    Safetensors(),
    Npz(),
    Equinox(),
    V1Table(),
    TfLite(),
    TensorFlowJs(),
    FrozenGraph(),
    Flax(),
]
DEFAULT = "orbax"


def of_file(file: Location) -> Format | None:
    head = file.head()
    return next((format for format in FORMATS if format.sniff_file(file, head)), None)


def of_folder(folder: Location, entries: Sequence[str]) -> Format | None:
    return next((format for format in FORMATS if format.sniff_folder(folder, entries)), None)


def of_prefix(prefix: Location) -> Format | None:
    return next((format for format in FORMATS if format.sniff_prefix(prefix)), None)


def of_suffix(destination: Location) -> Format | None:
    """The format with the longest suffix that ends a destination's name."""
    name = destination.name.lower()
    found = {suffix: format for format in FORMATS for suffix in format.suffixes if name.endswith(suffix)}
    return found[max(found, key=len)] if found else None


def read_spec(spec: Mapping[str, Any]) -> CheckpointRecord:
    """The array that a TensorStore spec names. Only zarr's drivers are read."""
    return from_spec(spec)


def named(name: str) -> Format | None:
    return next((format for format in FORMATS if format.name == name), None)


def choices() -> dict[str, WrittenFormat]:
    """What `to=` takes."""
    return {f.name: f for f in FORMATS if isinstance(f, WrittenFormat) and not f.needs_template}


def chosen(to: str) -> WrittenFormat:
    if not isinstance(to, str) or to not in choices():
        raise BridgeError(f"to={to!r} is not one of {', '.join(choices())}")
    return choices()[to]


def titles() -> str:
    return ", ".join(format.title for format in FORMATS)
