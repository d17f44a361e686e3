"""The files that let stock Orbax restore the store."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Any

from bridge.core import dtypes, tree
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.regions import Shape
from bridge.core.tensor import Kind, Path, TensorRecord
from bridge.core.tree import Container
from bridge.formats.orbax import escaped_keys, files

_EMPTY_TYPES = {Container.NONE: "None", Container.DICT: "Dict", Container.LIST: "List", Container.TUPLE: "Tuple"}
# Orbax makes a typed key only of an array that has a sharding. This one is replicated over any number of devices.
_EVERYWHERE = json.dumps({"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []})


class OrbaxTree:
    """A checkpoint as Orbax is to see it. `arrays` has the name of each tensor's array."""

    def __init__(self, checkpoint: CheckpointRecord) -> None:
        self.checkpoint = checkpoint
        self.empties = tree.empty_containers(checkpoint.tensors, checkpoint.containers)
        self.paths = [(*t.path, t.box) if t.box else t.path for t in checkpoint.tensors] + list(self.empties)
        self.keys = escaped_keys.for_orbax(self.paths, checkpoint.containers)
        self.arrays = [".".join(key) for key in self.keys[: len(checkpoint)]]

    def files(self, chunks: Sequence[Shape]) -> dict[str, bytes]:
        """Arrays are typed as NumPy's and name no device: that is what restores on any machine."""
        strings = {}
        prng_keys: list[dict[str, Any]] = []
        for tensor, array, chunk in zip(self.checkpoint.tensors, self.arrays, chunks, strict=True):
            if tensor.kind is Kind.STR:
                strings[array] = tensor.as_saved(tensor.read())
            elif tensor.kind is Kind.PRNG_KEY:
                shapes = {"write_shape": tensor.shape, "chunk_shape": chunk}
                extra = {"random_key_impl": tensor.key_impl}
                prng_keys.append({"array_metadata": {"param_name": array, **shapes, "ext_metadata": extra}})
        kinds = [*map(_value_type, self.checkpoint.tensors), *(_EMPTY_TYPES[kind] for kind in self.empties.values())]
        contents: dict[str, Any] = {
            files.TREE: {
                "tree_metadata": self._tree_metadata(kinds),
                "use_ocdbt": True,
                "use_zarr3": True,
                files.ALL_WRITTEN: True,
                "custom_metadata": files.STORE_MARK,
            }
        }
        if strings:
            contents[files.STRINGS] = strings
        if prng_keys:
            contents[f"{files.ARRAY_METADATA}/process_0"] = {files.ARRAY_METADATA: prng_keys}
            names = (key["array_metadata"]["param_name"] for key in prng_keys)
            contents[files.SHARDING] = {base64.urlsafe_b64encode(name.encode()).decode(): _EVERYWHERE for name in names}
        return {name: json.dumps(data, check_circular=False).encode() for name, data in contents.items()}

    def _tree_metadata(self, kinds: Sequence[str | None]) -> dict[str, Any]:
        sequences = {path for path, kind in self.checkpoint.containers.items() if kind in tree.SEQUENCES}
        entries = {}
        steps: dict[Path, list[dict[str, Any]]] = {(): []}

        def steps_to(path: Path, key: tuple[str, ...]) -> list[dict[str, Any]]:
            parent = path[:-1]
            if parent not in steps:
                steps[parent] = steps_to(parent, key[:-1])
            key_type = files.SEQUENCE_KEY if parent in sequences else files.DICT_KEY
            return [*steps[parent], {"key": key[-1], "key_type": key_type}]

        # Orbax builds a list by appending, so its items must come in order.
        leaves = list(zip(self.paths, self.keys, kinds, strict=True))
        if sequences:
            leaves.sort(key=lambda leaf: [(k, "") if isinstance(k, int) else (-1, k) for k in leaf[0]])
        for path, key, kind in leaves:
            if kind is None and sequences and any(path[:depth] in sequences for depth in range(len(path))):
                kind = "None"  # keeps the positions of the items after it
            if kind is not None:
                value = {"value_type": kind, "skip_deserialize": kind in files.EMPTY_KINDS}
                entries[str(key)] = {"key_metadata": steps_to(path, key), "value_metadata": value}
        return entries


def _value_type(tensor: TensorRecord) -> str | None:
    if tensor.kind is Kind.STR:
        return "string"
    if tensor.source.dtype in dtypes.OPAQUE:
        return None  # Orbax has no such leaf, and overlooks an array that is not listed
    if tensor.kind is Kind.PRNG_KEY:
        return "jax.Array"
    return "scalar" if tensor.kind is Kind.SCALAR else "np.ndarray"
