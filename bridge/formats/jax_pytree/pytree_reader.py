"""Joins the tree of JAX's pytree checkpoint to its arrays, which are named by their positions among its leaves."""

from __future__ import annotations

import base64
from functools import partial
from types import NoneType

from bridge.core import dtypes
from bridge.core.checkpoint import CheckpointRecord, of_tree
from bridge.core.errors import Malformed, parsing
from bridge.core.sources import Source
from bridge.core.tensor import TensorRecord
from bridge.core.tree import Container
from bridge.formats import unreadable
from bridge.formats.jax_pytree.treedef import TreeDef
from bridge.formats.schema import load_json
from bridge.formats.zarr.arrays import Arrays
from bridge.storage.location import Location

_TREE, _LEAVES = "__jax_pytreedef_repr", "__jax_leaf_ids"


def read(tree_file: Location, store: Location) -> CheckpointRecord:
    with parsing(tree_file):
        described = load_json(tree_file.read(), {_TREE: str, _LEAVES: [(str, NoneType)]}, tree_file)
        treedef = TreeDef(_decoded(described[_TREE]), tree_file)
        leaves = described[_LEAVES]
        if len(treedef.leaves) != len(leaves):
            raise Malformed(f"its tree has {len(treedef.leaves)} leaves, and it describes {len(leaves)}")
    tensors = []
    containers = treedef.containers
    has_arrays = any(leaf not in (None, "null") for leaf in leaves)
    arrays = Arrays(store, is_ocdbt=has_arrays, all_written=False, of_checkpoint=True)
    for position, (path, leaf) in enumerate(zip(treedef.leaves, leaves, strict=True)):
        if leaf in (None, "null"):
            containers[path] = Container.NONE
        else:
            source = unreadable.deferring(store, partial(_array, arrays, position, leaf))
            tensors.append(TensorRecord("", source, path))
    return of_tree("jax", tree_file.parent, tensors, containers)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise Malformed("its tree is not base64") from error


def _array(arrays: Arrays, position: int, described: str) -> Source:
    source = arrays.open(str(position))
    found = f"Array({source.dtype}[{', '.join(map(str, source.shape))}])"
    if found != described and source.dtype != dtypes.UNKNOWN:
        raise Malformed(f"the array {position} is {found}, and the tree has {described}")
    return source
