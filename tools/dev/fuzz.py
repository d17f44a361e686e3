"""Fuzzes the parsers: `python tools/dev/fuzz.py [CHECKPOINT_FOLDER ...] [--only=PREFIX] [libFuzzer's flags]`.

An input is two bytes that choose a file of a sample checkpoint, then either new contents for that file or bytes to
change in it, which keeps a protobuf's nested lengths true. The only allowed outcomes are a result and a BridgeError.
Checksums are made to pass, so that mutations reach the code behind them.
`--only` keeps the samples whose names start so, such as `keras` or `npz`.
"""

import importlib
import json
import pkgutil
import shutil
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import h5py
import msgpack
import numpy as np
import zstandard

LARGEST_FILE = 1 << 18
LARGEST_REPLACED = 16384


class AnyChecksum(int):
    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False

    __hash__ = int.__hash__


with atheris.instrument_imports(include=["bridge"], enable_loader_override=False):
    from bridge.core import byte_codecs

    _crc32c, _masked, _Compressor = byte_codecs.crc32c, byte_codecs.masked, zstandard.ZstdCompressor
    byte_codecs.crc32c = lambda *arguments: AnyChecksum(_crc32c(*arguments))
    byte_codecs.masked = lambda crc: AnyChecksum(_masked(crc))
    zstandard.ZstdCompressor = lambda level: _Compressor(level=-100_000)  # leaves index nodes as they are

    from fastcrc import crc32

    _iso_hdlc = crc32.iso_hdlc
    crc32.iso_hdlc = lambda *arguments: AnyChecksum(_iso_hdlc(*arguments))

    import bridge
    from bridge.formats.tensorflow.graph_file import GraphDef

    for package in ("core", "reads", "keras_model", "formats", "runs"):  # only what is imported here gets instrumented
        for module in pkgutil.walk_packages([f"{bridge.__path__[0]}/{package}"], f"bridge.{package}."):
            importlib.import_module(module.name)


def make_samples(folder: Path) -> None:
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = msgpack.ExtType(1, msgpack.packb([values.shape, "float32", values.tobytes()]))
    (folder / "flax").mkdir()
    (folder / "flax/model").write_bytes(msgpack.packb({"a": {"w": array, "n": 3}, "l": [array, None], "s": "text"}))
    bridge.convert(folder / "flax", folder / "store")
    bridge.convert(folder / "flax", folder / "tf/ckpt", to="tf")
    bridge.convert(folder / "flax", folder / "safetensors/model", to="safetensors", exclude="s")
    (folder / "zarr/w").mkdir(parents=True)
    metadata = {"shape": [3, 4], "chunks": [3, 4], "dtype": "<f4", "compressor": {"id": "zstd"}, "fill_value": 0}
    (folder / "zarr/w/.zarray").write_text(json.dumps(metadata))
    (folder / "zarr/w/0.0").write_bytes(zstandard.compress(values.tobytes()))


def make_jax_samples(folder: Path) -> None:
    """After `make_samples`. JAX's own pytree checkpoint takes JAX to write, so give one as an extra folder."""
    arrays = {"a/w": np.ones((3, 4), "f4", order="F"), "n": np.array(3, ">i2"), "s": np.array(["text"])}
    for name in ("npz", "npz_deflated", "equinox", "flax_shards"):
        (folder / name).mkdir()
    np.savez(folder / "npz/model.npz", **arrays)
    np.savez_compressed(folder / "npz_deflated/model.npz", **arrays)
    with (folder / "equinox/model.eqx").open("wb") as file:
        file.write(b'{"width": 4}\n')
        for array in arrays.values():
            np.save(file, array)
    shard = shutil.copy(folder / "flax/model", folder / "flax_shards/m-1-of-1.msgpack")
    (folder / "flax_shards/m.msgpack.index.json").write_text(json.dumps({"weight_map": {"a/w": Path(shard).name}}))


def make_keras_samples(folder: Path) -> None:
    kernel = np.ones((3, 4), "f4")
    dense = {"class_name": "Dense", "config": {"name": "a", "units": 4, "activation": "relu"}}
    optimizer = {"class_name": "SGD", "config": {"momentum": 0.9}}
    config = {"class_name": "Sequential", "config": {"name": "n", "layers": [dense]}}
    for name in ("keras_folder", "keras_h5", "keras_shards"):
        (folder / name).mkdir()
    with h5py.File(weights := folder / "keras_folder/model.weights.h5", "w") as file:
        file.update({"layers/dense/vars/0": kernel, "optimizer/vars/0": 1, "optimizer/vars/1": kernel})
        file["layers/dense/vars"].attrs["name"] = "a"
    (folder / "keras_folder/config.json").write_text(json.dumps(config | {"compile_config": {"optimizer": optimizer}}))
    (folder / "keras_folder/metadata.json").write_text('{"keras_version": "3.9.0"}')
    for name, method in (("keras_stored", zipfile.ZIP_STORED), ("keras_deflated", zipfile.ZIP_DEFLATED)):
        (folder / name).mkdir()
        with zipfile.ZipFile(folder / name / "m.keras", "w", method) as archive:
            for member in sorted(weights.parent.iterdir()):
                archive.write(member, member.name)
    shard = shutil.copy(weights, folder / "keras_shards/m_00000.weights.h5")
    index = {"weight_map": {"/layers/dense/vars": [Path(shard).name]}}
    (folder / "keras_shards/m.weights.json").write_text(json.dumps(index))
    with h5py.File(folder / "keras_h5/m.h5", "w") as file:  # in HDF5's oldest layout, which has no checksums
        file.attrs.update(layer_names=["a"], keras_version="2.0.5", model_config=json.dumps(config))
        file.attrs["training_config"] = json.dumps({"optimizer_config": optimizer})
        for group, name in (("a", "kernel:0"), ("optimizer_weights", "Variable:0")):
            file[f"{group}/{name}"] = kernel
            file[group].attrs["weight_names"] = [name]


def make_export_samples(folder: Path) -> None:
    """TFLite's files and SavedModels take TF to write, so give some as extra folders."""
    for name in ("tfjs", "frozen"):
        (folder / name).mkdir()
    weights = [
        {"name": "a/w", "shape": [2, 2], "dtype": "float32", "quantization": {"dtype": "uint8", "scale": 1, "min": 0}},
        {"name": "s", "shape": [1], "dtype": "string"},
    ]
    (folder / "tfjs/model.json").write_text(json.dumps({"weightsManifest": [{"paths": ["w"], "weights": weights}]}))
    (folder / "tfjs/w").write_bytes(b"abcd\x02\0\0\0hi")
    graph = GraphDef()
    for name, size in (("small", 2), ("large", 1100)):
        tensor = graph.node.add(name=name, op="Const").attr.add(key="value").value.tensor
        tensor.dtype = 1
        tensor.tensor_shape.dim.add(size=size)
        tensor.tensor_content = bytes(4 * size)
    graph.node.add(name="small/read", op="Identity", input=["small"])
    (folder / "frozen/graph.pb").write_bytes(graph.SerializeToString())


def exercise(sample: Path, scratch: Path) -> None:
    with suppress(bridge.BridgeError):
        checkpoint = bridge.open(sample)
        if sum(tensor.nbytes for tensor in checkpoint.values()) < 1 << 22:  # chunks of zeros need not be stored
            bridge.verify(checkpoint)
            checkpoint.tree()
            for to in ("orbax", "tf"):
                bridge.convert(checkpoint, scratch / to, to=to, overwrite=True)
            if checkpoint.format in ("keras", "keras_h5", "saved_model"):
                bridge.convert(checkpoint, scratch / checkpoint.format, like=sample, overwrite=True)


def changed(original: bytes, changes: bytes) -> bytes:
    """Each of the first few changes is three bytes for a position, and one for the bits to flip there."""
    content = bytearray(original)
    for at in range(0, min(len(changes) - 3, 16) if content else 0, 4):
        content[int.from_bytes(changes[at : at + 3]) % len(content)] ^= changes[at + 3]
    return bytes(content)


def main() -> None:
    warnings.simplefilter("ignore")
    root = Path(tempfile.mkdtemp(prefix="bridge-fuzz-"))  # libFuzzer ends the process, so this stays behind
    samples, inputs = root / "samples", root / "inputs"
    samples.mkdir(), inputs.mkdir()
    make_samples(samples), make_jax_samples(samples), make_keras_samples(samples), make_export_samples(samples)
    flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    for number, extra in enumerate(argument for argument in sys.argv[1:] if argument not in flags):
        shutil.copytree(extra, samples / f"extra{number}", copy_function=shutil.copyfile)
    only = next((flag.removeprefix("--only=") for flag in flags if flag.startswith("--only=")), "")
    files = sorted(f for f in samples.glob(f"{only}*/**/*") if f.is_file() and f.stat().st_size < LARGEST_FILE)
    for number, file in enumerate(files):
        (inputs / f"changed{number}").write_bytes((2 * number + 1).to_bytes(2) + bytes(4))
        if file.stat().st_size < LARGEST_REPLACED:
            (inputs / str(number)).write_bytes((2 * number).to_bytes(2) + file.read_bytes())

    def one_input(data: bytes) -> None:
        number, is_in_place = divmod(int.from_bytes(data[:2]), 2)
        file = files[number % len(files)]
        original = file.read_bytes()
        file.write_bytes(changed(original, data[2:]) if is_in_place else data[2:])
        try:
            exercise(samples / file.relative_to(samples).parts[0], root / "out")
        finally:
            file.write_bytes(original)

    atheris.Setup([sys.argv[0], str(inputs), f"-artifact_prefix={root}/", "-timeout=20", *flags], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
