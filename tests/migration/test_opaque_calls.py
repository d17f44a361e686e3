"""SavedModels that jax2tf or orbax-export wrote, as sources and as templates."""

from collections import namedtuple
from contextlib import nullcontext
from functools import partial

import flax.linen as nn
import numpy as np
import orbax.export
import pytest
from jax.experimental import jax2tf

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import normal

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
NET = nn.Sequential([nn.Dense(6, bias_init=nn.initializers.normal(0.3)), nn.tanh, nn.Dense(6), nn.tanh, nn.Dense(6)])
FIRST, SECOND = (NET.init(jax.random.key(seed), X) for seed in (0, 1))


def export(path, arrange=list, names=None):
    leaves, tree = jax.tree.flatten(jax.device_get(FIRST))
    leaves = [tf.Variable(leaf, name=name) for leaf, name in zip(leaves, names or [None] * 6, strict=True)]
    module = tf.Module()
    module.leaves = arrange(leaves)
    call = jax2tf.convert(NET.apply, with_gradient=False)
    signature = [tf.TensorSpec(X.shape)]
    module.serve = tf.function(lambda x: call(tree.unflatten(leaves), x), input_signature=signature, autograph=False)
    tf.saved_model.save(module, str(path), options=tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    loaded = tf.saved_model.load(str(path))
    return bridge.tf.trace(loaded, X, call=loaded.serve)


@pytest.fixture(scope="module")
def trained():
    return bridge.jax.trace(FIRST, X, call=NET.apply)


def test_an_export_is_a_template_and_a_source(trained, tmp_path):
    exported = export(tmp_path / "1")
    rules = bridge.suggest(trained, like=exported, probes=False)
    assert rules.check.ok and not rules.assumed and rules.paired == (3, 3)
    bridge.jax.save(tmp_path / "2", SECOND, like=tmp_path / "1", rules=rules)
    published = tf.saved_model.load(str(tmp_path / "2"))
    np.testing.assert_allclose(published.serve(X), NET.apply(SECOND, X), atol=1e-5)
    back = bridge.jax.load(tmp_path / "2", like=FIRST, rules=bridge.suggest(exported, like=trained, probes=False))
    np.testing.assert_array_equal(NET.apply(back, X), NET.apply(SECOND, X))

    from_files = bridge.suggest(tmp_path / "2", like=FIRST)
    assert "by order and shape" in from_files.assumed[0]
    back = bridge.jax.load(tmp_path / "2", like=FIRST, rules=from_files.accept())
    np.testing.assert_array_equal(NET.apply(back, X), NET.apply(SECOND, X))


def listed(path, tree, net, rows=4):
    leaves, structure = jax.tree.flatten(tree)
    module = tf.Module()
    module.leaves = variables = list(map(tf.Variable, leaves))
    call = jax2tf.convert(net, with_gradient=False)
    signature = [tf.TensorSpec((rows, 6))]
    module.serve = tf.function(lambda x: call(structure.unflatten(variables), x), signature, autograph=False)
    tf.saved_model.save(
        module, str(path), module.serve, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    return module


@pytest.mark.parametrize("is_scanned", [False, True])
def test_leaves_that_came_to_sort_otherwise_do_not_go_by_their_places(is_scanned, tmp_path):
    def exported(name, first, rows=4):
        def block(p, x):
            return nn.tanh(x @ p[first]) @ p["head"]

        def scanned(p, x):
            return jax.lax.scan(lambda h, layer: (block(layer, h), None), x, p)[0]

        tree = dict(zip((first, "head"), normal(2, *[2] * is_scanned, 6, 6), strict=True))
        return listed(tmp_path / name, tree, scanned if is_scanned else block, rows)

    source, live = exported("body", "body"), exported("trunk", "trunk")
    body, trunk = tmp_path / "body", tmp_path / "trunk"
    same = exported("one row", "base", rows=1)
    bridge.convert(body, tmp_path / "new", like=tmp_path / "one row")
    bridge.tf.restore(body, same)
    for output in (served(tmp_path / "new", X[:1]), same.serve(X[:1])):
        np.testing.assert_allclose(output, source.serve(X)[:1], atol=1e-4)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(body, tmp_path / "refused", like=trunk)
    for target in (live, tf.saved_model.load(str(trunk))):
        with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
            bridge.tf.restore(body, target)


def test_nor_do_rules_for_one_list_fit_the_other(tmp_path):
    for first in ("body", "trunk"):
        tree = drawn(**{first: (6, 6), "head": (6, 6)})
        listed(tmp_path / first, tree, lambda p, x, first=first: nn.tanh(x @ p[first]) @ p["head"])
    body, trunk = tmp_path / "body", tmp_path / "trunk"
    params = drawn(body=(6, 6), head=(6, 6))
    port = bridge.jax.trace(params, X, call=lambda p, x: nn.tanh(x @ p["body"]) @ p["head"])
    rules = bridge.suggest(port, like=bridge.tf.trace(body, X), probes=False)
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.jax.save(tmp_path / "refused", params, like=trunk, rules=rules)


def test_so_is_what_orbax_export_writes(trained, tmp_path):
    serving = orbax.export.ServingConfig("serving_default", input_signature=[tf.TensorSpec(X.shape)])
    orbax.export.ExportManager(orbax.export.JaxModule(FIRST, NET.apply), [serving]).save(str(tmp_path / "1"))
    rules = bridge.suggest(trained, like=bridge.tf.trace(tmp_path / "1", X), probes=False)
    assert rules.check.ok and not rules.assumed and rules.paired == (3, 3)
    bridge.jax.save(tmp_path / "2", SECOND, like=tmp_path / "1", rules=rules)
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "2"))(X), NET.apply(SECOND, X), atol=1e-5)
    back = bridge.jax.load(tmp_path / "2", like=FIRST, rules=rules.inverse())
    np.testing.assert_array_equal(NET.apply(back, X), NET.apply(SECOND, X))


def test_the_names_of_variables_sort_a_list_that_is_in_another_order(trained, tmp_path):
    def kernels_first(leaves):
        return leaves[1::2] + leaves[::2]

    assert bridge.suggest(trained, like=export(tmp_path, kernels_first, ["bias", "kernel"] * 3)).check.ok


def test_a_variable_that_the_call_hands_back_unchanged_is_still_a_weight(tmp_path):
    params = {"mean": X[0], "w": X.T}
    module = tf.Module()
    module.leaves = [tf.Variable(leaf) for leaf in params.values()]
    call = jax2tf.convert(lambda mean, w, x: ((x - mean) @ w, mean), with_gradient=False)

    def serve(x):
        y, mean = call(*module.leaves, x)
        module.leaves[0].assign(mean)  # as Keras's export from JAX does
        return y

    module.serve = tf.function(serve, input_signature=[tf.TensorSpec(X.shape)], autograph=False)
    tf.saved_model.save(module, str(tmp_path), options=tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    port = bridge.jax.trace(params, X, call=lambda p, x: (x - p["mean"]) @ p["w"])
    rules = bridge.suggest(bridge.tf.trace(tmp_path, X), like=port, probes=False)
    assert rules.check.ok and not rules.assumed


def test_a_wrong_order_fails_its_check(trained, tmp_path):
    exported = export(tmp_path, lambda leaves: [leaves[at] for at in (0, 1, 4, 3, 2, 5)])  # two biases of zeros
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        assert not bridge.suggest(exported, like=trained, probes=False).check.ok


def test_weights_that_were_compiled_in_are_neither_lost_nor_left_stale(tmp_path):
    module = tf.Module()
    call = jax2tf.convert(lambda x: NET.apply(FIRST, x), with_gradient=False)
    module.serve = tf.function(call, input_signature=[tf.TensorSpec(X.shape)], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(tmp_path / "bare"), options=options)
    with pytest.raises(bridge.FormatError, match="constants in a call that JAX compiled"):
        bridge.convert(tmp_path / "bare", tmp_path / "out")
    module.kernel = tf.Variable(np.asarray(FIRST["params"]["layers_0"]["kernel"]))
    tf.saved_model.save(module, str(tmp_path / "stale"), options=options)
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.convert(
            {"kernel": module.kernel.numpy() + 1}, tmp_path / "out", like=tmp_path / "stale", exclude="*static-*"
        )


def exported_in_order(path, params, **functions):
    """Its variables are in the dict's own order, which is not the one in which JAX flattens it."""
    module = tf.Module()
    module.leaves = [tf.Variable(leaf) for leaf in params.values()]

    def served(function):
        call = jax2tf.convert(function, with_gradient=False)
        signature = [tf.TensorSpec(X.shape)]
        return tf.function(lambda x: call(dict(zip(params, module.leaves, strict=True)), x), signature, False)

    signatures = {name: served(function) for name, function in functions.items()}
    tf.saved_model.save(module, str(path), signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False))


def drawn(**shapes):
    return {name: normal(*shape) for name, shape in shapes.items()}


def two_towers(p, x):
    return ((x @ p["user"]) * (x @ p["item"])).sum(-1)


def rare_marks(p, x):
    return x @ p["w"] + jax.numpy.where(x > 1e6, p["high"], 0) + jax.numpy.where(x < -1e6, p["a_low"], 0)


def attention(p, x):
    for block in "ab":
        scores = (x @ p[f"{block}_query"]) @ (
            x @ p[f"{block}_key"] + p[f"{block}_bias"].ravel()
        ).T  # which has no effect
        x = x + jax.nn.softmax(scores / 6) @ x
    return x


OF_ATTENTION = {f"{b}_{w}": (2, 3) if w == "bias" else (6, 6) for b in "ab" for w in ("bias", "key", "query")}
LIKE_WEIGHTS = {
    "symmetric": (two_towers, {"user": (6, 6), "item": (6, 6)}, False),
    "not reached": (rare_marks, {"high": (6,), "a_low": (6,), "w": (6, 6)}, False),
    "attention": (attention, OF_ATTENTION, True),
    "argmax": (lambda p, x: (nn.tanh(x @ p["a"]) @ p["b"]).argmax(-1), {"a": (6, 6), "b": (6, 6)}, True),
}


@pytest.mark.parametrize("case", LIKE_WEIGHTS)
def test_a_check_proves_the_order_only_of_weights_that_it_tells_apart(case, tmp_path):
    function, shapes, is_proved = LIKE_WEIGHTS[case]
    exported_in_order(tmp_path, params := drawn(**shapes), serving_default=function)
    traces = [bridge.jax.trace(params, X, call=function), bridge.tf.trace(tmp_path, X)]
    for source, target in (traces, traces[::-1]):
        rules = bridge.suggest(source, like=target, probes=False)
        assert rules.check.ok and bool(rules.assumed) != is_proved


@pytest.mark.parametrize("copy", [np.transpose, lambda table: table.astype(jax.numpy.bfloat16)])
def test_a_copy_that_was_compiled_in_may_be_transposed_or_cast(copy, tmp_path):
    params = drawn(table=(6, 6))
    heads = {"serving_default": lambda p, x: x @ p["table"], "tied": lambda p, x: x @ copy(params["table"])}
    exported_in_order(tmp_path / "1", params, **heads)
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.convert({"leaves": [params["table"] + 1]}, tmp_path / "2", like=tmp_path / "1", exclude="*static-*")


def by_orbax(path, params, x=X, **functions):
    specs = [tf.TensorSpec(x.shape, x.dtype)]
    configs = [orbax.export.ServingConfig(name, specs, method_key=name) for name in functions]
    orbax.export.ExportManager(orbax.export.JaxModule(params, functions), configs).save(str(path))
    return path


def served(path, x=X):
    loaded = tf.saved_model.load(str(path))
    return tf.nest.flatten(loaded.signatures["serving_default"](tf.constant(x)))[0]


def test_orbax_exports_go_by_their_names_and_not_by_how_those_sort(tmp_path):
    def exported(name, first, arrange=dict):
        def net(p, x):
            p = p._asdict() if isinstance(p, tuple) else p
            return nn.tanh(x @ p[first]) @ p["head"]

        params = arrange(**drawn(**{first: (6, 6), "head": (6, 6)}))
        return by_orbax(tmp_path / name, params, serving_default=net)

    body, trunk = exported("body", "body"), exported("trunk", "trunk")
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(body, tmp_path / "refused", like=trunk)
    rules = bridge.suggest(body, like=drawn(body=(6, 6), head=(6, 6)))
    with pytest.raises(bridge.RuleError, match="does not settle which"):
        bridge.open(trunk, rules=rules.accept())
    bridge.convert(trunk, tmp_path / "new", like=exported("fields", "trunk", namedtuple("Fields", "trunk head")))
    np.testing.assert_array_equal(served(tmp_path / "new"), served(trunk))


def test_nor_by_numbers_that_flax_gave_in_another_order(tmp_path):
    class Net(nn.Module):
        made: str

        @nn.compact
        def __call__(self, x):
            layers = {key: nn.Dense(6) for key in self.made}
            return layers["b"](nn.tanh(layers["a"](x)))

    def exported(name, net):
        return by_orbax(tmp_path / name, net.init(jax.random.key(len(name)), X), serving_default=net.apply)

    source = exported("source", net := Net("ab"))
    loaded = bridge.jax.load(source, like=net.init(jax.random.key(0), X))
    np.testing.assert_allclose(net.apply(loaded, X), served(source), atol=1e-5)
    bridge.convert(source, tmp_path / "new", like=exported("same", net))
    np.testing.assert_array_equal(served(tmp_path / "new"), served(source))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(source, tmp_path / "refused", like=exported("other", Net("ba")))


def test_a_variable_that_a_call_is_given_and_never_reads_may_be_baked_in(tmp_path):
    old = {"kernel": normal(6, 3), "log_scale": np.float32(0.7)}
    listed(tmp_path / "1", old, lambda p, x: x @ p["kernel"] * np.exp(old["log_scale"]))
    convert = partial(bridge.convert, like=tmp_path / "1", exclude="*static-*")  # the scale looks measured too
    convert({"leaves": [normal(6, 3), old["log_scale"]]}, tmp_path / "2")
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        convert({"leaves": [normal(6, 3), np.float32(1.3)]}, tmp_path / "3")


def ids_of(seed, count):
    return jax.numpy.asarray(1000 + np.random.default_rng(seed).permutation(count))


DISCRETE = {
    "few ids": lambda seed, p, x: ids_of(seed, 6)[(x @ p["w"]).argmax(-1)],
    "many ids": lambda seed, p, x: ids_of(seed, 200)[(x @ p["w"]).argmax(-1)],
    "mask": lambda seed, p, x: jax.numpy.where(np.arange(6) % 3 == seed, x @ p["w"], -9.0),
}


@pytest.mark.parametrize("case", DISCRETE)
def test_the_ids_and_masks_in_a_compiled_call_are_state(case, tmp_path):
    source, same, other = (
        by_orbax(tmp_path / str(at), drawn(w=(6, 6)), serving_default=partial(DISCRETE[case], seed))
        for at, seed in enumerate((0, 0, 1))
    )
    bridge.convert(source, tmp_path / "new", like=same)
    np.testing.assert_array_equal(served(tmp_path / "new"), served(source))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "refused", like=other)


INDEXES = {
    "normalized": lambda rows: rows / np.linalg.norm(rows, axis=1, keepdims=True),
    "a part": lambda rows: rows[1:],
    "by a tower": lambda rows: np.tanh(normal(20, 30) @ rows),
}


@pytest.mark.parametrize("case", INDEXES)
def test_an_index_that_was_made_from_a_table_is_not_left_stale(case, tmp_path):
    index = INDEXES[case]((old := drawn(items=(30, 6)))["items"])
    heads = {"serving_default": lambda p, x: x @ p["items"].T, "retrieve": lambda p, x: x @ index.T}
    template, new = by_orbax(tmp_path / "1", old, **heads), normal(30, 6)
    with pytest.raises(bridge.MismatchError, match="retrieval index"):
        bridge.convert({"tf_var_leaves": [new]}, tmp_path / "2", like=template)
    bridge.convert(template, tmp_path / "own", like=template)
    is_a_copy = case != "by a tower"  # which only its maker can know of
    with pytest.raises(bridge.MismatchError, match="made from its old value") if is_a_copy else nullcontext():
        bridge.convert({"tf_var_leaves": [new]}, tmp_path / "2", like=template, exclude="XlaCallModule/static-*")
        np.testing.assert_allclose(served(tmp_path / "2"), X @ new.T, atol=1e-5)


IDS = np.int32([[1, 2, 3], [4, 5, 6]])
GUARDS = {
    "mask": (IDS, lambda p, ids, guards: (p["w"][ids] * ((ids != 0)[..., None] if guards else 1)).sum(1)),
    "clip": (X, lambda p, x, guards: (jax.numpy.clip(x, -500, 500) if guards else x) @ p["w"].T),
    "nan": (X, lambda p, x, guards: (jax.numpy.nan_to_num(x) if guards else x) @ p["w"].T),
}


@pytest.mark.parametrize("case", GUARDS)
def test_a_port_is_probed_for_what_the_compiled_call_may_guard_against(case, tmp_path):
    (x, function), params = GUARDS[case], drawn(w=(9, 6))
    exported = bridge.tf.trace(by_orbax(tmp_path, params, x, serving_default=partial(function, guards=True)), x)
    assert bridge.suggest(exported, like=bridge.jax.trace(params, x, call=partial(function, guards=True))).check.ok
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        bridge.suggest(exported, like=bridge.jax.trace(params, x, call=partial(function, guards=False)))
