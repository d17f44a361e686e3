"""The mutation study's mistakes in training. Each is planted in a port whose outputs are right."""

import warnings
from functools import cache
from typing import Any

import flax.linen as nn
import keras
import numpy as np
import optax
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import jax, tf

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 4)).astype("f4"), RANDOM.normal(size=(8, 3)).astype("f4")
KEY = jax.random.key(0)


def mse(outputs):
    return ((outputs - Y) ** 2).mean()


class Net(nn.Module):
    """The bias before the norm has a gradient that is zero but for rounding."""

    rate: float = 0.25
    momentum: float = 0.9
    dropout: Any = None  # one that is written by hand

    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training, momentum=self.momentum, epsilon=1e-3)(nn.Dense(6, name="stem")(x))
        if self.dropout and training:
            x = self.dropout(jax.random.uniform(self.make_rng("dropout"), x.shape), nn.tanh(x))
        else:
            x = nn.Dropout(self.rate, deterministic=not training)(nn.tanh(x))
        return nn.Dense(3, name="head")(x)


class State(TrainState):
    batch_stats: dict


def keras_trace(optimizer, library=keras, steps=2):
    library.utils.set_random_seed(0)
    k = library.layers
    layers = [k.Dense(6, name="stem"), k.BatchNormalization(momentum=0.9), k.Activation("tanh"), k.Dropout(0.25)]
    model = library.Sequential([library.Input((4,)), *layers, k.Dense(3, name="head")])
    model.compile(optimizer, "mse")
    for _ in range(steps):
        model.train_on_batch(X, Y)
    root = {"model": model, "optimizer": optimizer}
    batch = (tf.constant(X), tf.constant(Y))
    return root, bridge.tf.trace(root, X, call=model, train=lambda: model.train_step(batch))


def linen_trace(tx, loss=lambda outputs, params: mse(outputs), keeps_statistics=True, **options):
    net = Net(**options)

    def predict(state, x):
        return net.apply({"params": state.params, "batch_stats": state.batch_stats}, x)

    def train(state):
        def loss_of(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(KEY, state.step)}
            outputs, updated = net.apply(variables, X, True, mutable="batch_stats", rngs=rngs)
            return loss(outputs, params), updated if keeps_statistics else {}

        gradients, updated = jax.grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, **updated)

    return bridge.jax.trace(State.create(apply_fn=None, tx=tx, **net.init(KEY, X)), X, call=predict, train=train)


def adamw(rate=0.01, clip=0.5, make=optax.adamw, **options):
    return optax.chain(optax.clip_by_global_norm(clip), make(rate, **{"eps": 1e-7, "weight_decay": 0.1} | options))


def with_l2(outputs, params):
    return mse(outputs) + 0.01 * (params["head"]["kernel"] ** 2).sum()


def with_frozen_stem(tx):
    def update(gradients, state, params):
        updates, state = tx.update(gradients, state, params)
        return updates | {"stem": jax.tree.map(jax.numpy.zeros_like, updates["stem"])}, state

    return optax.GradientTransformation(tx.init, update)


def decaying(rate, **options):
    """It has AdamW's state, and starts to decay only after the step that the run has reached."""
    plain = optax.adamw(rate, **options)

    def update(gradients, state, params):
        updates, new = plain.update(gradients, state, params)
        return jax.tree.map(lambda update: update * jax.numpy.where(state[0].count > 3, 0.9, 1.0), updates), new

    return optax.GradientTransformation(plain.init, update)


def believing(rate, eps, weight_decay):
    return optax.chain(optax.scale_by_belief(eps=eps), optax.add_decayed_weights(weight_decay), optax.scale(-rate))


def per_row(x):
    return jax.random.bernoulli(KEY, 0.75, (len(x), 1))


def by_hand(dropout):
    return linen_trace(adamw(), dropout=dropout)


def accumulating(every=3, rate=0.05, **options):
    return linen_trace(optax.MultiSteps(optax.sgd(rate, 0.9), every, **options))


_OF_ADAMW = {
    "first beta": (lambda: linen_trace(adamw(b1=0.8)), "the first moment decays by 0.9 in TF and 0.8 in JAX"),
    "second beta": (lambda: linen_trace(adamw(b2=0.99)), "the second moment decays by 0.999 in TF and 0.99 in JAX"),
    "rate": (lambda: linen_trace(adamw(0.02)), "2 times as large in JAX: the learning rate"),
    "rate, slightly": (lambda: linen_trace(adamw(0.0101)), "1.01 times as large in JAX"),
    "schedule": (lambda: linen_trace(adamw(0.01, make=decaying)), "fault is in the optimizer"),
    "weight decay": (lambda: linen_trace(adamw(weight_decay=1e-4)), "weight decay takes 0.001 more of it .* in TF"),
    "masked decay": (lambda: linen_trace(adamw(mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p))), "weight decay"),
    "epsilon": (lambda: linen_trace(adamw(eps=1e-3)), "in JAX: its epsilon is larger"),
    "nesterov": (lambda: linen_trace(adamw(nesterov=True)), "fault is in the optimizer"),
    "lamb": (lambda: linen_trace(adamw(make=optax.lamb)), "Lamb"),
    "adabelief": (lambda: linen_trace(adamw(make=believing)), "AdaBelief"),
    "clip": (lambda: linen_trace(adamw(clip=0.25)), "0.5 times as large in JAX: a clip"),
    "no clip": (lambda: linen_trace(adamw(clip=1e9)), "a clip"),
    "regularizer": (lambda: linen_trace(adamw(), with_l2), "fault is in the gradients"),
    "another loss": (lambda: linen_trace(adamw(), lambda y, _: abs(y - Y).mean()), "compare the losses"),
    "frozen": (lambda: linen_trace(with_frozen_stem(adamw())), "frozen in JAX only"),
    "dropout's rate": (lambda: linen_trace(adamw(), rate=0.75), "dropout's rate is 0.25 in TF and 0.75 in JAX"),
    "no dropout": (lambda: linen_trace(adamw(), rate=0.0), "dropout's rate is 0.25 in TF and 0 in JAX"),
    "dropout by hand, unscaled": (lambda: by_hand(lambda draw, x: (draw < 0.75) * x), "fault is in the gradients"),
    "dropout by hand, at its rate": (lambda: by_hand(lambda draw, x: (draw < 0.25) * x / 0.25), "0.25 in TF and 0.75"),
    "a mask for each row": (lambda: by_hand(lambda draw, x: x * per_row(x) / 0.75), "masks are"),
    "noise": (lambda: by_hand(lambda draw, x: x * (draw < 0.75) / 0.75 + jax.random.normal(KEY, x.shape)), "JAX only"),
    "momentum": (lambda: linen_trace(adamw(), momentum=0.99), "(?s)statistics.*decays by 0.9 in TF and 0.99 in JAX"),
    "statistics dropped": (lambda: linen_trace(adamw(), keeps_statistics=False), "not updated in JAX"),
}


_OF_FINE_TUNING = {
    "a decay under rounding": (lambda: linen_trace(adamw(2e-5, 1e9, weight_decay=0)), "weight decay takes .* in TF"),
}
_OF_SGD = {
    "a clip that only larger gradients reach": (
        lambda: linen_trace(optax.sgd(0.05, 0.9)),
        "(?s)4 times as large.*a clip",
    ),
}
_OF_ACCUMULATION = {
    "batches in an update": (lambda: accumulating(2), "the batches in one update are 3 in TF and 2 in JAX"),
    "a sum for a mean": (lambda: accumulating(use_grad_mean=False), "3 times as large in JAX"),
    "the rate, under accumulation": (lambda: accumulating(rate=0.1), "2 times as large in JAX: the learning rate"),
}
_RIGHT = {
    "flax's dropout": lambda: linen_trace(adamw()),
    "uniform < keep": lambda: by_hand(lambda draw, x: jax.numpy.where(draw < 0.75, x / 0.75, 0)),
    "keep > uniform": lambda: by_hand(lambda draw, x: x * jax.lax.gt(0.75, draw) / 0.75),
    "uniform < rate": lambda: by_hand(lambda draw, x: jax.numpy.where(draw < 0.25, 0, x / 0.75)),
    "uniform >= rate": lambda: by_hand(lambda draw, x: x * (draw >= 0.25) / 0.75),
}
MISTAKES = {name: cause for name, (_, cause) in (_OF_ADAMW | _OF_FINE_TUNING | _OF_SGD | _OF_ACCUMULATION).items()}
RIGHT = [*_RIGHT, "accumulation", "fine-tuning"]


@cache
def adamw_run():
    root, old = keras_trace(keras.optimizers.AdamW(0.01, weight_decay=0.1, global_clipnorm=0.5))
    return root, old, bridge.suggest(old, like=linen_trace(adamw()), probes=False)


@cache
def old_trace(kind, *arguments, **options):
    return keras_trace(kind(*arguments, **options))[1]


def checked(name):
    if name in _OF_ADAMW or name in _RIGHT:
        _, old, rules = adamw_run()
        return bridge.check(old, (_RIGHT.get(name) or _OF_ADAMW[name][0])(), rules=rules, probes=False)
    if name in _OF_SGD:
        old, new = old_trace(keras.optimizers.SGD, 0.05, 0.9, global_clipnorm=5.0), _OF_SGD[name][0]()
    elif name in (*_OF_ACCUMULATION, "accumulation"):
        old = old_trace(keras.optimizers.SGD, 0.05, 0.9, gradient_accumulation_steps=3)
        new = _OF_ACCUMULATION[name][0]() if name in MISTAKES else accumulating()
    else:
        old = old_trace(keras.optimizers.AdamW, 2e-5, weight_decay=0.01)
        new = _OF_FINE_TUNING[name][0]() if name in MISTAKES else linen_trace(adamw(2e-5, 1e9, weight_decay=0.01))
    with warnings.catch_warnings(action="ignore"):
        return bridge.suggest(old, like=new, probes=False).check
