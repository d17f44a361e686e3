"""Takes distilgpt2 from Hugging Face through a TF checkpoint and a TF model to a sharded, scanned JAX model.

The file has no model to trace, so the first rules are written by hand. Tracing finds the second.
"""

import argparse
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download

import bridge
from bridge import Rule, Rules

LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = 6, 768, 12, 50257, 1024
PROMPT = np.int32([464, 1578, 1829, 286])  # "The United States of"
SUBLAYERS = {
    "ln_1": (WIDTH,),
    "c_attn": (WIDTH, 3 * WIDTH),
    "attn_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,),
    "c_fc": (WIDTH, 4 * WIDTH),
    "mlp_proj": (4 * WIDTH, WIDTH),
}
TO_TF = Rules(
    [
        Rule("transformer.h.{i}.attn.bias", drop=True),  # the causal mask
        Rule("transformer.h.{i}.{part}.c_proj.{w}", "blocks/{i}/{part}_proj/{w}"),
        Rule("transformer.h.{i}.{part}.c_{name}.{w}", "blocks/{i}/c_{name}/{w}"),
        Rule("transformer.h.{i}.{norm}.{w}", "blocks/{i}/{norm}/{w}"),
        Rule("transformer.{name}.{w}", "{name}/{w}"),
    ]
)


def tf_variables() -> dict[str, Any]:
    def layer(*shape: int, bias: bool = True) -> dict[str, tf.Variable]:
        return {"weight": tf.Variable(tf.zeros(shape))} | ({"bias": tf.Variable(tf.zeros(shape[-1]))} if bias else {})

    return {
        "wte": layer(VOCABULARY, WIDTH, bias=False),
        "wpe": layer(POSITIONS, WIDTH, bias=False),
        "blocks": [{name: layer(*shape) for name, shape in SUBLAYERS.items()} for _ in range(LAYERS)],
        "ln_f": layer(WIDTH),
    }


def tf_logits(model: Mapping[str, Any], tokens: Any) -> tf.Tensor:
    def norm(x: tf.Tensor, p: Mapping[str, tf.Variable]) -> tf.Tensor:
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), p["bias"], p["weight"], 1e-5)

    def dense(x: tf.Tensor, p: Mapping[str, tf.Variable]) -> tf.Tensor:
        return x @ p["weight"] + p["bias"]

    length = tokens.shape[0]
    x = tf.gather(model["wte"]["weight"], tokens) + model["wpe"]["weight"][:length]
    for p in model["blocks"]:
        q, k, v = tf.unstack(tf.reshape(dense(norm(x, p["ln_1"]), p["c_attn"]), (length, 3, HEADS, -1)), axis=1)
        scores = tf.where(np.tri(length, dtype=bool), tf.einsum("qhd,khd->hqk", q, k) / 8, -1e9)
        x += dense(tf.reshape(tf.einsum("hqk,khd->qhd", tf.nn.softmax(scores), v), (length, -1)), p["attn_proj"])
        x += dense(tf.nn.gelu(dense(norm(x, p["ln_2"]), p["c_fc"]), approximate=True), p["mlp_proj"])
    return tf.matmul(norm(x, model["ln_f"]), model["wte"]["weight"], transpose_b=True)


def jax_parameters() -> dict[str, Any]:
    """Blocks are stacked for `scan`, and their kernels split over all devices."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))

    def layer(*shape: int, spec: tuple[str | None, ...] = ()) -> dict[str, jax.Array]:
        weight = jax.numpy.zeros(shape, device=jax.NamedSharding(mesh, jax.P(*spec)))
        return {"weight": weight, "bias": jax.numpy.zeros((LAYERS, shape[-1]) if shape[1:] else shape)}

    specs = {
        "c_attn": (None, None, "model"),
        "c_fc": (None, None, "model"),
        "attn_proj": (None, "model"),
        "mlp_proj": (None, "model"),
    }
    return {
        "wte": {"weight": jax.numpy.zeros((VOCABULARY, WIDTH))},
        "wpe": {"weight": jax.numpy.zeros((POSITIONS, WIDTH))},
        "blocks": {name: layer(LAYERS, *shape, spec=specs.get(name, ())) for name, shape in SUBLAYERS.items()},
        "ln_f": layer(WIDTH),
    }


@jax.jit
def jax_logits(params: Mapping[str, Any], tokens: Any) -> jax.Array:
    def norm(x: jax.Array, p: Mapping[str, jax.Array]) -> jax.Array:
        normalised = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return normalised * p["weight"] + p["bias"]

    def block(x: jax.Array, p: Mapping[str, Any]) -> tuple[jax.Array, None]:
        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ p[name]["weight"] + p[name]["bias"]

        q, k, v = dense("c_attn", norm(x, p["ln_1"])).reshape(len(x), 3, HEADS, -1).swapaxes(0, 1)
        x += dense("attn_proj", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + dense("mlp_proj", jax.nn.gelu(dense("c_fc", norm(x, p["ln_2"])))), None

    embeddings = params["wte"]["weight"]
    x, _ = jax.lax.scan(block, embeddings[tokens] + params["wpe"]["weight"][: len(tokens)], params["blocks"])
    return norm(x, params["ln_f"]) @ embeddings.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", help="distilgpt2's model.safetensors (default: download it)")
    weights = parser.parse_args().weights or hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        print(bridge.convert(weights, f"{folder}/ckpt", to="tf", rules=TO_TF))
        model = tf_variables()
        tf.train.Checkpoint(**model).restore(f"{folder}/ckpt").assert_consumed()
        params = jax_parameters()
        old = bridge.tf.trace(model, PROMPT, call=lambda tokens: tf_logits(model, tokens))
        rules = bridge.suggest(old, like=bridge.jax.trace(params, PROMPT, call=jax_logits))
        params = bridge.jax.load(f"{folder}/ckpt", like=params, rules=rules)
    print(f"{len(rules.rules)} rules; {bridge.check(old, bridge.jax.trace(params, PROMPT, call=jax_logits))}")
    in_tf, in_jax = tf_logits(model, PROMPT).numpy(), np.asarray(jax_logits(params, PROMPT))
    np.testing.assert_allclose(in_jax, in_tf, atol=1e-3)
    stacked = params["blocks"]["c_fc"]["weight"]
    print(f"blocks/c_fc/weight is {stacked.shape}, in shards of {stacked.addressable_shards[0].data.shape}")
    print(f"logits agree to {np.abs(in_tf - in_jax).max():.0e}; the next token is {in_jax[-1].argmax()}")


if __name__ == "__main__":
    main()
