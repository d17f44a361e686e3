"""Times the conversion of a 1.4 GB `.keras` file: `python tools/benchmark_keras.py [--runs N] [--keep FOLDER]`.

Keras runs on its JAX backend. Imports are inside the functions because they are part of what is measured.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmark_timing import Comparisons, run_named

PEERS = ["env", "KERAS_BACKEND=jax", sys.executable, str(Path(__file__).resolve())]
BRIDGE = [sys.executable, "-m", "bridge"]


def make(path: str) -> None:
    """A 24-layer transformer."""
    import keras

    layers, width = keras.layers, 1024
    ids = keras.Input((8,), dtype="int32")
    x = layers.Embedding(50304, width)(ids)
    for _ in range(24):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(16, width // 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    keras.Model(ids, x).save(f"{path}.keras")


def script_to_orbax(file: str, folder: str) -> None:
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it, and a JAX user need not have it
    import keras
    import orbax.checkpoint as ocp

    model = keras.models.load_model(file)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, {weight.path.replace("/", "-"): weight.value for weight in model.weights})


def script_to_keras(folder: str, template: str, file: str) -> None:
    sys.modules["tensorflow"] = None
    import keras
    import orbax.checkpoint as ocp

    model, stored = keras.models.load_model(template), ocp.StandardCheckpointer().restore(folder)
    for weight in model.weights:
        node = stored
        for key in weight.path.split("/"):
            node = node[key]
        weight.assign(node)
    model.save(file)


def compare_keras(comparisons: Comparisons) -> None:
    file, out = comparisons.made("keras", [*PEERS, "make", ...]).with_suffix(".keras"), comparisons.out
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync', file, out]
    peers = {
        "bridge": [*BRIDGE, "convert", file, out],
        "load_model and Orbax": [*PEERS, "script_to_orbax", file, out],
        "copy": copy,
    }
    comparisons.compare("1.4 GB, .keras to store", peers)
    store, out = comparisons.made("keras-store", [*BRIDGE, "convert", file, ...]), out.with_suffix(".keras")
    peers = {
        "bridge": [*BRIDGE, "convert", store, out, "--like", file],
        "Orbax and model.save": [*PEERS, "script_to_keras", store, file, out],
        "copy": copy,
    }
    comparisons.compare("1.4 GB, store to .keras", peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the inputs here, and reuse them next time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compare_keras(Comparisons(folder, arguments.runs))


if __name__ == "__main__":
    if len(sys.argv) > 1 and not sys.argv[1].startswith("-"):
        run_named(globals())
    else:
        main()
