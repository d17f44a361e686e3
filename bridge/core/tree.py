"""The nesting of a checkpoint: tensors' paths, and the kinds of container along them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any

from bridge.core import limits
from bridge.core.errors import Malformed
from bridge.core.tensor import Path, TensorRecord


class Container(StrEnum):
    LIST = "list"
    TUPLE = "tuple"
    DICT = "dict"
    NONE = "none"
    LEAF = "leaf"  # at the root: the whole tree is the one tensor at BARE_LEAF


Containers = Mapping[Path, Container]  # one that is not listed is a dict
SEQUENCES = (Container.LIST, Container.TUPLE)
BARE_LEAF: Path = ("value",)
OWN_VALUE = "_value"  # where a name that is also a parent keeps its value


def join(path: Path) -> str:
    return "/".join(map(str, path))


def split(name: str) -> Path:
    return tuple(name.split("/"))


def names_for(paths: Sequence[Path]) -> list[str]:
    """Paths joined by slashes. A slash inside a key is escaped only where two names would otherwise be one."""
    names = [join(path) for path in paths]
    if len(set(names)) == len(names):
        return names
    uses = Counter(names)
    return distinct(name if uses[name] == 1 else _escaped(path) for name, path in zip(names, paths, strict=True))


def _escaped(path: Path) -> str:
    return "/".join(str(key).replace("/", "%2F") for key in path)


def name_by_paths(tensors: Sequence[TensorRecord], containers: dict[Path, Container]) -> None:
    """Names the leaves of a tree. One that has no stored key takes its name for that too."""
    if len(tensors) == 1 and not tensors[0].path:
        tensors[0].path, containers[()] = BARE_LEAF, Container.LEAF
    for tensor, name in zip(tensors, names_for([tensor.path for tensor in tensors]), strict=True):
        tensor.name, tensor.key = name, tensor.key or name


def distinct(names: Iterable[str]) -> list[str]:
    names = list(names)
    taken = set(names)
    result = []
    repeats: Counter[str] = Counter()
    for name in names:
        unique = name
        while repeats[name] and unique in taken:
            repeats[name] += 1
            unique = f"{name}~{repeats[name]}"
        repeats[name] = repeats[name] or 1
        taken.add(unique)
        result.append(unique)
    return result


class _NameTree(dict[str, "_NameTree"]):
    tensor: TensorRecord | None = None


def arrange(tensors: Iterable[TensorRecord], where: object, earlier: Containers | None = None) -> dict[Path, Container]:
    """Makes a tree of distinct paths that need not be one yet, and updates each tensor's path to its place there.

    Runs of 0..n-1 become lists. Containers of an `earlier` tree keep their kind where they still stand.
    """
    root = _NameTree()
    integer_keys: set[Path] = set()
    for tensor in tensors:
        limits.check(len(tensor.path), limits.NESTING, "the nesting of a name", where)
        node = root
        for depth, key in enumerate(tensor.path):
            if not isinstance(key, str):
                key = str(key)
                integer_keys.add(tuple(map(str, tensor.path[: depth + 1])))
            child = node.get(key)
            if child is None:
                child = node[key] = _NameTree()
            node = child
        node.tensor = tensor
    kinds: dict[Path, Container] = {tuple(map(str, path)): kind for path, kind in (earlier or {}).items()}
    _keep_empty_containers(root, kinds)
    containers: dict[Path, Container] = {}

    def place(node: _NameTree, path: Path, text: Path) -> None:
        if node.tensor is not None:
            own = OWN_VALUE
            while own in node:
                own += "_"
            node.tensor.path = (*path, own) if node else path
        kind = kinds.get(text)
        if not node:
            if kind and node.tensor is None:
                containers[path] = kind
            return
        is_run = node.tensor is None and "0" in node and all(str(i) in node for i in range(len(node)))
        if is_run:
            containers[path] = kind if kind in (Container.DICT, Container.TUPLE) else Container.LIST
        is_sequence = is_run and kind is not Container.DICT
        for key, child in node.items():
            as_integer = is_sequence or (kind not in SEQUENCES and bool(integer_keys) and (*text, key) in integer_keys)
            place(child, (*path, int(key) if as_integer else key), (*text, key))

    place(root, (), ())
    return containers


def _keep_empty_containers(root: _NameTree, kinds: Mapping[Path, Container]) -> None:
    parents = {path[:-1] for path in kinds}
    for path, kind in kinds.items():
        node: _NameTree | None = root
        for key in path[:-1]:
            node = None if node is None else node.get(str(key))
        if kind is Container.NONE and path and path not in parents and node and node.tensor is None:
            node.setdefault(str(path[-1]), _NameTree())


class _Branch(dict[Any, Any]):
    """Tells a container under construction from a leaf that happens to be a dict."""


def build(leaves: Iterable[tuple[Path, Any]], containers: Containers) -> Any:
    """The nested containers, with each value at its path. Raises Malformed if the paths are no tree."""
    root = _Branch()

    def branch(path: Path) -> _Branch:
        node = root
        for key in path:
            if key not in node:
                node[key] = _Branch()
            node = node[key]
            if not isinstance(node, _Branch):
                raise Malformed(f"{join(path)!r} is both a value and a container")
        return node

    for path, value in leaves:
        if not path:
            raise Malformed("a tensor has no place in the tree")
        parent = branch(path[:-1])
        if path[-1] in parent:
            raise Malformed(f"two entries have the path {join(path)!r}")
        parent[path[-1]] = value
    for path in containers:
        branch(path)

    def finish(node: Any, path: Path) -> Any:
        if not isinstance(node, _Branch):
            return node
        kind = containers.get(path, Container.DICT)
        items = {key: finish(child, (*path, key)) for key, child in node.items()}
        if kind in SEQUENCES:
            if items.keys() != set(range(len(items))):
                raise Malformed(f"the sequence {join(path)!r} has a gap")
            values = [items[i] for i in range(len(items))]
            return tuple(values) if kind is Container.TUPLE else values
        if kind is Container.LEAF:
            if BARE_LEAF[0] not in items:
                raise Malformed("a tree that is one bare tensor lacks that tensor")
            return items[BARE_LEAF[0]]
        return None if kind is Container.NONE and not items else items

    return finish(root, ())


def demote_sequences_with_gaps(tensors: Iterable[TensorRecord], containers: dict[Path, Container]) -> None:
    """Makes a dict of each sequence whose keys are not 0 to n-1. NNX's lists have fields too, and omit functions."""
    keys_of: dict[Path, set[str | int]] = {path: set() for path, kind in containers.items() if kind in SEQUENCES}
    depths = {len(path) for path in keys_of}
    for path in [*containers, *(tensor.path for tensor in tensors)]:
        for depth in depths:
            if depth < len(path) and path[:depth] in keys_of:
                keys_of[path[:depth]].add(path[depth])
    for path, keys in keys_of.items():
        if keys != set(range(len(keys))):
            containers[path] = Container.DICT


def empty_containers(tensors: Iterable[TensorRecord], containers: Containers) -> dict[Path, Container]:
    """The containers that hold nothing at all. Orbax lists these as leaves."""
    if not containers:
        return {}
    paths = [*containers, *(tensor.path for tensor in tensors)]
    parents = {path[:depth] for path in paths for depth in range(len(path))}
    return {path: kind for path, kind in containers.items() if path and path not in parents}
