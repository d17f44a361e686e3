"""Twin models that guard their inputs, or that right ports spell in several ways. See twin_models.py."""

import flax.linen as nn
import numpy as np

from tests.migration.twin_models import IDS, MASK, PADDED, K, Mistake, Twins, hidden, jnp, normal, tf

AGES = [18.0, 25.0, 40.0, 65.0]


def tabular(layer, amounts, ages):
    amounts = tf.math.log1p(tf.maximum(tf.where(tf.math.is_nan(amounts), 0.0, amounts), 0))
    x = layer("amounts", K.Dense, 4)(tf.math.l2_normalize(amounts, -1))
    x += layer("ages", K.Embedding, 5, 4)(tf.raw_ops.Bucketize(input=ages, boundaries=AGES))
    return tf.nn.log_softmax(layer("head", K.Dense, 3)(tf.nn.elu(x)))


def tabular_port(mistake, amounts, ages):
    amounts = amounts if mistake == "no imputation" else jnp.nan_to_num(amounts)
    amounts = jnp.log1p(amounts if mistake == "negative amounts" else nn.relu(amounts))
    length = jnp.linalg.norm(amounts, axis=-1, keepdims=True)
    x = nn.Dense(4)(amounts / {"row of zeros": length, "not normalised": 1}.get(mistake, length.clip(1e-6)))
    bounds = np.float32([18, 25, 40, 60] if mistake == "boundary" else AGES)
    x += nn.Embed(5, 4)((ages[:, None] > bounds if mistake == "open boundary" else ages[:, None] >= bounds).sum(1))
    logits = nn.Dense(3)(nn.elu(x, 0.5 if mistake == "alpha" else 1))
    if mistake == "logsumexp":
        return logits - nn.logsumexp(logits, -1, keepdims=True)
    return nn.softmax(logits) if mistake == "probabilities" else nn.log_softmax(logits)


def bags(layer, words, shops):
    kept = tf.cast(words >= 0, tf.float32)[..., None]
    x = tf.reduce_sum(layer("words", K.Embedding, 16, 4)(tf.maximum(words[:, :200], 0)) * kept[:, :200], 1)
    return layer("head", K.Dense, 2)(x + layer("shops", K.Embedding, 7, 4)(shops % 7))


def bags_port(mistake, words, shops):
    words = words if mistake == "not truncated" else words[:, :200]
    kept = {"no mask": words > -2, "mask by equality": words != -1}.get(mistake, words >= 0)
    x = (nn.Embed(16, 4)(words) * kept[..., None]).sum(1)
    return nn.Dense(2)(x + nn.Embed(7, 4)(shops.clip(0, 6) if mistake == "not hashed" else shops % 7))


def sinusoids(length, mistake=""):
    angles = np.arange(length)[:, None] / (1000 if mistake == "sinusoid base" else 10_000) ** (np.arange(4) / 4)
    return np.stack([np.sin(angles), np.cos(angles)], -1 if mistake == "interleaved" else 1).reshape(-1, 8).astype("f4")


def packed(layer, ids, segments):
    x = layer("words", K.Embedding, 16, 8)(ids) + sinusoids(ids.shape[1])
    h = layer("norm", K.LayerNormalization, epsilon=1e-5)(x)
    q, k, v = (tf.reshape(layer(name, K.Dense, 8)(h), (*ids.shape, 2, 4)) for name in "qkv")
    seen = tf.equal(segments[:, None, :, None], segments[:, None, None])
    weights = tf.nn.softmax(tf.where(seen, tf.einsum("bqhd,bkhd->bhqk", q, k) / 2, -1e9))
    x += layer("out", K.Dense, 8)(tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), (*ids.shape, 8)))
    return layer("head", K.Dense, 3)(x)


class Standardised(nn.Module):
    mistake: str

    @nn.compact
    def __call__(self, x):
        variance = x.var(-1, keepdims=True, ddof=int(self.mistake == "unbiased"))
        spread = jnp.sqrt(variance) + 1e-5 if self.mistake == "epsilon outside" else jnp.sqrt(variance + 1e-5)
        scale, shift = (self.param(name, nn.initializers.ones, 8) for name in ("scale", "bias"))
        return (x - x.mean(-1, keepdims=True)) / spread * scale + shift


def packed_port(mistake, ids, segments):
    def heads(x):
        return x.reshape(*ids.shape, 4, 2).mT if mistake == "split" else x.reshape(*ids.shape, 2, 4)

    x = nn.Embed(16, 8)(ids)
    x = x if mistake == "no positions" else x + sinusoids(ids.shape[1], mistake)
    h = x if mistake == "post-norm" else Standardised(mistake)(x)
    q, k, v = (heads(nn.Dense(8)(h)) for _ in "qkv")
    seen = segments[:, None, None] == (1 if mistake == "segments as padding" else segments[:, None, :, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / 2, k)
    weights = nn.softmax(scores, where=seen) if mistake == "where" else nn.softmax(scores - 1e30 * ~seen)
    mixed = jnp.einsum("bhqk,bkhd->bhqd" if mistake == "merge" else "bhqk,bkhd->bqhd", weights, v)
    x = (h if mistake == "skip from the norm" else x) + nn.Dense(8)(mixed.reshape(*ids.shape, 8))
    return nn.Dense(3)(Standardised(mistake)(x) if mistake == "post-norm" else x)


def adapted(layer, x):
    update = layer("up", K.Dense, 6, use_bias=False)(layer("down", K.Dense, 2, use_bias=False)(x))
    x = tf.nn.relu(layer("norm", K.BatchNormalization)(layer("base", K.Dense, 6)(x) + 2 * update))
    return layer("head", K.Dense, 3)(tf.reduce_mean(layer("steps", K.SimpleRNN, 4, return_sequences=True)(x), 1))


def adapted_port(mistake, x):
    down, up = nn.Dense(2, False), nn.Dense(6, False)
    if mistake == "scale first":
        update = up(down(2 * x))
    else:
        update = up(2 * down(x)) if mistake == "scale between" else up(down(x)) * (4 if mistake == "alpha" else 2)
    x, norm = nn.Dense(6)(x) + update, nn.BatchNorm(True, epsilon=1e-3)
    x = norm(nn.relu(x)) if mistake == "relu first" else nn.relu(norm(x))
    start = jnp.full((len(x), 4), float(mistake == "initial state"))
    x = nn.RNN(nn.SimpleCell(4))(x, initial_carry=start, reverse=mistake == "backwards")
    return nn.Dense(3)(x).mean(1) if mistake == "pooled last" else nn.Dense(3)(x.mean(1))


GUARD = "guards against"
MORE_TWINS = {
    "tabular": Twins((np.abs(normal(2, 3)), np.float32([21, 33])), tabular, tabular_port, {
        "not normalised": Mistake("missing: TF has L2 normalisation"),
        "alpha": Mistake("alpha 0.5"),
        "probabilities": Mistake("log softmax in TF and softmax in JAX"),
        "no imputation": hidden("NaN in them"),
        "negative amounts": hidden("the other sign"),
        "row of zeros": hidden(GUARD),
        "boundary": hidden("boundaries"),
        "open boundary": hidden("boundaries"),
    }, spellings=("logsumexp",)),
    "bags": Twins((IDS[:, :4], np.int32([2, 5])), bags, bags_port, {
        "no mask": hidden(f"{PADDED}|other rows"),
        "not hashed": hidden("past the end of a table"),
        "not truncated": hidden("other rows"),
    }, spellings=("mask by equality",)),
    "packed": Twins((IDS, np.ones_like(IDS)), packed, packed_port, {
        "no positions": Mistake("only TF applies .* position encoding"),
        "sinusoid base": Mistake("position encoding.*other values"),
        "interleaved": Mistake("position encoding.*another order"),
        "unbiased": Mistake("unbiased"),
        "post-norm": Mistake("pre-norm and post-norm"),
        "split": Mistake("split into heads"),
        "merge": Mistake("where heads are merged"),
        "skip from the norm": Mistake("skip .* adds another value"),
        "epsilon outside": hidden("to its square root in JAX"),
        "segments as padding": hidden(f"{MASK}|packed"),
    }, spellings=("where",)),
    "adapted": Twins((normal(2, 4, 5),), adapted, adapted_port, {
        "alpha": Mistake("2 in TF and 4 in JAX"),
        "relu first": Mistake("a norm before relu"),
        "initial state": Mistake("initial state"),
        "backwards": Mistake("in reverse"),
    }, spellings=("scale first", "scale between", "pooled last")),
}  # fmt: skip
