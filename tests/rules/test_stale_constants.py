"""A template's constants that were worked out from its old weights, which its graph still reads."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.python.ops import control_flow_util

import bridge
from tests.formats.test_unlisted_state import served

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def weights():
    return {"w": normal(6, 12), "b": normal(12), "v": normal(12, 3)}


X, ITEMS, MEASURED = normal(5, 6), normal(40, 6), normal(12)
STEPS = np.arange(12, dtype="f4")
ANGLES = np.arange(5, dtype="f4")[:, None] * 100 ** (-STEPS / 12)


def hidden(p, x):
    return x @ p["w"] + p["b"]


def at_the_end(p, x):
    return hidden(p, x) @ p["v"]


def lengths(matrix, axis):
    return (matrix**2).sum(axis) ** 0.5


def looked_up(table, x):
    if tf.is_tensor(x):
        return tf.gather(table, tf.argmax(x, -1))
    return jnp.asarray(table)[x.argmax(-1)]


def taken(array, ids, axis=-1):
    ids = np.int32(ids)
    return tf.gather(array, ids, axis=axis) if tf.is_tensor(array) else jnp.take(array, ids, axis)


def library(x):
    return tf.nn if tf.is_tensor(x) else jax.nn


def as_floats(x):
    return tf.cast(x, "float32") if tf.is_tensor(x) else x.astype("float32")


def best(x):
    return tf.argmax(x, -1, "int32") if tf.is_tensor(x) else x.argmax(-1)


def in_heads(h, mask):
    reshape = tf.reshape if tf.is_tensor(h) else jnp.reshape
    return reshape(reshape(h, (5, 4, 3)) * mask[:, None], (5, 12))


def rows_at(table, ids):
    return tf.gather(table, ids) if tf.is_tensor(ids) else jnp.asarray(table)[ids]


def repeated(step, x):
    if tf.is_tensor(x):
        return tf.while_loop(lambda at, x: at < 2, lambda at, x: (at + 1, step(x)), (0, x))[1]
    return jax.lax.fori_loop(0, 2, lambda at, x: step(x), x)


def strongest(p, count):
    return np.sort(np.argsort(-np.asarray(lengths(p["w"], 0)))[:count])


def shuffled(ids):
    return lambda p, x: taken(hidden(p, x), ids) @ taken(p["v"], np.arange(np.size(ids)) % 12, 0)


def activated(name, **options):
    return lambda p, x: getattr(library(x), name)(hidden(p, x), **options) @ p["v"]


# How each constant is made, and how the model uses it.
STALE = {
    "index": (lambda p: at_the_end(p, ITEMS).T, lambda p, c, x: at_the_end(p, x) @ c),
    "whitening": (
        lambda p: np.linalg.cholesky(np.cov(np.tanh(hidden(p, ITEMS)).T)),
        lambda p, c, x: hidden(p, x) @ c @ p["v"],
    ),
    "rounded rows": (lambda p: hidden(p, ITEMS[:5]).round(2), lambda p, c, x: (hidden(p, x) - c) @ p["v"]),
    "rows on a grid": (lambda p: hidden(p, ITEMS[:5]).round(), lambda p, c, x: (hidden(p, x) - c) @ p["v"]),
    "repeated row": (lambda p: np.tile(hidden(p, ITEMS[0]), (5, 1)), lambda p, c, x: (hidden(p, x) - c) @ p["v"]),
    "folded standardization": (
        lambda p: [1 / at_the_end(p, ITEMS).std(0), -at_the_end(p, ITEMS).mean(0) / at_the_end(p, ITEMS).std(0)],
        lambda p, c, x: at_the_end(p, x) * c[0] + c[1],
    ),
    "powers of two": (
        lambda p: 2 ** np.ceil(np.log2(abs(p["w"][0]))),
        lambda p, c, x: at_the_end({**p, "w": p["w"] / c}, x),
    ),
    "centroid": (lambda p: hidden(p, ITEMS).mean(0), lambda p, c, x: (hidden(p, x) - c) ** 2 @ p["v"]),
    "centroid of three": (lambda p: at_the_end(p, ITEMS).mean(0), lambda p, c, x: at_the_end(p, x) - c),
    "column norms": (lambda p: lengths(p["w"], 0), lambda p, c, x: (x @ p["w"] / c + p["b"]) @ p["v"]),
    "row norms": (lambda p: lengths(p["w"], 1)[:, None], lambda p, c, x: hidden({**p, "w": p["w"] / c}, x) @ p["v"]),
    "norm of each id": (
        lambda p: lengths(p["w"], 1),
        lambda p, c, x: (looked_up(p["w"], x) / looked_up(c, x)[:, None] + p["b"]) @ p["v"],
    ),
    "prototypes": (
        lambda p: hidden(p, ITEMS[:7]).T,
        lambda p, c, x: (hidden(p, x) @ c)[:, :1] * hidden(p, x) @ p["v"],
    ),
    "pruning mask": (lambda p: (abs(p["w"]) > 0.5) * 1.0, lambda p, c, x: at_the_end({**p, "w": p["w"] * c}, x)),
    "mask of channels": (lambda p: (lengths(p["w"], 0) > 2.3) * 1.0, lambda p, c, x: hidden(p, x) * c @ p["v"]),
    "signs": (lambda p: p["w"] / abs(p["w"]), lambda p, c, x: (x @ c + hidden(p, x)) @ p["v"]),
    "one norm": (lambda p: lengths(p["w"], None), lambda p, c, x: at_the_end({**p, "w": p["w"] / c}, x)),
    "one norm on results": (lambda p: lengths(p["w"], None), lambda p, c, x: (x @ p["w"] / c + p["b"]) @ p["v"]),
    "one norm in a loop": (
        lambda p: lengths(p["w"], None),
        lambda p, c, x: repeated(lambda h: h / c + p["b"], x @ p["w"]) @ p["v"],
    ),
    "temperature": (lambda p: at_the_end(p, ITEMS).std(), lambda p, c, x: library(x).softmax(at_the_end(p, x) / c)),
    "threshold": (lambda p: at_the_end(p, ITEMS).mean(), lambda p, c, x: as_floats(at_the_end(p, x) > c)),
    "large threshold": (
        lambda p: (at_the_end(p, ITEMS) ** 4).mean(),
        lambda p, c, x: as_floats(at_the_end(p, x) ** 4 > c),
    ),
    "kept channels": (lambda p: strongest(p, 6), lambda p, c, x: taken(hidden(p, x), c) @ taken(p["v"], c, 0)),
    "kept rows": (lambda p: strongest(p, 6), lambda p, c, x: x @ taken(p["v"], c, 0) + at_the_end(p, x)),
    "two kept channels": (lambda p: [2, 9], lambda p, c, x: taken(hidden(p, x), c) @ p["v"][:2]),
    "kept channels in a loop": (
        lambda p: np.argsort(p["b"]),
        lambda p, c, x: repeated(lambda h: taken(h, c) + p["b"], x @ p["w"]) @ p["v"],
    ),
    "codes of shared weights": (
        lambda p: abs(p["w"][..., None] - p["b"]).argmin(-1),
        lambda p, c, x: (x @ taken(p["b"], c) + hidden(p, x)) @ p["v"],
    ),
    "mask of heads": (lambda p: [1, 0, 0, 1], lambda p, c, x: in_heads(hidden(p, x), c) @ p["v"]),
    "rounded thresholds": (
        lambda p: hidden(p, ITEMS).mean(0).round(2),
        lambda p, c, x: as_floats(hidden(p, x) > c) @ p["v"],
    ),
    "neighbours of each id": (
        lambda p: np.argsort(p["w"])[:, :3],
        lambda p, c, x: rows_at(p["b"], looked_up(np.int32(c), x)) * at_the_end(p, x),
    ),
    "cluster of each result": (
        lambda p: np.argsort(p["b"]),
        lambda p, c, x: rows_at(p["v"], looked_up(np.int32(c), hidden(p, x))),
    ),
    "items of the best cluster": (
        lambda p: p["v"].argmax(1),
        lambda p, c, x: hidden(p, x) * as_floats(best(at_the_end(p, x))[:, None] == np.int32(c)),
    ),
    "one-hot clusters": (
        lambda p: p["v"].argmax(1),
        lambda p, c, x: hidden(p, x) @ (tf if tf.is_tensor(x) else jax.nn).one_hot(np.int32(c), 3) + at_the_end(p, x),
    ),
}
WRITTEN_DOWN = {
    "statistics of the inputs": lambda p, x: at_the_end(p, (x - ITEMS.mean(0)) / ITEMS.std(0)),
    "typed numbers": lambda p, x: at_the_end(p, x) * np.float32([0.1, 0.25, 1.337]),
    "ninths": lambda p, x: at_the_end(p, x) * np.float32([1 / 9, 1 / 3, 1 / 7]),
    "centres of bins": lambda p, x: hidden(p, x) * np.linspace(-1, 1, 12, dtype="f4") @ p["v"],
    "decays": lambda p, x: hidden(p, x) * 0.93**STEPS @ p["v"],
    "window": lambda p, x: hidden(p, x) * np.hamming(12).astype("f4") @ p["v"],
    "rotary tables": lambda p, x: (hidden(p, x) * np.cos(ANGLES) + hidden(p, -x) * np.sin(ANGLES)) @ p["v"],
    "triangle": lambda p, x: at_the_end({**p, "w": p["w"] * np.tri(6, 12, dtype="f4")}, x),
    "band": lambda p, x: at_the_end({**p, "w": p["w"] * np.eye(6, 12, 2, dtype="f4")}, x),
    "every other channel": lambda p, x: hidden(p, x) * (STEPS % 2) @ p["v"],
    "banned classes": lambda p, x: (hidden(p, x) + np.float32(MEASURED > 0) * -100) @ p["v"],
    "learned queries": lambda p, x: at_the_end(p, x) * (0.044715 * (p["w"] @ p["v"])[0]),
    "ratio on a weight": lambda p, x: at_the_end({**p, "w": p["w"] * (7 / 3)}, x),
    "typed temperature": lambda p, x: at_the_end(p, x) / 0.07 / 12**0.5,
    "exact gelu": activated("gelu", approximate=False),
    "gelu by tanh": activated("gelu", approximate=True),
    "selu": activated("selu"),
    "gelu in a loop": lambda p, x: repeated(lambda h: library(h).gelu(h + p["b"], False), x @ p["w"]) @ p["v"],
    "log density": lambda p, x: -0.5 * (at_the_end(p, x) ** 2 + np.log(2 * np.pi).item()) / np.log(10).item(),
    "one statistic of the inputs": lambda p, x: at_the_end(p, x / ITEMS.std()),
    "columns of the inputs": lambda p, x: at_the_end(p, taken(x, [4, 0, 5, 1, 1, 3])),
    "label of each class": lambda p, x: as_floats(looked_up(np.int32([17, 4, 9]), at_the_end(p, x))),
    "channel shuffle": shuffled(np.arange(12).reshape(3, 4).T.ravel()),
    "mirrored edge": shuffled(np.pad(np.arange(12), 2, "reflect")),
    "pairs of features": shuffled(np.flatnonzero(np.tri(3))),
    "gain of a weight": lambda p, x: at_the_end({**p, "w": p["w"] * (2 / 27) ** 0.5 * 2 * np.pi}, x),
}


def exported(path, values, function, exporter, table=None):
    root = tf.Module()
    root.table = table
    for name, value in values.items():
        setattr(root, name, tf.Variable(value))
    call = jax2tf.convert(function, with_gradient=False) if exporter == "jax2tf" else function
    root.serve = tf.function(
        lambda x: call({name: getattr(root, name) for name in values}, x),
        input_signature=[tf.TensorSpec(X.shape)],
        autograph=False,
    )
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(path), root.serve, options)
    return path


def stale(path, case, exporter):
    """The template, its constant, and a port that works that out from whatever weights it has."""
    make, use = STALE[case]
    constant = np.float32(make(old := weights()))
    template = exported(path, old, lambda p, x: use(p, constant, x), exporter)
    return template, constant, lambda p, x: use(p, make(p), x)


def waivers(refusal):
    return re.findall("exclude='(.*?)'", str(refusal.value))


def assert_serves(path, expected):
    np.testing.assert_allclose(served(path, tf.constant(X)), np.ravel(expected), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", STALE)
def test_one_that_the_weights_may_have_made_is_refused_until_it_is_waived(case, exporter, tmp_path):
    template, constant, _ = stale(tmp_path / "old", case, exporter)
    new = weights()
    with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
        bridge.jax.save(tmp_path / "new", new, like=template, partial=True)
    assert not (tmp_path / "new").exists()
    bridge.jax.save(tmp_path / "new", new, like=template, exclude=waivers(refusal))
    assert_serves(tmp_path / "new", STALE[case][1](new, constant, X))
    bridge.convert(tmp_path / "new", tmp_path / "again", like=template)
    assert_serves(tmp_path / "again", STALE[case][1](new, constant, X))


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", WRITTEN_DOWN)
def test_one_that_no_weight_made_needs_no_waiver(case, exporter, tmp_path):
    template, new = exported(tmp_path / "old", weights(), WRITTEN_DOWN[case], exporter), weights()
    bridge.jax.save(tmp_path / "new", new, like=template)
    assert_serves(tmp_path / "new", WRITTEN_DOWN[case](new, X))


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", ["index", "centroid", "pruning mask", "codes of shared weights"])
def test_a_copy_that_a_tree_carried_through_training_shows_nothing(case, exporter, tmp_path):
    template, constant, _ = stale(tmp_path / "old", case, exporter)
    tree, new = bridge.jax.load(template), weights()
    bridge.jax.save(tmp_path / "untrained", tree, like=template)
    assert_serves(tmp_path / "untrained", STALE[case][1](tree, constant, X))
    with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
        bridge.jax.save(tmp_path / "new", tree | new, like=template)
    bridge.jax.save(tmp_path / "new", tree | new, like=template, exclude=waivers(refusal))
    assert_serves(tmp_path / "new", STALE[case][1](new, constant, X))
    changed = jax.tree.map(lambda leaf: leaf + 1, tree)
    with pytest.raises(bridge.MismatchError, match="has another constant"):
        bridge.jax.save(tmp_path / "changed", changed, like=template, exclude=waivers(refusal))


@pytest.mark.parametrize("case", ["centroid", "threshold", "kept channels"])
def test_nor_does_the_model_that_some_variables_were_loaded_from(case, tmp_path):
    template, *_ = stale(tmp_path / "old", case, "tf")
    variables = bridge.tf.load(template)
    bridge.tf.save(tmp_path / "untrained", variables, like=template)
    variables["w"].assign(weights()["w"])
    bridge.tf.save(tmp_path / "store", variables)
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.tf.save(tmp_path / "new", variables, like=template)
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.convert(tmp_path / "store", tmp_path / "new", like=template)


@pytest.mark.parametrize("case", ["centroid", "pruning mask", "one norm", "threshold", "kept channels"])
def test_a_loaded_model_refuses_one_too(case, tmp_path):
    loaded = tf.saved_model.load(str(stale(tmp_path / "old", case, "tf")[0]))
    before = loaded.w.numpy()
    bridge.jax.save(tmp_path / "new", weights())
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.tf.restore(tmp_path / "new", loaded)
    np.testing.assert_array_equal(loaded.w, before)


@pytest.mark.filterwarnings("ignore:the drafted rules fail")
@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", ["index", "centroid", "pruning mask", "one norm", "temperature"])
def test_no_rules_vouch_for_one_since_the_port_may_have_made_its_own(case, exporter, tmp_path):
    template, constant, working_it_out = stale(tmp_path / "old", case, exporter)
    old, new = bridge.jax.load(template, like=weights()), weights()

    def having_it(p, x):
        return STALE[case][1](p, constant, x)

    graph, port = bridge.tf.trace(template, X), bridge.jax.trace(old, X, call=having_it)
    assert not bridge.suggest(graph, like=bridge.jax.trace(old, X, call=working_it_out)).check.ok
    backwards = [bridge.suggest(template, like=old).accept(), bridge.suggest(graph, like=port)]
    for number, rules in enumerate([bridge.suggest(port, like=graph), *(rules.inverse() for rules in backwards)]):
        with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
            bridge.jax.save(tmp_path / "refused", new, like=template, rules=rules)
        bridge.jax.save(tmp_path / str(number), new, like=template, rules=rules, exclude=waivers(refusal))
        assert_serves(tmp_path / str(number), having_it(new, X))


def in_a_conditional_of_tf1(path, old, index):
    v1 = tf.compat.v1
    with mock.patch.object(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False), tf.Graph().as_default():
        x = v1.placeholder("float32", X.shape)
        p = {name: v1.get_variable(name, initializer=value) for name, value in old.items()}
        y = tf.cond(tf.size(x) > 0, lambda: at_the_end(p, x) @ index, lambda: tf.zeros((5, 40)))
        assert y.op.type == "Merge"
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y})


def in_a_conditional_of_jax(path, old, index):
    def guarded(p, x):
        return jax.lax.cond(jnp.isfinite(x).all(), lambda: at_the_end(p, x) @ index, lambda: jnp.zeros((5, 40)))

    exported(path, old, guarded, "jax2tf")


def in_attributes(path, old, index):
    bounds = float(old["w"].min()), float(old["w"].max())
    quantized = tf.quantization.fake_quant_with_min_max_args
    exported(path, old, lambda p, x: at_the_end({**p, "w": quantized(p["w"], *bounds)}, x), "tf")


def in_boundaries(path, old, index):
    boundaries = np.quantile(index, [0.2, 0.4, 0.6, 0.8]).tolist()
    exported(path, old, lambda p, x: tf.raw_ops.Bucketize(input=at_the_end(p, x), boundaries=boundaries), "tf")


def in_a_calibration(path, old, index):
    exported(path, old, lambda p, x: tf.sigmoid(at_the_end(p, x) * index.std(1) + index.mean(1)), "tf")


def in_bytes(path, old, index):
    exported(path, old, lambda p, x: at_the_end(p, x) @ (jnp.asarray(np.int8(index * 3)).astype("f4") / 3), "jax2tf")


def behind_many_numbers(path, old, index):
    def scored(p, x):
        codes = jnp.sign(np.sign(index))
        for number in range(9):
            codes *= 1.5 + number
        return at_the_end(p, x) @ codes

    exported(path, old, scored, "jax2tf")


def in_a_sparse_pattern(path, old, index):
    kept = np.argwhere(abs(old["v"]) > 0.5)

    def sparse(p, x):
        return tf.sparse.sparse_dense_matmul(hidden(p, x), tf.SparseTensor(kept, tf.gather_nd(p["v"], kept), (12, 3)))

    exported(path, old, sparse, "tf")


def in_a_table(path, old, index):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.range(40), index[0]), 0.0)
    exported(path, old, lambda p, x: at_the_end(p, x) > table.lookup(best(x))[:, None], "tf", table)


def in_sixteen_bits(path, old, index):
    exported(path, old, lambda p, x: at_the_end(p, x)[..., None] - tf.cast(np.int16(index * 99), "float32"), "tf")


def in_ragged_lists(path, old, index):
    lists = [np.flatnonzero(old["v"].argmax(1) == cluster).tolist() for cluster in range(3)]
    exported(path, old, lambda p, x: tf.gather(tf.ragged.constant(lists), best(at_the_end(p, x))).values, "tf")


def in_half_precision(path, old, index):
    def divided(p, x):
        return at_the_end({**p, "w": tf.cast(tf.cast(p["w"], "bfloat16") / 7.09, "float32")}, x)

    exported(path, old, divided, "tf")


@pytest.mark.parametrize(
    "export",
    [
        in_a_conditional_of_tf1,
        in_a_conditional_of_jax,
        in_attributes,
        in_boundaries,
        in_a_calibration,
        in_bytes,
        behind_many_numbers,
        in_a_sparse_pattern,
        in_a_table,
        in_sixteen_bits,
        in_ragged_lists,
        in_half_precision,
    ],
)
def test_one_is_found_wherever_the_graph_has_it(export, tmp_path):
    export(tmp_path / "old", old := weights(), at_the_end(old, ITEMS).T)
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.jax.save(tmp_path / "new", weights(), like=tmp_path / "old")


def test_a_live_model_vouches_for_one_that_its_code_has(tmp_path):
    template, constant, _ = stale(tmp_path / "old", "centroid", "tf")

    class Model(tf.Module):
        def __init__(self, centroid):
            self.w, self.b, self.v = map(tf.Variable, weights().values())
            self.serve = tf.function(
                lambda x: (x @ self.w + self.b - centroid()) ** 2 @ self.v, input_signature=[tf.TensorSpec(X.shape)]
            )

    same = Model(lambda: constant)
    bridge.tf.save(tmp_path / "new", same, like=template)
    assert_serves(tmp_path / "new", same.serve(X))
    other = Model(lambda: tf.reduce_mean(other.w, 0))
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.tf.save(tmp_path / "refused", other, like=template)


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("case", ["pruning mask", "centroid", "kept channels", "one norm on results"])
def test_one_that_only_the_source_has_is_not_left_behind(case, exporter, tmp_path):
    source, *_ = stale(tmp_path / "pruned", case, exporter)
    template = exported(tmp_path / "dense", weights(), at_the_end, exporter)
    meant = ["static-architecture"]  # the template lacks the centroid's square too
    with pytest.raises(bridge.MismatchError, match="the target('s graph)? lacks") as refusal:
        bridge.convert(source, tmp_path / "new", like=template, exclude=meant)
    bridge.convert(source, tmp_path / "new", like=template, exclude=meant + waivers(refusal))
    assert_serves(tmp_path / "new", at_the_end(bridge.jax.load(source), X))


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
def test_a_waiver_speaks_for_one_number(exporter, tmp_path):
    def scaled(p, x):
        return repeated(lambda h: h * MEASURED[0] + MEASURED[1], at_the_end(p, x))

    template = exported(tmp_path / "old", weights(), scaled, exporter)
    with pytest.raises(bridge.MismatchError, match="2 problems") as refusal:
        bridge.jax.save(tmp_path / "new", weights(), like=template)
    with pytest.raises(bridge.MismatchError, match="1 problem"):
        bridge.jax.save(tmp_path / "new", weights(), like=template, exclude=waivers(refusal)[0])


def test_the_formula_of_a_random_draw_is_on_no_weight(tmp_path):
    def sampled(p, x):
        return at_the_end(p, x) + jax.random.normal(jax.random.wrap_key_data(p["seed"]), (5, 3))

    old, new = ({**weights(), "seed": np.uint32([0, seed])} for seed in (1, 2))
    bridge.jax.save(tmp_path / "new", new, like=exported(tmp_path / "old", old, sampled, "jax2tf"))
    assert_serves(tmp_path / "new", sampled(new, X))


def test_nor_is_an_angle_that_tf_draws(tmp_path):
    def sampled(p, x):
        return at_the_end(p, x) + tf.random.stateless_uniform((5, 3), p["seed"], 0, 30) * (np.pi / 180)

    old, new = ({**weights(), "seed": np.int32([0, seed])} for seed in (1, 2))
    bridge.jax.save(tmp_path / "new", new, like=exported(tmp_path / "old", old, sampled, "tf"))
    assert_serves(tmp_path / "new", sampled(new, X))


@pytest.mark.parametrize("size", [6, 255], ids=["hard sigmoid", "pixels"])
def test_a_usual_scale_in_half_precision_needs_no_waiver(size, tmp_path):
    def gated(p, x):
        return as_floats(tf.nn.relu6(tf.cast(at_the_end(p, x), tf.float16) + 3) * (1 / size))

    bridge.jax.save(tmp_path / "new", new := weights(), like=exported(tmp_path / "old", weights(), gated, "tf"))
    assert_serves(tmp_path / "new", gated(new, X))


def test_a_published_estimator_has_none(corpus, tmp_path):
    template = corpus / "sm1-two-shards-snappy"
    new = {name: tensor.read() + 1 for name, tensor in bridge.open(template, exclude="*static-*").items()}
    bridge.convert(new, tmp_path / "new", like=template)
    stored = tf.train.load_checkpoint(str(tmp_path / "new/variables/variables"))
    np.testing.assert_array_equal(stored.get_tensor("dnn/logits/kernel"), new["dnn/logits/kernel"])
