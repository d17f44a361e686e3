"""The benchmark's work with Keras, on its JAX backend. Imports are in the functions, since they are measured too."""

import sys

from benchmark_timing import run_named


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


if __name__ == "__main__":
    run_named(globals())
