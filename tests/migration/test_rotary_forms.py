"""A rotary embedding that turns neighbours pairs with one that turns halves, however either is written."""

import flax.linen as nn
import keras
import numpy as np
import optax
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, drafted, normal
from tests.migration.test_modern_models import assert_crosses, weights

jnp = jax.numpy
WIDTH, HEADS, HEAD = 12, 4, 8
X = normal(2, 5, WIDTH)


def angles(x):
    """For `x` of (batch, time, head, column)."""
    return (np.arange(x.shape[1])[:, None, None] * 0.5 ** np.arange(x.shape[-1] // 2)).astype("f4")


def tables(x):
    return jnp.cos(angles(x)), jnp.sin(angles(x))


def halves(x):
    cos, sin = tables(x)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rolled_halves(x):
    cos, sin = tables(x)
    return x * jnp.tile(cos, 2) + jnp.roll(x, x.shape[-1] // 2, -1) * jnp.concatenate([-sin, sin], -1)


def strided(x):
    cos, sin = tables(x)
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * cos.repeat(2, -1) + turned * sin.repeat(2, -1)


def complex_numbers(x):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = jax.lax.complex(pairs[..., 0], pairs[..., 1]) * jnp.exp(1j * angles(x))
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)


def viewed_as_complex(x):
    return (x.view(jnp.complex64) * jnp.exp(1j * angles(x))).view(jnp.float32)


def scattered(x):
    cos, sin = tables(x)
    turned = jnp.zeros_like(x).at[..., ::2].set(-x[..., 1::2]).at[..., 1::2].set(x[..., ::2])
    return x * cos.repeat(2, -1) + turned * sin.repeat(2, -1)


def gathered(x):
    cos, sin = tables(x)
    columns = np.arange(x.shape[-1])
    return x * cos.repeat(2, -1) + x[..., columns ^ 1] * (columns % 2 * 2 - 1) * sin.repeat(2, -1)


def by_a_matrix(x):
    cos, sin = tables(x)
    swap = np.kron(np.eye(x.shape[-1] // 2), [[0, 1], [-1, 0]]).astype("f4")
    return x * cos.repeat(2, -1) + x @ swap * sin.repeat(2, -1)


def by_small_matrices(x):
    cos, sin = tables(x)
    matrices = jnp.stack([cos, -sin, sin, cos], -1).reshape(*cos.shape, 2, 2)
    return (matrices * x.reshape(*x.shape[:-1], -1, 1, 2)).sum(-1).reshape(x.shape)


def first_half_by(rotary):
    return lambda x: jnp.concatenate([rotary(x[..., : HEAD // 2]), x[..., HEAD // 2 :]], -1)


def shapes(layout, groups):
    """Of the query, key and value kernels."""
    return {
        "apart": {"q": (WIDTH, HEADS * HEAD), "k": (WIDTH, groups * HEAD), "v": (WIDTH, groups * HEAD)},
        "fused": {"qkv": (WIDTH, (HEADS + 2 * groups) * HEAD)},
        "by_group": {"grouped": (WIDTH, (HEADS + 2 * groups) * HEAD)},
        "heads_first": {"queries": (HEADS, WIDTH, HEAD), "kv": (2, groups, WIDTH, HEAD)},
    }[layout]


def parameters(layout="apart", groups=HEADS, has_biases=False, has_norms=False):
    found = shapes(layout, groups)
    if has_biases:
        found |= {f"{name}_bias": shape[-1] for name, shape in found.items()}
    if has_norms:
        found |= {"q_scale": HEAD, "k_scale": HEAD, "q_shift": HEAD, "k_shift": HEAD}
    return jax.tree.map(np.asarray, weights(**found, out=(HEADS * HEAD, WIDTH)))


def projections(p, x):
    def dense(name):
        return x @ (p[name] * p.get(f"{name}_gain", 1)) + p.get(f"{name}_bias", 0)

    if "kv" in p:
        return jnp.einsum("btd,hdk->bthk", x, p["queries"]), *jnp.einsum("btd,chdk->cbthk", x, p["kv"])
    if "q" in p:
        return dense("q"), dense("k"), dense("v")
    fused = dense("qkv" if "qkv" in p else "grouped")
    groups = (fused.shape[-1] // HEAD - HEADS) // 2
    if "qkv" in p:
        return jnp.split(fused, [HEADS * HEAD, (HEADS + groups) * HEAD], -1)
    fused = fused.reshape(*x.shape[:2], groups, -1, HEAD)
    return fused[..., :-2, :], fused[..., -2, :], fused[..., -1, :]


def attention(rotary):
    def call(p, x):
        q, k, v = (part.reshape(*x.shape[:2], -1, HEAD) for part in projections(p, x))
        if "q_scale" in p:
            q = nn.standardize(q) * p["q_scale"] + p["q_shift"]
            k = nn.standardize(k) * p["k_scale"] + p["k_shift"]
        return jax.nn.dot_product_attention(rotary(q), rotary(k), v).reshape(*x.shape[:2], -1) @ p["out"]

    return call


def as_neighbours(kernel, turned=HEAD):
    heads = np.array(kernel).reshape(len(kernel), -1, HEAD)
    first, second = np.split(heads[..., :turned].copy(), 2, -1)
    heads[..., 0:turned:2], heads[..., 1:turned:2] = first, second
    return heads.reshape(kernel.shape)


NEIGHBOURS = [strided, complex_numbers, viewed_as_complex, scattered, gathered, by_a_matrix, by_small_matrices]


@pytest.mark.parametrize("rotary", [*NEIGHBOURS, rolled_halves])
def test_each_spelling_is_known_with_nothing_run(rotary):
    old, new, x = parameters(groups=2), parameters("fused", groups=2), jax.ShapeDtypeStruct(X.shape, X.dtype)
    calls = attention(first_half_by(halves)), attention(first_half_by(rotary))
    rules = bridge.suggest(bridge.jax.trace(old, x, call=calls[0]), like=bridge.jax.trace(new, x, call=calls[1]))
    moved = bridge.open(old, rules=rules)
    q, k = (as_neighbours(old[name], HEAD // 2) if rotary in NEIGHBOURS else old[name] for name in "qk")
    np.testing.assert_array_equal(moved["qkv"].read(), np.concatenate([q, k, old["v"]], -1))


@pytest.mark.parametrize(
    ("ours", "theirs", "is_partial", "options"),
    [
        ("apart", "apart", False, {"has_biases": True, "has_norms": True}),
        ("fused", "fused", True, {"has_biases": True}),
        ("by_group", "apart", True, {"groups": 2, "has_norms": True, "has_biases": True}),
        ("heads_first", "fused", False, {"groups": 1}),
    ],
)
def test_layouts_biases_groups_and_norms(ours, theirs, is_partial, options):
    forms = [first_half_by(rotary) if is_partial else rotary for rotary in (halves, strided)]
    old, new = parameters(ours, **options), parameters(theirs, **options)
    assert_crosses(old, attention(forms[0]), new, attention(forms[1]), X)


def test_queries_and_keys_that_are_turned_together():
    def together(p, x):
        fused = (x @ p["qkv"] + p["qkv_bias"]).reshape(*x.shape[:2], 3 * HEADS, HEAD)
        q, k = jnp.split(halves(fused[:, :, : 2 * HEADS]), 2, 2)
        return jax.nn.dot_product_attention(q, k, fused[:, :, 2 * HEADS :]).reshape(*x.shape[:2], -1) @ p["out"]

    old, new = parameters("fused", has_biases=True), parameters(has_biases=True)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    rules = bridge.suggest(
        bridge.jax.trace(old, x, call=together), like=bridge.jax.trace(new, x, call=attention(strided))
    )
    keys = as_neighbours(np.split(old["qkv_bias"], 3)[1][None])
    np.testing.assert_array_equal(bridge.open(old, rules=rules)["k_bias"].read(), keys[0])


def test_one_position_shows_the_form():
    old, new = parameters(), parameters()
    source = bridge.jax.trace(old, X[:, :1], call=attention(halves))
    rules = bridge.suggest(source, like=bridge.jax.trace(new, X[:, :1], call=attention(strided)), probes=False)
    np.testing.assert_array_equal(bridge.jax.load(source, like=new, rules=rules)["k"], as_neighbours(old["k"]))


def test_a_rotation_that_one_trace_hides_is_a_guess():
    def hidden(x):
        return jax.pure_callback(strided, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    old, new = (bridge.jax.trace(parameters(groups=2), x, call=attention(rotary)) for rotary in (halves, hidden))
    (guess,) = bridge.suggest(old, like=new).assumed
    assert guess.startswith("q = q, k = k: the traces do not show that a rotary embedding pairs")


def test_a_gain_inside_a_kernel_follows_its_columns():
    old = parameters(groups=2) | {"q_gain": normal(HEADS * HEAD)}
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    source, target = (bridge.jax.trace(old, x, call=attention(rotary)) for rotary in (halves, strided))
    moved = bridge.open(old, rules=bridge.suggest(source, like=target))
    np.testing.assert_array_equal(moved["q_gain"].read(), as_neighbours(old["q_gain"][None])[0])


def test_a_weight_that_joins_turned_keys_makes_the_reordering_a_guess():
    def with_learned_keys(rotary):
        def call(p, x):
            q, k, v = (part.reshape(2, 5, -1, HEAD) for part in projections(p, x))
            return jax.nn.dot_product_attention(rotary(q), rotary(k) + p["offset"], v)

        return call

    old, x = parameters(groups=2) | {"offset": normal(HEAD)}, jax.ShapeDtypeStruct(X.shape, X.dtype)
    source, target = (bridge.jax.trace(old, x, call=with_learned_keys(rotary)) for rotary in (halves, strided))
    assert bridge.suggest(source, like=target).assumed[0].startswith("k = k: the traces do not show")


def test_a_rotation_the_other_way_round_is_not_mended():
    old, new = parameters(), parameters()
    backwards = attention(lambda x: strided(x * np.tile([1, -1], HEAD // 2)) * np.tile([1, -1], HEAD // 2))
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        source = bridge.jax.trace(old, X, call=attention(halves))
        bridge.suggest(source, like=bridge.jax.trace(new, X, call=backwards), probes=False)


class ComplexAttention(keras.Model):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = keras.layers.Dense(3 * HEADS * HEAD), keras.layers.Dense(WIDTH, use_bias=False)

    def call(self, x):
        def rotary(part):
            turned = part[..., : HEAD // 2]
            turned = tf.complex(turned[..., ::2], turned[..., 1::2]) * np.exp(1j * angles(turned))
            turned = tf.stack([tf.math.real(turned), tf.math.imag(turned)], -1)
            return tf.concat([tf.reshape(turned, (*part.shape[:3], -1)), part[..., HEAD // 2 :]], -1)

        q, k, v = tf.unstack(tf.reshape(self.qkv(x), (*x.shape[:2], 3, HEADS, HEAD)), axis=2)
        scores = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", rotary(q), rotary(k)) / HEAD**0.5)
        return self.out(tf.reshape(tf.einsum("bhqk,bkhd->bqhd", scores, v), (*x.shape[:2], -1)))


def test_adams_slots_follow(tmp_path):
    model, optimizer, call = ComplexAttention(), keras.optimizers.Adam(0.01), attention(first_half_by(halves))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X) ** 2)
    root, params = {"model": model, "optimizer": optimizer}, parameters(has_biases=True)
    state = {"params": params, "opt_state": optax.adam(0.01).init(params)}
    optimizer.build(model.trainable_variables)
    new = bridge.jax.trace(state, X, call=lambda state, x: call(state["params"], x))
    old = bridge.tf.trace(root, X, call=model)
    rules = drafted(old, new, probes=False)
    before = bridge.jax.load(old, like=state, rules=rules)["params"]
    gradients = jax.jit(jax.grad(lambda params: (call(params, X) ** 2).sum()))(before)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    bridge.tf.save(tmp_path / "tf", root)
    adam = bridge.jax.load(tmp_path / "tf", like=state, rules=rules)["opt_state"][0]
    for name, gradient in gradients.items():
        assert_close(adam.mu[name], 0.1 * np.asarray(gradient))
        assert_close(adam.nu[name], 0.001 * np.asarray(gradient) ** 2)


def test_the_steps_by_hand():
    text = """
    [[rule]]
    from = "qkv"
    steps = [{ split = { axis = 0, parts = 2 } },
             { on = { parts = [0], interleave = { head = 6, axis = 0, spans = [[2, 6]] } } },
             { on = { parts = [1], into = [0, 2], split = { axis = 0, parts = 2 } } },
             { concatenate = { axis = 0, sizes = [3, 6, 3] } }]
    """
    rules, source = bridge.Rules.from_toml(text), {"qkv": np.arange(12).reshape(12, 1)}
    moved = bridge.open(source, rules=rules)
    assert moved["qkv"].read().ravel().tolist() == [6, 7, 8, 0, 1, 2, 4, 3, 5, 9, 10, 11]
    assert bridge.diff(moved, source, rules=rules.inverse()).equal
    for right, wrong, message in [
        ("head = 6", "head = 4", "does not divide into heads of 4"),
        ("[[2, 6]]", "[[2, 5]]", "even length"),
        ("parts = [0]", "parts = [2]", "among 2 parts"),
        ("into = [0, 2],", "", "as many positions in into"),
    ]:
        with pytest.raises(bridge.RuleError, match=message):
            bridge.open(source, rules=bridge.Rules.from_toml(text.replace(right, wrong)))
