"""From a path as a person typed it to an open checkpoint. Formats are told by content."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import tree
from bridge.core.checkpoint import Checkpoint
from bridge.core.errors import BridgeError, FormatError, parsing
from bridge.core.tensor import Tensor
from bridge.formats import search
from bridge.formats.orbax import files as orbax
from bridge.formats.search import Choice
from bridge.formats.tensorflow import bundle, naming
from bridge.storage.location import Location, PathLike, locate
from bridge.storage.staging import PREVIOUS, UNFINISHED

NAMINGS = ("auto", "paths", "keys")
_OF_A_PREFIX = re.compile(r"\.(index|meta|data-\d{5,}-of-\d{5,})$")
_OF_A_FOLDER = {*search.SAVED_MODELS, *search.ARRAY_FILES, *orbax.OWN, "fingerprint.pb", "keras_metadata.pb"} - {"d"}


def open_path(path: PathLike | Mapping[str, Any], step: int | None, item: str | None, names: str) -> Checkpoint:
    if names not in NAMINGS:
        raise BridgeError(f"names={names!r} is not one of {', '.join(NAMINGS)}")
    if isinstance(path, Mapping) or type(path).__name__ == "Spec":
        return _from_spec(path if isinstance(path, Mapping) else path.to_json())  # type: ignore[union-attr]
    typed = locate(path)
    if not typed.remote and not typed.is_dir() and typed.suffixed(PREVIOUS).is_dir():
        typed = typed.suffixed(PREVIOUS)  # an overwrite was killed between its two renames
    with parsing(typed), typed.unchanging():
        found = _open(typed, Choice(step, item), names)
    found._footprint = (typed.url, *found._footprint)
    return found


def _open(at: Location, wanted: Choice, names: str) -> Checkpoint:
    if at.suffixed(".index").is_file():
        return _settled(bundle.read(at, names), at, wanted)
    if at.is_file():
        return _open_file(at, wanted, names)
    if entries := at.names():
        return _open_folder(at, entries, wanted, names)
    beside = at.parent.names(at.name)
    for name in beside:
        if (shard := search.V1_SHARD.fullmatch(name)) and shard[1] == at.name:
            return _open_file(at.parent / name, wanted, names)
    _refuse_data_without_index(at.parent, [name for name in beside if name.startswith(f"{at.name}.data-")])
    if at.is_dir():
        raise FormatError(f"{at} is an empty folder, not a checkpoint")
    near = [name.removesuffix(".index") for name in beside if name.endswith(".index")]
    raise FormatError(
        f"{at} does not exist" + (f". Did you mean {', '.join(near[:5])}?" if near else ". Check the path")
    )


def _refuse_data_without_index(folder: Location, entries: Sequence[str]) -> None:
    for name in entries:
        if ".data-" in name and _OF_A_PREFIX.search(name):
            raise (folder / _OF_A_PREFIX.sub(".index", name)).missing()


def _open_file(file: Location, wanted: Choice, names: str) -> Checkpoint:
    file.refuse_pointer(file.head())
    if file.name in _OF_A_FOLDER and search.file_format(file) not in ("safetensors", "table"):
        return _open_folder(file.parent, file.parent.names(), wanted, names)
    if (prefix := _OF_A_PREFIX.sub("", file.name)) and prefix != file.name:
        return _open(file.parent / prefix, wanted, names)
    format = search.file_format(file)
    if format == "table":
        return _settled(_open_table(file, names), file, wanted)
    if format == "msgpack":
        from bridge.formats import flax
        from bridge.formats.orbax.arrays import Arrays

        found = flax.read(file, lambda: Arrays(file.parent, is_ocdbt=False, all_written=False))
    elif format is not None:
        from bridge.formats import safetensors

        found = safetensors.read(file) if format == "safetensors" else safetensors.read_sharded(file)
    else:
        from bridge.formats import foreign

        raise foreign.explain(file) or FormatError(
            f"{file} is not a checkpoint, or is truncated. TF, SavedModel, Orbax, Flax, T5X and safetensors files open"
        )
    return _settled(naming.renamed(found, names), file, wanted)


def _open_table(file: Location, names: str) -> Checkpoint:
    from bridge.formats.tensorflow import v1

    if not v1.is_v1(file):
        raise FormatError(
            f"{file} is the index of a TF checkpoint. Name it PREFIX.index, after its PREFIX.data-* files"
        )
    shard = search.V1_SHARD.fullmatch(file.name)
    if shard is None:
        return v1.read([file], names)
    return v1.read([file.parent / f"{shard[1]}-{n:05d}-of-{shard[2]}" for n in range(int(shard[2]))], names)


def _open_folder(folder: Location, entries: Sequence[str], wanted: Choice, names: str) -> Checkpoint:
    if (UNFINISHED in folder.name and not folder.name.endswith(PREVIOUS)) or orbax.is_uncommitted(folder, entries):
        raise FormatError(f"{folder} is an unfinished checkpoint: its save is still running, or died. Use another step")
    format = search.folder_format(folder, entries)
    if format == "saved_model":
        return _settled(_open_saved_model(folder, entries, names), folder, wanted)
    if format == "orbax":
        from bridge.formats.orbax import reader

        return _settled(naming.renamed(reader.read(folder), names), folder, wanted)
    if format == "zarr":
        return _settled(_one_array(folder.parent, folder.name), folder, wanted)
    found = search.candidates(folder, entries)
    if not found:
        raise _nothing_in(folder, entries)
    return _open(*search.choose(folder, entries, found, wanted), names)


def _nothing_in(folder: Location, entries: Sequence[str]) -> BridgeError:
    from bridge.formats import foreign

    _refuse_data_without_index(folder, entries)
    for name in entries[:100]:
        if (folder / name).is_file() and (error := foreign.explain(folder / name)):
            return error
    unfinished = " that is finished" if any(UNFINISHED in name for name in entries) else ""
    return FormatError(f"{folder} holds no checkpoint{unfinished}, only {', '.join(entries[:8])}. Check the path")


def _open_saved_model(folder: Location, entries: Sequence[str], names: str) -> Checkpoint:
    """The graph is never run. It is looked at only to tell a model with no variables from one that lost them."""
    prefix = folder / "variables/variables"
    if prefix.suffixed(".index").is_file():
        found = bundle.read(prefix, names, "saved_model")
        found.path = folder.url
        return found
    inside = prefix.parent.names()
    _refuse_data_without_index(prefix.parent, inside)
    if any(search.V1_SHARD.fullmatch(name) for name in inside):
        return _open(prefix.parent, Choice(None, None), names)
    graph = (folder / next(name for name in search.SAVED_MODELS if name in entries)).read()
    if re.search(
        rb'\x12(\x0bVarHandleOp|\x0aVariableV2|\x08Variable)[\x1a\x22\x2a]|op: "(VarHandleOp|Variable(V2)?)"', graph
    ):
        raise prefix.suffixed(".index").missing()
    return Checkpoint("saved_model", folder.url, [], {}, b"", True)


def _settled(found: Checkpoint, at: Location, wanted: Choice) -> Checkpoint:
    """A step or an item that chose nothing is an error, unless the path already names it."""
    if wanted.step is not None and wanted.step not in (search.step_of(at.name), search.step_of(at.parent.name)):
        raise FormatError(f"{at} is one checkpoint, with no step {wanted.step}. Leave out --step, or give its run")
    if wanted.item not in (None, at.name):
        raise FormatError(f"{at} is one checkpoint, with no item {wanted.item!r}. Leave out --item")
    found._footprint = (at.url,)
    return found


def _one_array(root: Location, name: str, is_ocdbt: bool = False, metadata: Any = None) -> Checkpoint:
    from bridge.formats.orbax.arrays import Arrays

    source = Arrays(root, is_ocdbt, all_written=False).open(name, metadata)
    tensor = Tensor(name, source, tree.BARE_LEAF, name, (tree.join(tree.BARE_LEAF),))
    return Checkpoint("zarr", f"{root}/{name}", [tensor], {(): "leaf"}, _footprint=(f"{root}/{name}",))


def _from_spec(spec: Mapping[str, Any]) -> Checkpoint:
    """A TensorStore spec that the caller wrote, as jax.experimental.array_serialization makes them."""

    def location(kvstore: Any, *more: str | None) -> Location:
        if isinstance(kvstore, Mapping):
            scheme = {"file": "", "gfile": "", "gcs": "gs://", "s3": "s3://"}[kvstore["driver"]]
            kvstore = (f"{scheme}{kvstore['bucket']}/" if scheme else "") + kvstore.get("path", "")
        return locate("/".join([kvstore.rstrip("/"), *(part.strip("/") for part in more if part)]))

    try:
        if spec["driver"] not in ("zarr", "zarr2", "zarr3"):
            raise KeyError(spec["driver"])
        kvstore = spec["kvstore"]
        if is_ocdbt := isinstance(kvstore, Mapping) and kvstore["driver"] == "ocdbt":
            root = location(kvstore["base"])
            name = "/".join(part.strip("/") for part in (kvstore.get("path"), spec.get("path")) if part)
        else:
            array = location(kvstore, spec.get("path"))
            root, name = array.parent, array.name
    except (KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"a spec must be of a zarr array in files, GCS, S3 or OCDBT; this one has {error}") from error
    metadata = spec.get("metadata", {})
    is_whole = {"shape", "chunks"} <= metadata.keys() and ("dtype" in metadata or "dtype" in spec)
    return _one_array(root, name, is_ocdbt, {"dtype": spec.get("dtype"), **metadata} if is_whole else None)
