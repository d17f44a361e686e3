"""A recommender with string lookups and a Normalization layer goes to JAX, trains, and is served again by stock TF."""

import flax.linen as nn
import keras
import numpy as np
import optax
import pytest
import tf_keras

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, drafted, normal

jnp = jax.numpy
BATCH = {
    "user": np.array([["ann"], ["bob"], ["bob"], ["new"]], object),
    "item": np.array([["hat"], ["pen"], ["hat"], ["cup"]], object),
    "amounts": 5 + 3 * normal(4, 3),
}
RATINGS = normal(4, 1)


def export(library, path, users="ann bob bob cy cy cy"):
    layers = library.layers
    inputs = {name: library.Input((1,), dtype="string", name=name) for name in ("user", "item")}
    features = []
    lookups = {"user": layers.StringLookup(name="users"), "item": layers.StringLookup(name="items")}
    lookups["user"].adapt(np.array(users.split()))
    lookups["item"].set_vocabulary(["hat", "pen", "cup"])
    for name, lookup in lookups.items():
        features.append(layers.Flatten()(layers.Embedding(4, 2)(lookup(inputs[name]))))
    inputs["amounts"] = library.Input((3,), name="amounts")
    norm = layers.Normalization(name="norm")
    norm.adapt(BATCH["amounts"])
    hidden = layers.Dense(5, "tanh")(layers.Concatenate()([*features, norm(inputs["amounts"])]))
    library.Model(inputs, layers.Dense(1)(hidden)).export(str(path))
    return path


def served(path):
    model = tf.saved_model.load(str(path))
    [scores] = model.signatures["serving_default"](**{name: tf.constant(x) for name, x in BATCH.items()}).values()
    return scores.numpy()


class Recommender(nn.Module):
    @nn.compact
    def __call__(self, batch):
        mean = self.variable("statistics", "mean", jnp.zeros, 3).value
        variance = self.variable("statistics", "variance", jnp.ones, 3).value
        features = [nn.Embed(4, 2)(batch[name][:, 0]) for name in ("user", "item")]
        features.append((batch["amounts"] - mean) / jnp.sqrt(variance))
        hidden = nn.tanh(nn.Dense(5)(jnp.concatenate(features, -1)))
        return nn.Dense(1)(hidden)


def with_ids(checkpoint):
    """The batch as the port takes it, by the model's own vocabularies."""
    batch = dict(BATCH)
    for name in ("user", "item"):
        keys, values, default = (checkpoint[f"{name}s/static-{part}"].read() for part in ("keys", "values", "default"))
        ids = dict(zip(keys, values))
        batch[name] = np.int32([[ids.get(token.encode(), default[0])] for token in BATCH[name][:, 0]])
    return batch


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["Keras 3", "tf-keras"])
def test_there_and_back(library, tmp_path):
    first = export(library, tmp_path / "1")
    port, batch = Recommender(), with_ids(bridge.open(first))
    state = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), jax.eval_shape(port.init, jax.random.key(0), batch))
    rules = drafted(bridge.tf.trace(first, BATCH), bridge.jax.trace(state, batch, call=port.apply))
    state = bridge.jax.load(first, like=state, rules=rules)
    assert_close(port.apply(state, batch), served(first))

    @jax.jit
    def step(params):
        gradients = jax.grad(lambda p: optax.l2_loss(port.apply(state | {"params": p}, batch), RATINGS).mean())(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, params, gradients)

    for _ in range(20):
        state["params"] = step(state["params"])
    bridge.jax.save(tmp_path / "2", state, like=first, rules=rules.inverse())
    scores = served(tmp_path / "2")
    assert_close(port.apply(state, batch), scores)
    assert np.square(scores - RATINGS).mean() < np.square(served(first) - RATINGS).mean() / 2

    moved = state | {"statistics": state["statistics"] | {"mean": state["statistics"]["mean"] + 1}}
    with pytest.raises(bridge.MismatchError, match=r"mean +the graph computes with a constant"):
        bridge.jax.save(tmp_path / "3", moved, like=first, rules=rules.inverse())
    other = export(library, tmp_path / "other", users="cy bob bob ann ann ann")
    with pytest.raises(bridge.MismatchError, match=r"users +the target has another vocabulary"):
        bridge.jax.save(tmp_path / "3", state, like=other, rules=rules.inverse())
