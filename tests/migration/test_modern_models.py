"""Models that are one function, written in ways that share little. The frameworks judge by outputs."""

import warnings

import flax.linen as nn
import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, cross, drafted, normal, random_tree, randomised

jnp = jax.numpy
X = normal(2, 5, 8)


def weights(**shapes):
    return randomised({name: np.ones(shape, "f4") for name, shape in shapes.items()})


def assert_crosses(old, old_call, new, new_call, x=X):
    """Between two JAX functions, there and back. Returns the rules."""
    source, target = bridge.jax.trace(old, x, call=old_call), bridge.jax.trace(new, x, call=new_call)
    rules = drafted(source, target, probes=False)
    moved = bridge.jax.load(source, like=new, rules=rules)
    old_call, new_call = jax.jit(old_call), jax.jit(new_call)
    assert_close(new_call(moved, x), np.asarray(old_call(old, x)))
    back = bridge.jax.load(bridge.jax.trace(moved, x, call=new_call), like=randomised(old), rules=rules.inverse())
    assert_close(old_call(back, x), np.asarray(old_call(old, x)))
    return rules


def failed_draft(old, old_call, new, new_call):
    source = bridge.jax.trace(old, X, call=old_call)
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        rules = bridge.suggest(source, like=bridge.jax.trace(new, X, call=new_call), probes=False)
    return rules, bridge.jax.load(source, like=new, rules=rules.accept())


def test_a_norms_bias_stays_out_of_the_residual_after_it():
    layers, inputs = keras.layers, keras.Input(X.shape[1:])
    h = layers.LayerNormalization(epsilon=1e-6)(layers.Dense(8)(inputs))
    model = keras.Model(inputs, h + layers.Dense(8)(layers.Dense(12, "relu")(h)))

    class PostNorm(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.LayerNorm()(nn.Dense(8)(x))
            return h + nn.Dense(8)(nn.relu(nn.Dense(12)(h)))

    rules = cross(model, PostNorm().init(jax.random.key(0), X), PostNorm().apply, X)
    assert "group" not in rules.to_toml()


def two_layers(between):
    return lambda p, x: between(x @ p["a"] + p["bias"]) @ p["b"]


@pytest.mark.parametrize(
    "function", [nn.hard_sigmoid, lambda x: jnp.clip(0.2 * x + 0.5, 0, 1), lambda x: jnp.tanh(x + 1)]
)
def test_a_wrong_activation_moves_no_bias(function):
    old, new = (weights(a=(8, 8), bias=8, b=(8, 8)) for _ in range(2))
    _, moved = failed_draft(old, two_layers(function), new, two_layers(nn.sigmoid))
    assert np.array_equal(moved["bias"], old["bias"])


def test_a_constant_moves_only_with_evidence():
    old, new = (weights(a=(8, 8), bias=8, b=(8, 8), c=(8, 8)) for _ in range(2))

    def model(constant, last):
        return lambda p, x: last(two_layers(lambda h: jnp.tanh(h + constant))(p, x)) @ p["c"]

    rules, moved = failed_draft(old, model(1, nn.relu), new, model(0, nn.sigmoid))
    assert rules.check.first.source == "c" and np.allclose(moved["bias"], old["bias"] + 1)
    abstract = jax.ShapeDtypeStruct(X.shape, X.dtype)
    traces = [bridge.jax.trace(p, abstract, call=model(n, nn.relu)) for p, n in ((old, 1), (new, 0))]
    assert "1 is added" in bridge.suggest(*traces).assumed[0]


def test_a_rotary_embedding_beside_a_fused_gate():
    angles = np.arange(5)[:, None, None] * np.float32([1, 0.3])
    cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")

    def by_halves(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def rotate_half(x):
        return x * np.tile(cos, 2) + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * np.tile(sin, 2)

    def llama(rotary):
        def block(p, x):
            q, k, v = (part.reshape(2, 5, 2, 4) for part in (x @ p["q"] + p["q_bias"], x @ p["k"], x @ p["v"]))
            x = x + nn.dot_product_attention(rotary(q), rotary(k), v).reshape(x.shape) @ p["o"]
            gate, up = jnp.split(x @ p["gate_up"], 2, -1) if "gate_up" in p else (x @ p["gate"], x @ p["up"])
            return x + (nn.silu(gate) * up) @ p["down"]

        return block

    common = {"q": (8, 8), "q_bias": 8, "k": (8, 8), "v": (8, 8), "o": (8, 8), "down": (12, 8)}
    old, new = weights(**common, gate=(8, 12), up=(8, 12)), weights(**common, gate_up=(8, 24))
    assert_crosses(old, llama(rotate_half), new, llama(by_halves))


def test_attention_with_no_softmax_may_be_grouped_either_way():
    def scores_first(p, x):
        return x @ p["a"] @ (x @ p["b"]).mT @ (x @ p["c"])

    def state_first(p, x):
        return x @ p["d"] @ ((x @ p["e"]).mT @ (x @ p["f"]))

    old, new = (weights(**dict.fromkeys(names, (8, 8))) for names in ("abc", "def"))
    assert_crosses(old, scores_first, new, state_first)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    traces = bridge.jax.trace(old, x, call=scores_first), bridge.jax.trace(new, x, call=state_first)
    assert bridge.suggest(*traces).undecided


TOKENS = normal(24, 8)


def stacked_experts(p, x):
    hidden = nn.silu(jnp.einsum("td,edf->tef", x, p["gate"])) * jnp.einsum("td,edf->tef", x, p["up"])
    chosen = nn.one_hot(jnp.argmax(x @ p["router"], -1), 3)
    return jnp.einsum("te,ted->td", chosen, jnp.einsum("tef,efd->ted", hidden, p["down"])) @ p["head"]


def ragged_experts(p, x):
    expert = jnp.argmax(x @ p["router"], -1)
    order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=3)
    up, gate = jnp.split(jax.lax.ragged_dot(x[order], p["up_gate"], sizes), 2, -1)
    return jax.lax.ragged_dot(nn.silu(gate) * up, p["down"], sizes)[jnp.argsort(order)] @ p["head"]


def picked_experts(p, x):
    expert = jax.lax.top_k(x @ p["router"], 1)[1]
    both = jnp.einsum("td,tkfd->tkf", x, p["gate_up"][expert]) + p["gate_up_bias"][expert]
    hidden = nn.silu(both[..., ::2]) * both[..., 1::2]
    return (jnp.einsum("tkf,tkdf->tkd", hidden, p["down"][expert]) + p["down_bias"][expert]).sum(1) @ p["head"]


def summed_experts(p, x):
    hidden = nn.silu(jnp.einsum("td,edf->tef", x, p["gate"])) * jnp.einsum("td,edf->tef", x, p["up"])
    hidden *= nn.one_hot(jnp.argmax(x @ p["router"], -1), 3)[..., None]
    return jnp.einsum("tef,efd->td", hidden, p["down"]) @ p["head"]


def listed_experts(p, x):
    chosen, total = jnp.argmax(x @ p["router"], -1), 0
    for n in range(3):
        gate, up = (x @ p[f"{name}{n}"] + p.get(f"{name}_bias{n}", 0) for name in ("gate", "up"))
        total += (chosen == n)[:, None] * ((nn.silu(gate) * up) @ p[f"down{n}"] + p.get(f"down_bias{n}", 0))
    return total @ p["head"]


def switched_experts(p, x):
    def expert(n):
        return lambda row: (nn.silu(row @ p[f"gate{n}"]) * (row @ p[f"up{n}"])) @ p[f"down{n}"]

    def routed(row):
        chosen = jnp.argmax(row @ p["router"])
        return sum(jax.lax.cond(chosen == n, expert(n), jnp.zeros_like, row) for n in range(3))

    return jax.vmap(routed)(x) @ p["head"]


def three_of(**shapes):
    return {f"{name}{n}": shape for name, shape in shapes.items() for n in range(3)}


STACKS = {"gate": (3, 8, 6), "up": (3, 8, 6), "down": (3, 6, 8)}
LISTS = three_of(gate=(8, 6), up=(8, 6), down=(6, 8))
EXPERTS = {
    "summed": (summed_experts, STACKS),
    "ragged": (ragged_experts, {"up_gate": (3, 8, 12), "down": (3, 6, 8)}),
    "switched": (switched_experts, LISTS),
    "listed": (listed_experts, LISTS),
    "biased": (listed_experts, LISTS | three_of(gate_bias=6, up_bias=6, down_bias=8)),
    "picked": (
        picked_experts,
        {"gate_up": (3, 12, 8), "gate_up_bias": (3, 12), "down": (3, 8, 6), "down_bias": (3, 8)},
    ),
}


@pytest.mark.parametrize("names", ["switched ragged", "summed ragged", "listed summed", "biased picked"])
def test_experts_however_they_are_computed(names):
    sides = []
    for call, shapes in map(EXPERTS.get, names.split()):
        sides += [weights(**shapes, router=(8, 3), head=(8, 5)), call]
    assert_crosses(*sides, TOKENS)


def test_which_of_two_like_axes_holds_the_experts_is_a_guess_until_it_is_checked():
    old = weights(gate=(3, 8, 3), up=(3, 8, 3), down=(3, 3, 8), router=(8, 3), head=(8, 5))
    new = weights(up_gate=(3, 8, 6), down=(3, 3, 8), router=(8, 3), head=(8, 5))
    assert_crosses(old, summed_experts, new, ragged_experts, TOKENS)
    source = bridge.jax.trace(jax.eval_shape(lambda: old), TOKENS, call=summed_experts)
    rules = bridge.suggest(source, like=bridge.jax.trace(new, TOKENS, call=ragged_experts))
    assert "taken for the experts'" in str(rules.assumed)


def test_a_list_of_experts_that_each_take_their_rows_against_a_stack():
    class Listed(tf.Module):
        def __init__(self):
            self.router, self.head = tf.Variable(normal(8, 3)), tf.Variable(normal(8, 5))
            self.experts = [[tf.Variable(normal(*shape)) for shape in ((8, 6), (8, 6), (6, 8))] for _ in range(3)]

        def __call__(self, x):
            chosen, total = tf.argmax(x @ self.router, -1), tf.zeros_like(x)
            for number, (gate, up, down) in enumerate(self.experts):
                rows = tf.where(chosen == number)
                own = tf.gather_nd(x, rows)
                total = tf.tensor_scatter_nd_add(total, rows, (tf.nn.silu(own @ gate) * (own @ up)) @ down)
            return total @ self.head

    cross(Listed(), weights(**STACKS, router=(8, 3), head=(8, 5)), stacked_experts, TOKENS)


def test_experts_that_the_input_does_not_reach():
    old, new = (weights(**shapes, router=(8, 3), head=(8, 5)) for shapes in (LISTS, STACKS))
    source = bridge.jax.trace(old, TOKENS[:1], call=listed_experts)
    rules = drafted(source, bridge.jax.trace(new, TOKENS[:1], call=stacked_experts), probes=False)
    assert_close(
        jax.jit(stacked_experts)(bridge.jax.load(source, like=new, rules=rules), TOKENS),
        jax.jit(listed_experts)(old, TOKENS),
    )


def test_answers_in_any_order_give_each_expert_its_own_slice():
    old, new = (weights(**shapes, router=(8, 3), head=(8, 5)) for shapes in (LISTS, STACKS))
    x = jax.ShapeDtypeStruct(TOKENS.shape, TOKENS.dtype)
    source, target = bridge.jax.trace(old, x, call=listed_experts), bridge.jax.trace(new, x, call=stacked_experts)
    rules = bridge.suggest(source, like=target, pairs={"gate2": "gate", "gate0": "gate", "gate1": "gate"})
    moved = bridge.open(jax.tree.map(np.asarray, old), rules=rules)
    for name in STACKS:
        np.testing.assert_array_equal(moved[name].read(), [old[f"{name}{n}"] for n in range(3)])


def test_recurrent_layers_on_one_step():
    layers = [keras.layers.GRU(4, return_sequences=True) for _ in range(2)]
    model, x = keras.Sequential([keras.Input((None, 4)), *layers]), normal(2, 6, 4)
    module = nn.Sequential([nn.RNN(nn.GRUCell(4)), nn.RNN(nn.GRUCell(4))])
    tree, source = random_tree(module, x), bridge.tf.trace(model, x[:, :1])
    rules = drafted(source, bridge.jax.trace(tree, x[:, :1], call=module.apply), probes=False)
    assert_close(jax.jit(module.apply)(bridge.jax.load(source, like=tree, rules=rules), x), model(x))


def test_one_kernel_of_concatenated_inputs_against_one_for_each():
    def joined(p, x):
        return jnp.tanh(jnp.concatenate([x[0], x[1], x[0] * x[1]], -1) @ p["all"] + p["bias"]) @ p["out"]

    def apart(p, x):
        return jnp.tanh(x[0] * x[1] @ p["a"] + x[1] @ p["b"] + x[0] @ p["c"] + p["bias"]) @ p["out"]

    common = {"bias": 6, "out": (6, 3)}
    assert_crosses(weights(all=(24, 6), **common), joined, weights(a=(8, 6), b=(8, 6), c=(8, 6), **common), apart)


def test_a_fused_layer_that_is_clipped_before_it_is_cut():
    def attention(p, x):
        parts = [jnp.clip(x @ p[name] + p[f"{name}_bias"], -1, 1) for name in ("qkv", "q", "k", "v") if name in p]
        q, k, v = parts if len(parts) == 3 else jnp.split(parts[0], 3, -1)
        return nn.softmax(q @ k.mT) @ v @ p["o"]

    apart = weights(**dict.fromkeys("qkvo", (8, 8)), q_bias=8, k_bias=8, v_bias=8)
    assert_crosses(weights(qkv=(8, 24), qkv_bias=24, o=(8, 8)), attention, apart, attention)


IDS = np.int32([[1, 12, 2, 7], [3, 0, 6, 4]])


def language_model(p, ids):
    x = jnp.tanh(p["table"][ids] @ p["mix"])
    return (x @ p.get("head", p["table"].T) + p["bias"])[..., :13]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_vocabulary_that_is_padded_on_one_side(is_tied):
    def of_size(size):
        return weights(table=(size, 8), mix=(8, 8), bias=size, **({} if is_tied else {"head": (8, size)}))

    rules = assert_crosses(of_size(13), language_model, of_size(16), language_model, IDS)
    assert "pad = " in rules.to_toml() and "trim = " in rules.inverse().to_toml()


@pytest.mark.parametrize("size", [13, 128])
def test_a_tied_table_that_one_side_multiplies_by_one_hot_rows(size):
    def one_hot_model(p, ids):
        return (jnp.tanh(nn.one_hot(ids, size) @ p["table"] @ p["mix"]) @ p["table"].T + p["bias"])[..., :13]

    old, new = (weights(table=(rows, 8), mix=(8, 8), bias=rows) for rows in (13, size))
    assert_crosses(old, language_model, new, one_hot_model, IDS)


def test_rows_that_may_be_tokens_are_not_dropped_unasked():
    def encoder(p, ids):
        return p["table"][ids] @ p["mix"]

    old, new = (bridge.jax.trace(weights(table=(n, 8), mix=(8, 8)), IDS, call=encoder) for n in (16, 13))
    rules = bridge.suggest(old, like=new)
    assert rules.check.ok and "is padding, and is left out" in rules.assumed[0]


def test_a_head_of_another_size_is_no_padding():
    old, new = (weights(a=(8, 8), bias=8, b=(8, n)) for n in (10, 12))
    with warnings.catch_warnings(action="ignore"):
        rules = bridge.suggest(*(bridge.jax.trace(p, X, call=two_layers(nn.relu)) for p in (old, new)))
    assert "pad = " not in rules.to_toml()


def test_a_kernel_behind_a_tile_and_the_newer_remat():
    def tiled(p, x):
        return jnp.einsum("bti,boi->bto", x, jnp.tile(p["kernel"], (2, 1, 1)))

    jax.config.update("jax_remat3", True)
    try:
        assert_crosses(weights(w=(8, 8)), lambda p, x: x @ p["w"], weights(kernel=(8, 8)), jax.checkpoint(tiled))
    finally:
        jax.config.update("jax_remat3", False)
