"""Takes a pair of models across in both directions, and lets the stock frameworks judge by outputs."""

import tempfile

import numpy as np

import bridge
from tests.frameworks import jax, tf

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def random_like(array):
    """Vectors are positive, in case they are variances."""
    array = np.asarray(array)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        return array
    if array.squeeze().ndim < 2:
        return RANDOM.uniform(0.2, 0.9, array.shape).astype(array.dtype)
    return (RANDOM.normal(size=array.shape) * (max(array.shape) / array.size) ** 0.5 * 0.6).astype(array.dtype)


def randomise(variables):
    for variable in variables:
        variable.assign(random_like(variable.numpy()))


def randomised(tree):
    def is_array(leaf):
        return isinstance(leaf, jax.Array | np.ndarray) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)

    return jax.tree.map(lambda leaf: jax.device_put(random_like(leaf)) if is_array(leaf) else leaf, tree)


def random_tree(module, *inputs):
    """Of a linen module. Its own initialisers would each be compiled for each shape."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return randomised(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))


def assert_close(got, want, rtol=2e-4):
    for a, b in zip(jax.tree.leaves(got), tf.nest.flatten(want), strict=True):
        assert np.ptp(b) > 0
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=0, atol=rtol * np.abs(b).max())


def drafted(old, new, **options):
    """Through the text of a rules file, since that is what users keep."""
    rules = bridge.suggest(old, like=new, **options)
    assert not rules.undecided and not rules.assumed and rules.check.ok, f"{rules}\n{rules.check}"
    return bridge.Rules.from_toml(rules.to_toml())


def cross(model, tree, jax_call, *inputs, tf_call=None, probes=True):
    """Returns the rules from TF to JAX."""
    tf_call, root = tf_call or model, {"model": model}
    old, new = bridge.tf.trace(root, *inputs, call=tf_call), bridge.jax.trace(tree, *inputs, call=jax_call)
    there, back = drafted(old, new, probes=probes), drafted(new, old, probes=False)
    tensors = tf.nest.map_structure(tf.constant, inputs)
    if all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves((tree, inputs))):
        jax_call = jax.jit(jax_call)  # one compilation, and not one for each operation
    with tempfile.TemporaryDirectory() as folder:
        randomise(model.variables)
        for layer in getattr(model, "layers", ()):
            if hasattr(layer, "adapt_mean"):
                layer.finalize_state()
        bridge.tf.save(f"{folder}/tf", root, to="tf")
        assert_close(jax_call(bridge.jax.load(f"{folder}/tf", like=tree, rules=there), *inputs), tf_call(*tensors))
        for number, rules in enumerate((back, there.inverse())):
            bridge.jax.save(f"{folder}/{number}", other := randomised(tree))
            bridge.tf.restore(f"{folder}/{number}", root, rules=rules)
            assert_close(jax_call(other, *inputs), tf_call(*tensors))
    return there


def cross_linen(model, module, *inputs, **options):
    return cross(model, random_tree(module, *inputs), module.apply, *inputs, **options)


def scrambled(tree):
    """The leaves under meaningless names, in another order; and the function that gives the tree back."""
    leaves, structure = jax.tree.flatten(tree)
    names = [f"t{number}" for number in np.random.default_rng(1).permutation(len(leaves))]
    return dict(zip(names, leaves)), lambda flat: structure.unflatten([flat[name] for name in names])
