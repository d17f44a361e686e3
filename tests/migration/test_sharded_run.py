"""A DTensor transformer moves mid-run to a sharded TrainState and back, on drafted rules alone."""

import flax.linen as nn
import numpy as np
import optax
import pytest
import tf_keras as keras
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import dtensor, jax, jax_mesh, tf, tf_mesh
from tests.jax_releases import P

WORDS, LENGTH, WIDTH, HEADS, DROPOUT = 12, 4, 8, 2, 0.1
BATCHES = np.random.default_rng(0).integers(WORDS, size=(20, 2, 4, LENGTH), dtype=np.int32)
SPLIT = (4, LENGTH, HEADS, WIDTH // HEADS)


def old_transformer():
    """Its projections are matrices, since Keras and Optax factor a kernel of three axes differently."""
    layers = keras.layers
    ids = keras.Input((LENGTH,), SPLIT[0], dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(ids)
    normed = layers.LayerNormalization(epsilon=1e-6)(x)
    q, k, v = (tf.reshape(layers.Dense(WIDTH, name=name)(normed), SPLIT) for name in ("query", "key", "value"))
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 2)
    attended = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), x.shape)
    x += layers.Dropout(DROPOUT)(layers.Dense(WIDTH, name="out")(attended))
    hidden = layers.Dense(2 * WIDTH, "gelu", name="up")(layers.LayerNormalization(epsilon=1e-6)(x))
    x += layers.Dropout(DROPOUT)(layers.Dense(WIDTH, name="down")(hidden))
    return keras.Model(ids, layers.Dense(WORDS)(x))


class NewTransformer(nn.Module):
    @nn.compact
    def __call__(self, ids, training=False):
        dropout = nn.Dropout(DROPOUT, deterministic=not training)
        x = nn.Embed(WORDS, WIDTH)(ids)
        normed = nn.LayerNorm()(x)
        v, k, q = (nn.Dense(WIDTH)(normed).reshape(SPLIT) for _ in range(3))
        x += dropout(nn.Dense(WIDTH)(nn.dot_product_attention(q, k, v).reshape(x.shape)))
        hidden = nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x)), approximate=False)
        return nn.Dense(WORDS)(x + dropout(nn.Dense(WIDTH)(hidden)))


def new_step(state, batch, training=False):
    def loss_of(params):
        rngs = {"dropout": jax.random.fold_in(jax.random.key(0), state.step)}
        logits = state.apply_fn({"params": params}, batch[0], training, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


@pytest.fixture
def generators():
    keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(0)
    yield
    keras.backend.experimental.disable_tf_random_generator()


OPTIMIZERS = {
    "adamw": (
        lambda mesh: keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-8, global_clipnorm=0.5, jit_compile=False, mesh=mesh),
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-9, weight_decay=0.1)),
    ),
    "adafactor": (
        lambda mesh: keras.optimizers.Adafactor(0.01, jit_compile=False, mesh=mesh),
        optax.adafactor(0.01, min_dim_size_to_factor=2),
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_there_and_back_with_twenty_steps_after_each(name, generators, tmp_path):
    mesh = tf_mesh(model=2)
    layouts = keras.dtensor.experimental.LayoutMap(mesh=mesh)
    layouts["(query|key|value|up).kernel"] = dtensor.Layout(["unsharded", "model"], mesh)
    layouts["(out|down).kernel"] = dtensor.Layout(["model", "unsharded"], mesh)

    def spread(batch):
        return [dtensor.copy_to_mesh(tf.constant(part), dtensor.Layout.replicated(mesh, 2)) for part in batch]

    with layouts.scope():
        model = old_transformer()
    first = spread(BATCHES[0])
    make, tx = OPTIMIZERS[name]
    optimizer = make(mesh)
    optimizer.build(model.trainable_variables)

    def laid_out(gradient, weight):
        """DTensor assigns wrong values across layouts, and Adafactor's rows and columns are replicated."""
        layout = weight.layout if name == "adamw" else dtensor.Layout.replicated(mesh, weight.shape.rank)
        return dtensor.relayout(tf.convert_to_tensor(gradient), layout)

    def gradients_of(ids, labels, training=False):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(ids, training)))
        return loss, list(map(laid_out, tape.gradient(loss, model.weights), model.weights))

    def apply(gradients):
        optimizer.apply_gradients(zip(gradients, model.weights))

    def old_step(*batch, training=False):
        loss, gradients = gradients_of(*batch, training)
        apply(gradients)
        return loss

    # DTensor itself trains as one device does only so: a global clip in two functions, and Adafactor in one.
    if name == "adamw":
        gradients_of, apply = (tf.function(part, autograph=False) for part in (gradients_of, apply))
    old_compiled = old_step if name == "adamw" else tf.function(old_step, autograph=False)
    new_compiled = jax.jit(new_step)

    def losses_in_tf(batches):
        return [float(old_compiled(*spread(batch))) for batch in batches]

    def trained_in_jax(state, batches):
        losses = []
        for batch in batches:
            state, loss = jax.block_until_ready(new_compiled(state, batch))
            losses.append(loss)
        return state, losses

    losses_in_tf(BATCHES[:5])
    root, ids = {"model": model, "optimizer": optimizer}, BATCHES[0, 0]
    tf.train.Checkpoint(**root).save(str(tmp_path / "tf/ckpt"))
    shapes = jax.eval_shape(NewTransformer().init, jax.random.key(0), ids)["params"]
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    fresh = TrainState.create(apply_fn=NewTransformer().apply, params=params, tx=tx)
    old = bridge.tf.trace(root, ids, call=model, train=lambda: old_step(*first, training=True))
    new = bridge.jax.trace(
        fresh,
        ids,
        call=lambda state, ids: state.apply_fn({"params": state.params}, ids),
        train=lambda state: new_step(state, BATCHES[0], training=True)[0],
    )
    rules = bridge.suggest(old, like=new, probes=False)
    assert rules.check.training.ok, f"{rules}\n{rules.check}"

    like = jax.eval_shape(lambda: fresh)
    state = bridge.jax.load(tmp_path / "tf", like=like, rules=rules, mesh=jax_mesh(model=2), layouts=layouts)
    assert state.step == 5
    assert state.params["Dense_2"]["kernel"].sharding.spec == P(None, "model")
    assert state.params["Dense_3"]["kernel"].addressable_shards[0].data.shape == (WIDTH // 2, WIDTH)
    state, losses = trained_in_jax(state, BATCHES)
    np.testing.assert_allclose(losses, losses_in_tf(BATCHES), atol=1e-4)

    state, _ = trained_in_jax(state, BATCHES[:3])
    bridge.jax.save(tmp_path / "jax", state)
    bridge.tf.restore(tmp_path / "jax", root, rules=rules.inverse())
    assert optimizer.iterations.numpy() == 28 and model.get_layer("up").kernel.layout == layouts["up.kernel"]
    np.testing.assert_allclose(losses_in_tf(BATCHES), trained_in_jax(state, BATCHES)[1], atol=1e-4)
