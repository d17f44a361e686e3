"""Mistakes that an ordinary input hides by being square, symmetric, short or padded alike."""

import flax.linen as nn
import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.twin_models import normal

jnp = jax.numpy
WEIGHTS = {"w": normal(4, 4) / 2, "table": normal(20, 4), "buckets": normal(9, 4)}
IDS = np.array([[3, 7, 5, 11, 2], [9, 1, 4, 6, 8]], np.int32)
RING = np.array([0, 1, 2, 3, 1, 2, 3, 0], np.int32), np.array([1, 2, 3, 0, 0, 1, 2, 3], np.int32)


def pooled(p, image, is_wrong):
    return (image @ p["w"]).sum((1, 2)) / (image.shape[1] * image.shape[1 if is_wrong else 2])


def resized(p, image, is_wrong):
    return jax.image.resize(image @ p["w"], (len(image), 12, 12, 4), "bilinear", antialias=is_wrong)


def graph(p, nodes, senders, receivers, is_wrong):
    degrees = jax.ops.segment_sum(jnp.ones(len(senders)), senders if is_wrong else receivers, len(nodes))
    return jax.ops.segment_sum((nodes @ p["w"])[senders], receivers, len(nodes)) / (1 + degrees[:, None])


def bucketed(p, ids, is_wrong):
    buckets = jnp.arange(ids.shape[1]) // 2
    return (p["table"][ids] + jnp.take(p["buckets"], buckets if is_wrong else jnp.minimum(buckets, 8), 0)) @ p["w"]


def positioned(p, ids, is_wrong):
    positions = jnp.arange(ids.shape[1]).astype(jnp.bfloat16 if is_wrong else jnp.float32)
    return (p["table"][ids] + jnp.sin(positions)[:, None]).astype(jnp.bfloat16) @ p["w"]


def crossed(p, queries, keys, is_wrong):
    scores = jnp.einsum("bqd,bkd->bqk", p["table"][queries] @ p["w"], p["table"][keys])
    mask = (keys != 0)[:, None] & (is_wrong is False or (queries != 0)[:, None])
    return (jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ p["table"][keys] * (queries != 0)[..., None]).sum(1)


def attended(p, queries, keys, mask, floor=-1e9):
    scores = jnp.einsum("bqd,bkd->bqk", p["table"][queries] @ p["w"], p["table"][keys])
    return jax.nn.softmax(scores + jnp.where(mask, 0, floor)) @ p["table"][keys]


def windowed(p, ids, is_wrong):
    positions = np.arange(ids.shape[1])
    return attended(p, ids, ids, abs(positions - positions[:, None]) < (256 if is_wrong else 512))


def counted(p, ids, is_wrong):
    positions = np.arange(ids.shape[1]).astype(np.uint8 if is_wrong else np.int32)
    return (p["table"][ids] + np.sin(positions.astype(np.float32))[:, None]) @ p["w"]


def weakly_masked(p, ids, is_wrong):
    return attended(p, ids, ids, ids[:, None] != 0, -18 if is_wrong else -1e9)


def cut_keys(p, queries, keys, mask, is_wrong):
    length = queries.shape[1] if is_wrong else None
    return attended(p, queries, keys[:, :length], mask[:, None, :length])


def padded_with_one(p, ids, is_wrong):
    return attended(p, ids, ids, (ids > 1 if is_wrong else ids != 1)[:, None])[:, 0]


def picked(p, ids, is_wrong):
    rows = attended(p, ids, ids, (ids != 0)[:, None] if is_wrong else True)
    return rows[jnp.arange(len(ids)), ids.argmax(1)]


def masked_steps(p, x, is_wrong):
    kept = (x != -1).all(-1) if is_wrong else (x != -1).any(-1)
    return (x @ p["w"] * kept[..., None]).sum(1)


def logarithm(p, x, is_wrong):
    return jnp.log(jnp.maximum(x, 1e-8) if is_wrong else x + 1e-8) @ p["w"]


def timed(p, times, is_wrong):
    return jnp.sin((times.astype(int) if is_wrong else times)[:, None] * np.float32([1, 0.1, 0.01, 0.001])) @ p["w"]


def recurrent(p, ids, is_wrong):
    state = jnp.zeros((len(ids), 4))
    for step in range(ids.shape[1]):
        new = jnp.tanh(state @ p["w"] + p["table"][ids[:, step]])
        is_a_gap = is_wrong & (ids[:, step:] != 0).any(1)
        state = jnp.where(ids[:, step, None] != 0, new, jnp.where(is_a_gap[:, None], 0, state))
    return state


@pytest.mark.parametrize(
    "call, inputs, probe",
    [
        (pooled, [normal(2, 6, 6, 4)], r"(3, 25, 33, 4)"),
        (resized, [normal(2, 6, 6, 4)], r"(3, 25, 33, 4)"),
        (graph, [normal(4, 4), *RING], "shuffled"),
        (bucketed, [IDS], "(3, 523)"),
        (positioned, [IDS], "(3, 523)"),
        (windowed, [IDS], "(3, 523)"),
        (counted, [IDS], "(3, 523)"),
        (weakly_masked, [IDS], "padded at the end, and kernels"),
        (cut_keys, [IDS, IDS[::-1], IDS > 0], "(2, 5) and (2, 9)"),
        (padded_with_one, [IDS + 1], "the ids 0, 2, 3"),
        (picked, [IDS], "padded at the end"),
        (masked_steps, [normal(2, 5, 4)], "-1 in some features"),
        (logarithm, [abs(normal(2, 4)) + 1], "1e-08 times as large"),
        (timed, [np.float32([10, 500])], "not whole numbers"),
        (crossed, [IDS, IDS[::-1]], "one input padded"),
        (recurrent, [IDS], "in the middle"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_probe_shows_it(call, inputs, probe):
    right, wrong = (
        bridge.jax.trace(WEIGHTS, *inputs, call=lambda *arguments, is_wrong=is_wrong: call(*arguments, is_wrong))
        for is_wrong in (False, True)
    )
    assert bridge.check(right, right).ok and bridge.check(right, wrong, probes=False).ok
    found = bridge.check(right, wrong)
    assert not found.ok and probe in str(found).splitlines()[0], found


def test_positions_that_both_frameworks_round_alike_agree():
    table, w = tf.Variable(WEIGHTS["table"]), tf.Variable(WEIGHTS["w"])

    def in_tf(ids):
        positions = tf.cast(tf.cast(tf.range(tf.shape(ids)[1]), tf.bfloat16), tf.float32)
        return (tf.gather(table, ids) + tf.sin(positions)[:, None]) @ w

    old = bridge.tf.trace({"table": table, "w": w}, IDS, call=in_tf)
    for is_rounded in (True, False):
        new = bridge.jax.trace(WEIGHTS, IDS, call=lambda p, ids, is_rounded=is_rounded: positioned(p, ids, is_rounded))
        assert bridge.check(old, new).ok == is_rounded


def drafted(model, module, x, **options):
    new = bridge.jax.trace(module.init(jax.random.key(0), x), x, call=module.apply)
    return bridge.suggest(bridge.tf.trace(model, x), like=new, **options)


def test_the_rows_that_tf_pads_a_dilated_convolution_with_are_no_fault():
    layers = [keras.layers.Conv1D(6, 2, padding="causal", dilation_rate=2, activation="tanh"), keras.layers.Dense(3)]
    port = nn.Sequential([nn.Conv(6, (2,), padding="CAUSAL", kernel_dilation=2), nn.tanh, nn.Dense(3)])
    assert drafted(keras.Sequential([keras.Input((None, 2)), *layers]), port, normal(2, 4, 2)).check.ok


def test_patches_that_are_merged_by_slices_or_by_a_transpose_keep_their_order():
    image = keras.Input((4, 4, 3))
    h = keras.layers.Conv2D(2, 1)(image)
    h = keras.ops.concatenate([h[:, ::2, ::2], h[:, 1::2, ::2], h[:, ::2, 1::2], h[:, 1::2, 1::2]], -1)
    model = keras.Model(image, keras.layers.Dense(5)(keras.layers.LayerNormalization(epsilon=1e-6)(h)))

    def merged(h):
        return h.reshape(-1, 2, 2, 2, 2, 2).transpose(0, 1, 3, 4, 2, 5).reshape(-1, 2, 2, 8)

    port = nn.Sequential([nn.Conv(2, (1, 1)), merged, nn.LayerNorm(), nn.Dense(5)])
    assert drafted(model, port, normal(2, 4, 4, 3), probes=False).check.ok


def test_what_stacked_recurrences_give_at_the_callers_own_padding_is_no_fault():
    ids = keras.Input((None,), dtype="int32")
    mask = keras.ops.not_equal(ids, 0)
    h = keras.layers.LSTM(3, return_sequences=True)(keras.layers.Embedding(20, 4)(ids), mask=mask)
    model = keras.Model(ids, keras.layers.LSTM(2)(h, mask=mask))

    class Port(nn.Module):
        @nn.compact
        def __call__(self, ids):
            lengths = (ids != 0).sum(1)
            h = nn.RNN(nn.LSTMCell(3))(nn.Embed(20, 4)(ids), seq_lengths=lengths)
            return nn.RNN(nn.LSTMCell(2), return_carry=True)(h, seq_lengths=lengths)[0][1]

    padded = IDS * np.int32([[1, 1, 0, 0, 0], [1, 1, 1, 0, 0]])
    assert drafted(model, Port(), padded, probes=False, inputs=[(padded[::-1],)]).check.ok
    with pytest.warns(bridge.BridgeWarning, match="on inputs padded at the start"):
        drafted(model, Port(), IDS)
