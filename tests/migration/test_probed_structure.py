"""Mistakes that an ordinary input hides by being square, symmetric, short or padded alike."""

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
