"""What tools/benchmark/run.py times of tracing, pairing and rules: `python benchmark_layers.py NAME ARGS`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmark_timing import run_named, timed


def resnet50(who: str) -> None:
    """Both models are built first, and neither has run."""
    import jax
    import keras
    import numpy as np

    import bridge.jax
    import bridge.tf

    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.migration.applications import ResNet50

    x = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    model, module = keras.applications.ResNet50(weights=None, classifier_activation=None), ResNet50()
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    tree = jax.tree.map(lambda leaf: jax.device_put(np.ones(leaf.shape, leaf.dtype)), shapes)

    def migrate() -> None:
        rules = bridge.suggest(bridge.tf.trace(model, x), like=bridge.jax.trace(tree, x, call=module.apply))
        assert rules.check.ok and not rules.undecided

    apply = jax.jit(module.apply) if who == "jitted" else module.apply
    timed(migrate if who == "bridge" else lambda: (model(x).numpy(), apply(tree, x)))


def whisper(who: str) -> None:
    """transformers' two models at the size of whisper-tiny, on 30 s of sound. The whole process is measured."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import jax
    import numpy as np
    import tensorflow as tf
    import transformers

    import bridge.jax
    import bridge.tf

    random = np.random.default_rng(0)
    inputs = random.standard_normal((1, 80, 3000), np.float32), np.int32([[50258, 50259, 50359, 50363]])
    config = transformers.WhisperConfig(use_cache=False)  # its defaults are whisper-tiny's
    model = transformers.TFWhisperForConditionalGeneration(config)
    model.build_in_name_scope()
    twin = transformers.FlaxWhisperForConditionalGeneration(config, _do_init=False)
    params = jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, 0.01, leaf.dtype)), twin.params_shape_tree)

    def in_tf(sound: Any, ids: Any) -> Any:
        return model(input_features=sound, decoder_input_ids=ids).logits

    def in_jax(params: Any, sound: Any, ids: Any) -> Any:
        return twin(sound, ids, params=params).logits

    if who == "bridge":
        old = bridge.tf.trace(model, *inputs, call=in_tf)
        rules = bridge.suggest(old, like=bridge.jax.trace(params, *inputs, call=in_jax))
        assert rules.check.ok and not rules.undecided, rules.check
    else:
        in_tf(*map(tf.constant, inputs)).numpy()
        in_jax(params, *inputs).block_until_ready()


def pair(how: str, count: str) -> None:
    """A residual chain of gated pairs of dense layers, all of one shape, so that every pair is a tie."""
    import jax
    import numpy as np
    import tensorflow as tf

    import bridge.jax
    import bridge.tf

    x, blocks = np.random.default_rng(0).standard_normal((2, 8), np.float32), range(int(count) // 2)
    shapes = {"kernel": (8, 8), "bias": (8,)}

    def layers(name: str, make: Callable[[Any], Any]) -> dict[str, Any]:
        layer = {weight: np.zeros(shape, np.float32) for weight, shape in shapes.items()}
        return {f"{name}{n}": {part: jax.tree.map(make, layer) for part in ("gate", "value")} for n in blocks}

    def chain(ops: Any, sigmoid: Any, weights: dict[str, Any], name: str, x: Any) -> Any:
        for n in blocks:
            gate, value = (
                x @ layer["kernel"] + layer["bias"] for layer in map(weights[f"{name}{n}"].get, ("gate", "value"))
            )
            x = ops.tanh(x / 2 + sigmoid(gate) * value)  # halved, or 5,000 roundings of tanh would add up
        return x

    old, new = layers("block_", tf.Variable), layers("Block", np.asarray)
    if how != "names":
        root = old
        old = bridge.tf.trace(root, x, call=lambda x: chain(tf, tf.sigmoid, root, "block_", x))
        like = jax.eval_shape(lambda: new) if how == "abstract" else new
        new = bridge.jax.trace(like, x, call=lambda tree, x: chain(jax.numpy, jax.nn.sigmoid, tree, "Block", x))

    def draft() -> None:
        rules = bridge.suggest(old, like=new, probes=how == "probed")
        assert not rules.undecided and (how in ("abstract", "names") or rules.check.ok)

    timed(draft)


def patterns(option: str, count: str) -> None:
    """One pattern for each layer."""
    import numpy as np

    import bridge

    layers, layer = range(int(count)), {"kernel": np.ones((4, 3)), "bias": np.ones(3)}
    checkpoint = bridge.open({"model": {f"dense_{n}": layer for n in layers}})
    options: dict[str, Callable[[], dict[str, Any]]] = {
        "rules": lambda: {"rules": bridge.Rules([bridge.Rule(f"model/dense_{n}/{{p}}", f"{n}/{{p}}") for n in layers])},
        "exclude": lambda: {"exclude": [f"*/dense_{n}/bias" for n in layers]},
        "source_only": lambda: {"rules": bridge.Rules(source_only=[f"{{root}}/dense_{n}/bias" for n in layers])},
    }
    timed(lambda: bridge.open(checkpoint, **options[option]()), 256 << 20)


if __name__ == "__main__":
    run_named(globals())
