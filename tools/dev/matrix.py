"""Runs the framework tests on old and new pairs of TensorFlow and JAX, each in an environment of its own.

    python tools/dev/matrix.py                  every pair
    python tools/dev/matrix.py oldest newest    only these
    python tools/dev/matrix.py --short          a few tests on the oldest

Then each environment, and this one, writes checkpoints, and opens those of all the others. Environments are kept in
.matrix/ until their requirements or ours change. Delete .matrix/newest to move it on to today's releases.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
SETTINGS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "PYTHONDONTWRITEBYTECODE": "",  # uv compiles nothing, so each process would compile TensorFlow anew
}


class Pair(NamedTuple):
    pythons: tuple[str, ...]  # the first that can be had
    frameworks: tuple[str, ...]
    held_back: tuple[str, ...] = ()  # test libraries whose later releases install beside these, but do not work


PAIRS = {
    "oldest": Pair(("3.11",), ("tensorflow==2.15.1", "jax==0.4.34"), ("flax==0.10.2",)),
    # The newest Keras installs beside this TensorFlow, but cannot save a model with its NumPy.
    "tf2.17": Pair(
        ("3.11", "3.12"), ("tensorflow==2.17.1", "jax==0.5.3", "keras==3.6.0"), ("orbax-checkpoint==0.11.13",)
    ),
    "tf2.19": Pair(("3.11", "3.12"), ("tensorflow==2.19.1", "jax==0.6.2")),
    "newest": Pair(("3.13", "3.12", "3.11"), ("tensorflow", "jax")),
}
EXTRAS = ".[tensorflow,jax]"
FOR_BUCKETS = ("boto3", "gcp-storage-emulator")
FOR_TESTS = ("equinox", "flax", "hypothesis", "optax", "orbax-checkpoint", "pytest", "scipy", *FOR_BUCKETS)
SHORT_TESTS = [f"tests/matrix/test_{name}.py" for name in ("files", "jax_alone", "migrating", "newer_features")]
TESTS = [
    "tests/matrix",
    "tests/jax/test_resharding.py",
    "tests/jax/test_round_trips.py",
    "tests/tf/test_layouts.py",
    "tests/tf/test_private.py",
]


def run(*command: object, **settings: str) -> bool:
    return subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | SETTINGS | settings).returncode == 0


def pins(python: Path) -> set[str]:
    return set(subprocess.check_output([*UV, "pip", "freeze", "--python", python], text=True).splitlines())


def install(python: Path, *requirements: str) -> None:
    if not run(*UV, "pip", "install", "--python", python, *requirements):
        sys.exit(f"cannot install {' '.join(requirements)} for {python}")


def build(name: str) -> Path:
    """As a user does: the frameworks are there first, and installing this package must move none of their pins."""
    pair, folder = PAIRS[name], ROOT / ".matrix" / name
    python, stamp = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"), folder / "built-from"
    wanted = repr((ROOT, pair, FOR_TESTS, (ROOT / "setup.cfg").read_text()))
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python
    # Where pyenv has that Python, its shim answers only if PYENV_VERSION names it.
    if not any(run(*UV, "venv", "--clear", "--python", v, folder, PYENV_VERSION=v) for v in pair.pythons):
        sys.exit(f"{name} needs Python {' or '.join(pair.pythons)}, and uv could neither find nor download it")
    install(python, "pip", *pair.frameworks)
    before = pins(python)
    # With pip, since uv would rather upgrade TensorFlow than take an older TensorStore.
    if not run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", EXTRAS):
        sys.exit(f"{name}: pip cannot install {EXTRAS}")
    if moved := before - pins(python):
        sys.exit(f"{name}: installing checkpoint-bridge moved {', '.join(sorted(moved))}")
    install(python, *FOR_TESTS, *pair.held_back, *(pin for pin in pins(python) if "==" in pin))
    stamp.write_text(wanted)
    return python


def describe(python: Path) -> str:
    version = subprocess.check_output([python, "--version"], text=True).strip()
    return ", ".join([version, *sorted(pin for pin in pins(python) if pin.startswith(("tensorflow==", "jax==")))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PAIR", help=f"any of {', '.join(PAIRS)}")
    parser.add_argument("--short", action="store_true", help="fewer tests, and by default only the oldest pair")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PAIRS):
        parser.error(f"there is no pair called {', '.join(unknown)}")
    pythons = {name: build(name) for name in arguments.names or (["oldest"] if arguments.short else PAIRS)}
    failed = []

    def attempt(title: str, *command: object) -> None:
        start, is_fine = time.monotonic(), run(*command)
        print(f"{'passed' if is_fine else 'FAILED'} in {time.monotonic() - start:.0f} s: {title}", flush=True)
        if not is_fine:
            failed.append(title)

    for name, python in pythons.items():
        tests = SHORT_TESTS if arguments.short else TESTS
        attempt(f"tests on {name} ({describe(python)})", python, "-m", "pytest", "-q", "--disable-warnings", *tests)
    pythons["this"] = Path(sys.executable)
    with tempfile.TemporaryDirectory() as stores:
        for name, python in pythons.items():
            attempt(f"{name} writes checkpoints", python, "-m", "tests.matrix.stores", "write", Path(stores, name))
        for name, python in pythons.items():
            attempt(f"{name} opens those of {', '.join(pythons)}", python, "-m", "tests.matrix.stores", "read", stores)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
