"""Whole architectures cross with no question and no rule written by hand."""

import os

import flax.linen as nn
import keras
import numpy as np
import optax
import pytest
import tf_keras
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import dtensor, dvariable, jax, jax_mesh, tf, tf_mesh
from tests.migration.applications import EfficientNetB0, MobileNetV2, ResNet50
from tests.migration.crossing import cross, drafted, normal, randomised, scrambled
from tests.migration.transformers_files import assert_files_fit
from tests.support import ROOT, run_python

jnp = jax.numpy
TOKENS = np.int32([[3, 9, 1, 14, 7], [2, 2, 30, 5, 11]])
TEXT = {"vocab_size": 32, "max_position_embeddings": 32}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TRANSFORMERS = {
    "Bert": TEXT | ENCODER,
    "DistilBert": TEXT | {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 16},
    "GPT2": {"vocab_size": 32, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2, "use_cache": False},
    "T5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "use_cache": False},
    "ViT": ENCODER | {"image_size": 8, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]},
    "Whisper": {
        "vocab_size": 32, "num_mel_bins": 4, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16,
        "max_source_positions": 4, "max_target_positions": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
        "decoder_start_token_id": 1, "use_cache": False,
    },
}  # fmt: skip
INPUT_SHAPES = {"ViT": (2, 3, 8, 8), "ResNet": (2, 3, 32, 32), "Whisper": (2, 4, 8)}


def cross_transformers(name):
    import transformers

    clip = jnp.clip  # its T5 uses a keyword that JAX has renamed
    jnp.clip = lambda x, min=None, max=None, a_min=None, a_max=None: clip(x, a_min or min, a_max or max)
    config = getattr(transformers, f"{name}Config")(**TRANSFORMERS[name])
    model = getattr(transformers, f"TF{name}Model")(config)
    twin = getattr(transformers, f"Flax{name}Model")(config, _do_init=False)
    params = randomised(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), twin.params_shape_tree))
    x = normal(*INPUT_SHAPES[name]) if name in INPUT_SHAPES else TOKENS

    def more(x):
        if name == "Whisper":
            return {"decoder_input_ids": TOKENS[:, :3]}
        return {"decoder_input_ids": x[:, :3]} if name == "T5" else {}

    def in_tf(x):
        return dict(model(x, **more(x)))

    @jax.jit
    def in_jax(params, x):
        return dict(twin(x, params=params, **more(x)))

    in_tf(tf.constant(x))
    rules = cross(model, params, in_jax, x, tf_call=in_tf, probes=name != "Whisper")
    if name in ("GPT2", "T5", "Whisper"):
        assert_files_fit(
            model, params, rules, lambda: in_tf(tf.constant(x)), lambda p: in_jax(p, x), with_shards=name == "GPT2"
        )
    if name == "Whisper":
        return
    tree, named = scrambled(params)
    cross(model, tree, lambda tree, x: in_jax(named(tree), x), x, tf_call=in_tf, probes=False)


@pytest.mark.parametrize("names", ["Bert DistilBert GPT2 Whisper", "T5 ViT ResNet"])
def test_transformers(names):
    """In a process of their own, since that library changes which Keras is TF's."""
    code = f"from {__name__} import cross_transformers; [cross_transformers(name) for name in {names.split()}]"
    run_python("-c", code, cwd=ROOT, env=os.environ | {"TF_USE_LEGACY_KERAS": "1", "HF_HUB_OFFLINE": "1"}, timeout=900)


APPLICATIONS = {"ResNet50": ResNet50, "MobileNetV2": MobileNetV2, "EfficientNetB0": EfficientNetB0}


def application(name, **options):
    return getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10, **options)


def zeros_of(module, x):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_keras_applications(name):
    x, module = normal(2, 32, 32, 3), APPLICATIONS[name](classes=10)

    def logits(tree, x):
        return module.apply(tree, x)

    cross(application(name, classifier_activation=None), zeros_of(module, x), jax.jit(logits), x)


def test_resnet50_in_bfloat16():
    keras.config.set_dtype_policy("bfloat16")
    try:
        model = application("ResNet50")
    finally:
        keras.config.set_dtype_policy("float32")
    x, module = normal(2, 32, 32, 3), ResNet50(classes=10, dtype=jnp.bfloat16)
    old = bridge.tf.trace(model, x)
    new = bridge.jax.trace(zeros_of(module, x), x, call=lambda tree, x: nn.softmax(module.apply(tree, x)))
    assert bridge.check(old, new, rules=drafted(old, new)).ok


WIDTH = 8


class ShardedTransformer(tf.Module):
    def __init__(self, mesh):
        def weight(name, rows, *spec):
            return dtensor.DVariable(dvariable(normal(rows, WIDTH) / 3, mesh, *spec).read_value(), name=name)

        self.table = weight("table", 32, None, "model")
        self.blocks = [{name: weight(f"{name}{n}", WIDTH, None, "model") for name in "qkvo"} for n in range(2)]

    def __call__(self, tokens):
        x = tf.einsum("btv,vd->btd", tf.one_hot(tokens, 32), self.table)
        for block in self.blocks:
            q, k, v = (tf.reshape(tf.einsum("btd,de->bte", x, block[name]), (2, -1, 2, 4)) for name in "qkv")
            weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 2)
            mixed = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), (2, -1, WIDTH))
            x += tf.einsum("btd,de->bte", mixed, block["o"])
        return x


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Dense(WIDTH, use_bias=False)(nn.one_hot(tokens, 32))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2, use_bias=False)(x)
        return x


def test_a_dtensor_transformer_with_adam_continues_in_a_sharded_train_state(tmp_path):
    mesh = tf_mesh(model=2)
    model, optimizer = ShardedTransformer(mesh), tf_keras.dtensor.experimental.optimizers.Adam(0.01, mesh=mesh)
    tokens = dtensor.relayout(tf.constant(TOKENS), dtensor.Layout.replicated(mesh, 2))

    @tf.function
    def tf_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tokens)))
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    def jax_step(state):
        loss, gradients = jax.value_and_grad(lambda p: (state.apply_fn({"params": p}, TOKENS) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=gradients), loss

    def sharding(leaf):
        return jax.NamedSharding(jax_mesh(data=2, model=2), jax.P("model") if np.ndim(leaf) else jax.P())

    def losses_agree(state):
        for _ in range(5):
            state, loss = jax.block_until_ready(jax.jit(jax_step)(state))
            np.testing.assert_allclose(loss, tf_step().numpy(), rtol=2e-3)
        return state

    optimizer.build(model.trainable_variables)
    for _ in range(3):
        tf_step()
    params = Transformer().init(jax.random.key(0), TOKENS)["params"]
    state = TrainState.create(apply_fn=Transformer().apply, params=params, tx=optax.adam(0.01, eps=1e-7))
    state = jax.device_put(state, jax.tree.map(sharding, state))
    root = {"model": model, "optimizer": optimizer}
    old = bridge.tf.trace(root, tokens, call=model)
    new = bridge.jax.trace(state, TOKENS, call=lambda state, x: state.apply_fn({"params": state.params}, x))
    bridge.tf.save(tmp_path / "tf", root)
    state = bridge.jax.load(tmp_path / "tf", like=state, rules=drafted(old, new))
    assert state.step == 3 and state.params["Dense_0"]["kernel"].sharding.spec == jax.P("model")
    state = jax.jit(jax_step)(losses_agree(state))[0]
    bridge.jax.save(tmp_path / "jax", state)
    bridge.tf.restore(tmp_path / "jax", root, rules=drafted(new, old))
    losses_agree(state)
