"""Fuzzes the parsers: `python tools/fuzz.py [CHECKPOINT_FOLDER ...] [-runs=N] [-seed=N] [other libFuzzer flags]`.

An input is two bytes that choose a file of a sample checkpoint, then new contents for that file. The only allowed
outcomes are a result and a BridgeError. Checksums are made to pass, so that mutations reach the code behind them.
"""

import importlib
import json
import pkgutil
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import msgpack
import numpy as np
import zstandard

LARGEST_FILE = 8192


class AnyChecksum(int):
    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False

    __hash__ = int.__hash__


with atheris.instrument_imports(include=["bridge"], enable_loader_override=False):
    from bridge.core import packing

    _crc32c, _masked, _Compressor = packing.crc32c, packing.masked, zstandard.ZstdCompressor
    packing.crc32c = lambda *arguments: AnyChecksum(_crc32c(*arguments))
    packing.masked = lambda crc: AnyChecksum(_masked(crc))
    zstandard.ZstdCompressor = lambda level: _Compressor(level=-100_000)  # leaves index nodes as they are

    import bridge

    for package in ("core", "formats", "runs"):  # only what is imported here gets instrumented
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


def exercise(sample: Path, scratch: Path) -> None:
    with suppress(bridge.BridgeError):
        checkpoint = bridge.open(sample)
        if sum(tensor.nbytes for tensor in checkpoint.values()) < 1 << 22:  # chunks of zeros need not be stored
            bridge.verify(checkpoint)
            checkpoint.tree()
            for to in ("orbax", "tf"):
                bridge.convert(checkpoint, scratch / to, to=to, overwrite=True)


def main() -> None:
    warnings.simplefilter("ignore")
    root = Path(tempfile.mkdtemp(prefix="bridge-fuzz-"))  # libFuzzer ends the process, so this stays behind
    samples, inputs = root / "samples", root / "inputs"
    samples.mkdir(), inputs.mkdir()
    make_samples(samples)
    flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    for number, extra in enumerate(argument for argument in sys.argv[1:] if argument not in flags):
        shutil.copytree(extra, samples / f"extra{number}", copy_function=shutil.copyfile)
    files = sorted(file for file in samples.rglob("*") if file.is_file() and file.stat().st_size < LARGEST_FILE)
    for number, file in enumerate(files):
        (inputs / str(number)).write_bytes(number.to_bytes(2) + file.read_bytes())

    def one_input(data: bytes) -> None:
        file = files[int.from_bytes(data[:2]) % len(files)]
        original = file.read_bytes()
        file.write_bytes(data[2:])
        try:
            exercise(samples / file.relative_to(samples).parts[0], root / "out")
        finally:
            file.write_bytes(original)

    atheris.Setup([sys.argv[0], str(inputs), f"-artifact_prefix={root}/", "-timeout=20", *flags], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
