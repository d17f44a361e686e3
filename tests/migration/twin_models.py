"""Tiny models in Keras and in Flax, with the mistakes that people make when they port one to the other.

Each port takes the name of one mistake, or none. `mistakes` gives each a pattern for its cause.
"""

from typing import NamedTuple

import flax.linen as nn
import keras
import numpy as np

from tests.frameworks import jax, tf

jnp, K = jax.numpy, keras.layers


class Mistake(NamedTuple):
    cause: str  # what a true explanation says
    is_plain: bool = True  # it shows on the traced input, in float32


def hidden(cause):
    return Mistake(cause, is_plain=False)


class Twins(NamedTuple):
    inputs: tuple
    in_keras: object  # (layer, *inputs), where layer(name, kind, ...) makes a layer once
    in_flax: object  # (mistake, *inputs)
    mistakes: dict
    spellings: tuple = ()  # names that the port takes too, and with which it is still right


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("f4")


IDS = np.int32([[3, 9, 1, 14, 7, 5], [2, 12, 8, 5, 11, 6]])


def perceptron(layer, x):
    x = layer("norm", K.LayerNormalization)(layer("first", K.Dense, 12)(x))
    x = tf.nn.leaky_relu(layer("third", K.Dense, 12)(layer("second", K.Dense, 12, "gelu")(x)) + x, 0.2)
    return layer("head", K.Dense, 3, "softmax")(tf.clip_by_value(layer("fourth", K.Dense, 6)(x), -40, 40))


def perceptron_port(mistake, x):
    norm = nn.RMSNorm if mistake == "rms norm" else nn.LayerNorm
    x = norm(1e-6 if mistake == "epsilon" else 1e-3)(nn.Dense(12)(x))
    h = nn.Dense(12)(x)
    h = nn.silu(h) if mistake == "silu for gelu" else nn.gelu(h, approximate=mistake == "tanh gelu")
    h = nn.Dense(12)(nn.Dropout(0.1, deterministic=mistake != "dropout")(h, rng=jax.random.key(0)))
    x = nn.leaky_relu(h if mistake == "no skip" else h + x, 0.01 if mistake == "slope" else 0.2)
    x = nn.Dense(6)(x)
    x = nn.Dense(3, use_bias=mistake != "no bias")(x if mistake == "no clip" else jnp.clip(x, -40, 40))
    return x if mistake == "no softmax" else nn.softmax(x, 0 if mistake == "softmax axis" else -1)


def residual(layer, x):
    x = layer("stem", K.Conv2D, 4, 3, 2, "same")(x)
    x = layer("pool", K.MaxPool2D, 2, padding="same")(tf.nn.relu6(layer("norm", K.BatchNormalization)(x)))
    x = tf.nn.relu(x + layer("wide", K.Conv2D, 4, 3, padding="same", dilation_rate=2)(x))
    return layer("head", K.Dense, 3)(layer("mean", K.GlobalAveragePooling2D)(x))


def residual_port(mistake, x):
    x = x[..., ::-1] if mistake == "bgr" else x
    x = nn.Conv(4, (3, 3), 2, 1 if mistake == "padding" else "SAME")(x)
    x = nn.BatchNorm(True, epsilon=1e-5 if mistake == "epsilon" else 1e-3)(x)
    x = nn.relu(x) if mistake == "relu for relu6" else nn.relu6(x)
    pool = nn.avg_pool if mistake == "average pool" else nn.max_pool
    x = pool(x, (3, 3) if mistake == "window" else (2, 2), (2, 2), "VALID" if mistake == "valid pool" else "SAME")
    h = nn.Conv(4, (3, 3), kernel_dilation=1 if mistake == "dilation" else 2)(x)
    x = x + nn.relu(h) if mistake == "relu before the sum" else nn.relu(x + h)
    return nn.Dense(3)(x.max((1, 2)) if mistake == "global max" else x.mean((1, 2)))


def mobile(layer, x):
    x = keras.activations.hard_silu(layer("norm", K.GroupNormalization, 2)(layer("expand", K.Conv2D, 8, 1)(x)))
    x = layer("grouped", K.Conv2D, 8, 3, 2, "same", groups=4)(x)
    gate = layer("squeeze", K.Dense, 2, "relu")(tf.reduce_mean(x, (1, 2), keepdims=True))
    return layer("project", K.Conv2D, 3, 1)(x * layer("excite", K.Dense, 8, "hard_sigmoid")(gate))


def mobile_port(mistake, x):
    x = nn.GroupNorm(4 if mistake == "norm groups" else 2, epsilon=1e-3)(nn.Conv(8, (1, 1))(x))
    x = nn.silu(x) if mistake == "soft swish" else nn.hard_swish(x)
    groups, strides = 8 if mistake == "groups" else 4, 1 if mistake == "stride" else 2
    x = nn.Conv(8, (3, 3), strides, feature_group_count=groups)(x)
    gate = x.sum((1, 2), keepdims=True) if mistake == "sum" else x.mean((1, 2), keepdims=True)
    gate = nn.Dense(2)(gate.mean(0, keepdims=True) if mistake == "mixes the batch" else gate)
    gate = nn.Dense(8)(nn.relu(gate))
    gate = jnp.clip(gate / 5 + 0.5, 0, 1) if mistake == "hard sigmoid" else nn.hard_sigmoid(gate)
    return nn.Conv(3, (1, 1))(x * gate)


def unet(layer, x):
    skip = layer("down", K.Conv2D, 4, 3, padding="same", activation="elu")(x)
    x = layer("middle", K.Conv2D, 4, 1)(layer("pool", K.AveragePooling2D, 3, 2, "same")(skip))
    x = tf.concat([tf.image.resize(x, tf.shape(skip)[1:3]), skip], -1)
    return layer("out", K.Conv2D, 2, 3, activation="sigmoid")(tf.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "REFLECT"))


def unet_port(mistake, x):
    skip = (nn.selu if mistake == "selu" else nn.elu)(nn.Conv(4, (3, 3))(x))
    x = nn.avg_pool(skip, (3, 3), (2, 2), "SAME", count_include_pad=mistake == "counts padding")
    x = nn.Conv(4, (1, 1))(x)
    x = jax.image.resize(x, skip.shape, mistake if mistake in ("nearest", "cubic") else "linear")
    x = jnp.concatenate([skip, x] if mistake == "concatenation" else [x, skip], -1)
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "constant" if mistake == "zero padding" else "reflect")
    x = nn.Conv(2, (3, 3), padding="VALID")(x)
    return x if mistake == "no sigmoid" else nn.sigmoid(x)


def encoder(layer, ids, mask):
    x = layer("words", K.Embedding, 16, 8)(ids) * 8**0.5
    x += layer("positions", K.Embedding, 24, 8)(tf.range(tf.shape(ids)[1]))
    attention = layer("attention", K.MultiHeadAttention, 2, 4)
    x = layer("norm", K.LayerNormalization, epsilon=1e-12)(x + attention(x, x, attention_mask=mask[:, None] > 0))
    return {"states": x, "pooled": layer("pooler", K.Dense, 8, "tanh")(x[:, 0])}


def encoder_port(mistake, ids, mask):
    x = nn.Embed(16, 8)(ids) * (1 if mistake == "no embedding scale" else 8**0.5)
    positions = jnp.arange(ids.shape[1]) + (mistake == "positions from 1")
    x += nn.Embed(24, 8)(jnp.minimum(positions, 11) if mistake == "positions clipped" else positions)
    seen = mask[:, None, None] > 0
    seen = {"no mask": seen | True, "causal": seen & jnp.tri(ids.shape[1], dtype=bool)}.get(mistake, seen)
    seen = seen.swapaxes(-1, -2) if mistake == "masks queries" else seen
    h = nn.MultiHeadDotProductAttention(4 if mistake == "heads" else 2)(x, mask=seen)
    x = nn.LayerNorm(1e-6 if mistake == "epsilon" else 1e-12)(x + h)
    pooled = nn.tanh(nn.Dense(8)(x.mean(1) if mistake == "mean for first" else x[:, 0]))
    return {"pooled": pooled} if mistake == "missing output" else {"states": x, "pooled": pooled}


def rotated(join, x, base=10_000, sign=1):
    angles = np.arange(x.shape[1])[:, None, None] * base ** -np.float32([0, 0.5])
    cos, sin = np.cos(angles).astype("f4"), sign * np.sin(angles).astype("f4")
    a, b = x[..., :2], x[..., 2:]
    return join([a * cos - b * sin, b * cos + a * sin], -1)


def decoder(layer, ids):
    x = layer("words", K.Embedding, 16, 8)(ids)
    h = layer("norm", K.RMSNormalization, epsilon=1e-6)(x)
    q, k, v = (
        tf.reshape(layer(name, K.Dense, 4 * heads, use_bias=False)(h), (*ids.shape, heads, 4))
        for name, heads in (("q", 4), ("k", 2), ("v", 2))
    )
    scores = tf.einsum("bqhd,bkhd->bhqk", rotated(tf.concat, q), tf.repeat(rotated(tf.concat, k), 2, 2)) / 2
    seen = tf.linalg.band_part(tf.ones(scores.shape[-2:]), min(47, ids.shape[1]), 0)
    h = tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores - 1e4 * (1 - seen)), tf.repeat(v, 2, 2))
    x += layer("out", K.Dense, 8, use_bias=False)(tf.reshape(h, (*ids.shape, 16)))
    return 30 * tf.tanh(layer("head", K.Dense, 16, use_bias=False)(x) / 30)


def decoder_port(mistake, ids):
    x = nn.Embed(16, 8)(ids)
    h = nn.RMSNorm(1e-5 if mistake == "epsilon" else 1e-6)(x)
    q, k, v = (nn.Dense(4 * heads, False)(h).reshape(*ids.shape, heads, 4) for heads in (4, 2, 2))
    base = 500_000 if mistake == "rotary base" else 10_000
    if mistake != "no rotary":
        q, k = (rotated(jnp.concatenate, y, base, -1 if mistake == "rotary sign" else 1) for y in (q, k))
    k, v = (jnp.tile(y, (2, 1)) if mistake == "tiled key heads" else y.repeat(2, 2) for y in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / {"no scale": 1, "scale by width": 8**0.5}.get(mistake, 2)
    back = jnp.arange(ids.shape[1])[:, None] - jnp.arange(ids.shape[1])
    seen = back < {"no window": 10**6, "window off by one": 49}.get(mistake, 48)
    seen &= (back >= 0) | (mistake == "not causal")
    h = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(jnp.where(seen, scores, -1e30)), v)
    logits = nn.Dense(16, False)(x + nn.Dense(8, False)(h.reshape(*ids.shape, 16)))
    return logits if mistake == "no soft cap" else 30 * jnp.tanh(logits / 30)


def both_ways(name):
    return K.Bidirectional(K.LSTM(4, return_sequences=True), name=name)


def tagger(layer, ids):
    x = layer("lstm", both_ways)(layer("words", K.Embedding, 16, 4)(ids))
    return tf.argmax(layer("head", K.Dense, 2)(x), -1, tf.int32)


def tagger_port(mistake, ids):
    x = nn.Embed(16, 4)(ids % 15 if mistake == "last id wraps" else ids)
    options = {"hard gates": {"gate_fn": nn.hard_sigmoid}, "relu cell": {"activation_fn": nn.relu}}.get(mistake, {})
    forward = nn.RNN(nn.OptimizedLSTMCell(4, **options))(x)
    backward = nn.RNN(nn.OptimizedLSTMCell(4))(x, reverse=mistake != "one way", keep_order=mistake != "not flipped")
    return nn.Dense(2, mistake != "no bias")(jnp.concatenate([forward, backward], -1)).argmax(-1)


def forecaster(layer, x):
    x = layer("conv", K.Conv1D, 4, 3, padding="causal", activation="softplus")(tf.math.log1p(tf.abs(x)))
    x = layer("head", K.Dense, 2)(layer("gru", K.GRU, 4)(x))
    return tf.stack([250_000 + 20_000 * x[:, 0], tf.sigmoid(x[:, 1] - 5)], -1)


def forecaster_port(mistake, x):
    x = jnp.minimum(jnp.abs(x), 500) if mistake == "clipped input" else jnp.abs(x)
    x = nn.Conv(4, (3,), padding="SAME" if mistake == "not causal" else "CAUSAL")(jnp.log1p(x))
    x = nn.RNN(nn.GRUCell(4))(nn.relu(x) if mistake == "relu" else nn.softplus(x))
    x = nn.Dense(2)(x[:, 4 if mistake == "fixed step" else -1])
    price = 250_000 + (20_200 if mistake == "price scale" else 20_000) * x[:, 0]
    return jnp.stack([price, nn.sigmoid(x[:, 1] - (4 if mistake == "rate offset" else 5))], -1)


def recommender(layer, history, features):
    kept = tf.cast(history != 0, tf.float32)[..., None]
    user = tf.reduce_sum(layer("items", K.Embedding, 16, 6)(history) * kept, 1) / tf.maximum(tf.reduce_sum(kept, 1), 1)
    user, item = layer("user", K.Dense, 4)(user), layer("item", K.Dense, 4)(features)
    score = tf.reduce_sum(tf.math.l2_normalize(user, -1) * tf.math.l2_normalize(item, -1), -1) / 0.07
    return score, tf.argmax(user, -1, tf.int32) + 1_000_000


def recommender_port(mistake, history, features):
    kept = (history != {"no mask": -1, "other padding id": 15}.get(mistake, 0))[..., None]
    count = {"divides by the length": history.shape[1], "empty row": kept.sum(1)}.get(mistake, kept.sum(1).clip(1))
    user, item = nn.Dense(4)((nn.Embed(16, 6)(history) * kept).sum(1) / count), nn.Dense(4)(features)
    lengths = [jnp.linalg.norm(x, axis=0 if mistake == "norm axis" else -1, keepdims=True) for x in (user, item)]
    score = (user / lengths[0] * item / lengths[1]).sum(-1) / (0.05 if mistake == "temperature" else 0.07)
    return score, user.argmax(-1) + 1_000_000 + (mistake == "ids off by one")


def experts(layer, x):
    gates = layer("router", K.Dense, 3, "softmax")(x)
    chosen = tf.one_hot(tf.argmax(gates, -1), 3)
    chosen *= tf.cast(tf.cumsum(chosen) <= 20, tf.float32)
    return x + sum(layer(f"expert{n}", K.Dense, 6, "tanh")(x) * (gates * chosen)[:, n, None] for n in range(3))


def experts_port(mistake, x):
    gates = (nn.sigmoid if mistake == "sigmoid router" else nn.softmax)(nn.Dense(3)(x))
    chosen = nn.one_hot(gates.argmax(-1), 3)
    if mistake != "no capacity":
        chosen *= chosen.cumsum(0) <= (32 if mistake == "capacity" else 20)
    weights = {"unweighted": chosen, "dense": gates}.get(mistake, gates * chosen)
    mixed = sum(nn.tanh(nn.Dense(6)(x)) * weights[:, n, None] for n in range(3))
    return mixed if mistake == "no skip" else x + mixed


def vision(layer, x):
    x = tf.reshape(layer("patches", K.Conv2D, 8, 4, 4)(x / 127.5 - 1), (x.shape[0], -1, 8))
    h = layer("norm", K.LayerNormalization, epsilon=1e-6)(x)
    x += 0.5 * layer("attention", K.MultiHeadAttention, 2, 4)(h, h)
    return layer("head", K.Dense, 3)(tf.reduce_mean(x, 1))


def vision_port(mistake, x):
    x = x / (128 if mistake == "pixel scale" else 127.5) - (mistake != "not centred")
    x = nn.Conv(8, (4, 4), 4, "SAME" if mistake == "same patches" else "VALID")(x).reshape(len(x), -1, 8)
    h = nn.LayerNorm(reduction_axes=(1, 2) if mistake == "norm axes" else -1)(x)
    x += (1 if mistake == "no residual scale" else 0.5) * nn.MultiHeadDotProductAttention(2)(h)
    return nn.Dense(3)(x[:, 0] if mistake == "first for mean" else x.mean(1))


def mixed_precision(layer, x):
    half = {"dtype": "mixed_bfloat16"}
    x = layer("norm", K.LayerNormalization, **half)(layer("first", K.Dense, 8, **half)(x))
    x += layer("attention", K.MultiHeadAttention, 1, 8, **half)(x, x)
    return layer("head", K.Dense, 3, **half)(layer("second", K.Dense, 8, "gelu", **half)(x))


def mixed_precision_port(mistake, x):
    half = {"dtype": jnp.bfloat16}
    x = nn.LayerNorm(1e-6 if mistake == "epsilon" else 1e-3, **half)(nn.Dense(8, **half)(x))
    x += nn.MultiHeadDotProductAttention(1, **half)(x) * (0.96875 if mistake == "factor" else 1)
    x = nn.Dense(8, **half)(x)
    x = x * nn.sigmoid(1.702 * x) if mistake == "quick gelu" else nn.gelu(x, approximate=mistake == "tanh gelu")
    return nn.Dense(3, **half)(x) * (1.04 if mistake == "output scale" else 1)


MASK, PADDED = "masks differ", "mask"
FIRST_TWINS = {
    "perceptron": Twins((normal(2, 5),), perceptron, perceptron_port, {
        "epsilon": Mistake("epsilon is 1e-3 in TF and 1e-6 in JAX"),
        "rms norm": Mistake("mean|only TF has norm/beta"),
        "silu for gelu": Mistake(r"GELU in TF and silu"),
        "tanh gelu": Mistake("GELU is exact in TF"),
        "dropout": Mistake("dropout"),
        "no skip": Mistake("only TF adds another value"),
        "slope": Mistake("slope 0.2 in TF and leaky relu with the slope 1e-2 in JAX"),
        "no bias": Mistake("only TF has head/bias"),
        "no softmax": Mistake("missing: TF has softmax"),
        "softmax axis": Mistake("softmax over axis 0 in JAX"),
        "no clip": hidden("TF clips values at -40, 40"),
    }),
    "residual": Twins((normal(1, 16, 16, 3),), residual, residual_port, {
        "bgr": Mistake("another order"),
        "padding": Mistake("padding is"),
        "epsilon": Mistake("epsilon is 1e-3 in TF and 1e-5 in JAX"),
        "average pool": Mistake("max pooling in TF and average pooling in JAX"),
        "window": Mistake("pooling's window"),
        "dilation": Mistake("dilations"),
        "relu before the sum": Mistake("relu"),
        "global max": Mistake("the mean in TF and the maximum in JAX"),
        "relu for relu6": hidden("ReLU6 in TF"),
        "valid pool": hidden("padding"),
    }),
    "mobile": Twins((normal(1, 6, 6, 3),), mobile, mobile_port, {
        "norm groups": Mistake("other groups"),
        "soft swish": Mistake("hard swish in TF and silu"),
        "groups": Mistake("groups is 4 in TF and 8 in JAX"),
        "stride": Mistake("strides"),
        "sum": Mistake("the mean in TF and the sum in JAX"),
        "hard sigmoid": Mistake("slope 0.2 in JAX"),
        "mixes the batch": hidden("batch"),
    }),
    "unet": Twins((normal(1, 6, 6, 2),), unet, unet_port, {
        "selu": Mistake("elu in TF and selu in JAX"),
        "counts padding": Mistake("counts the padding"),
        "nearest": Mistake("resizing"),
        "cubic": Mistake("resizing"),
        "concatenation": Mistake("order of a concatenation"),
        "zero padding": Mistake("padded with"),
        "no sigmoid": Mistake("missing: TF has sigmoid"),
    }),
    "encoder": Twins((IDS, np.ones_like(IDS)), encoder, encoder_port, {
        "no embedding scale": Mistake("TF multiplies by the factor 2.828"),
        "positions from 1": Mistake("other rows"),
        "causal": Mistake(MASK),
        "heads": Mistake("heads is 2 in TF and 4 in JAX"),
        "epsilon": Mistake("epsilon is 1e-12 in TF and 1e-6 in JAX"),
        "mean for first": Mistake("the first position in TF and the mean in JAX"),
        "missing output": Mistake("JAX lacks an output"),
        "no mask": hidden(MASK),
        "masks queries": hidden(MASK),
        "positions clipped": hidden("other rows"),
    }),
    "decoder": Twins((IDS,), decoder, decoder_port, {
        "epsilon": Mistake("epsilon is 1e-6 in TF and 1e-5 in JAX"),
        "rotary base": Mistake("base is 10,000 in TF and 500,000 in JAX"),
        "rotary sign": Mistake("another form"),
        "no rotary": Mistake("only TF applies a rotary"),
        "tiled key heads": Mistake("key heads"),
        "no scale": Mistake("2 times as large in JAX"),
        "scale by width": Mistake("1.41 times as large in TF"),
        "not causal": Mistake(MASK),
        "no soft cap": Mistake("soft cap"),
        "no window": hidden(MASK),
        "window off by one": hidden(MASK),
    }),
    "tagger": Twins((IDS[:, :4],), tagger, tagger_port, {
        "hard gates": Mistake("sigmoid in TF and a hard sigmoid"),
        "relu cell": Mistake("tanh in TF and relu in JAX"),
        "one way": Mistake("reverse"),
        "not flipped": Mistake("reverse|order"),
        "no bias": Mistake("only TF has head/bias"),
        "last id wraps": hidden("other rows"),
    }),
    "forecaster": Twins((normal(2, 5, 2),), forecaster, forecaster_port, {
        "not causal": Mistake("padding is"),
        "relu": Mistake("softplus in TF and relu in JAX"),
        "price scale": Mistake("a factor is"),
        "rate offset": Mistake("shifted by -5 in TF and by -4"),
        "clipped input": hidden("JAX clips values at 500"),
        "fixed step": hidden("position"),
    }),
    "recommender": Twins((IDS, normal(2, 3)), recommender, recommender_port, {
        "norm axis": Mistake("other groups or axes"),
        "temperature": Mistake("a factor is"),
        "ids off by one": Mistake("shift"),
        "no mask": hidden(PADDED),
        "other padding id": hidden(PADDED),
        "divides by the length": hidden(PADDED),
        "empty row": hidden("not finite in JAX"),
    }),
    "experts": Twins((normal(4, 6),), experts, experts_port, {
        "sigmoid router": Mistake("softmax in TF and sigmoid in JAX"),
        "unweighted": Mistake("gate"),
        "dense": Mistake("mask"),
        "no skip": Mistake("only TF adds another value"),
        "no capacity": hidden("capacity"),
        "capacity": hidden("capacity"),
    }),
    "vision": Twins((np.abs(normal(1, 8, 8, 3)) * 80,), vision, vision_port, {
        "pixel scale": Mistake("a factor is"),
        "not centred": Mistake("TF shifts values"),
        "norm axes": Mistake("other groups or axes"),
        "no residual scale": Mistake("TF multiplies by the factor 0.5"),
        "first for mean": Mistake("the mean in TF and the first position in JAX"),
        "same patches": hidden("padding is"),
    }),
    "mixed precision": Twins((normal(2, 3, 4),), mixed_precision, mixed_precision_port, {
        "epsilon": hidden("epsilon is"),
        "factor": hidden("JAX multiplies by the factor 0.9688"),
        "quick gelu": hidden("GELU"),
        "tanh gelu": hidden("GELU is exact in TF"),
        "output scale": hidden("JAX multiplies by the factor 1.039"),
    }),
}  # fmt: skip
