"""Plants each mistake of the twin models in turn, and records what `bridge.suggest` makes of it."""

import re
import warnings
from functools import cache
from typing import NamedTuple

import flax.linen as nn
import keras
import numpy as np

import bridge
from tests.frameworks import jax, tf
from tests.migration.more_twin_models import MORE_TWINS
from tests.migration.twin_models import FIRST_TWINS

TWINS = FIRST_TWINS | MORE_TWINS


class Outcome(NamedTuple):
    is_caught: bool
    is_named: bool  # the true cause
    text: str


class Port(nn.Module):
    body: object
    mistake: str

    @nn.compact
    def __call__(self, *inputs):
        return self.body(self.mistake, *inputs)


@cache
def original(name):
    twins, layers = TWINS[name], {}

    def layer(name, kind, *arguments, **options):
        if name not in layers:
            layers[name] = kind(*arguments, name=name, **options)
        return layers[name]

    keras.utils.set_random_seed(0)
    twins.in_keras(layer, *map(tf.constant, twins.inputs))
    return bridge.tf.trace(layers, *twins.inputs, call=lambda *inputs: twins.in_keras(layer, *inputs))


def ported(name, mistake=""):
    inputs, module = TWINS[name].inputs, Port(TWINS[name].in_flax, mistake)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    tree = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    return bridge.jax.trace(tree, *inputs, call=module.apply)


def checked(name, mistake="", **options):
    with warnings.catch_warnings(action="ignore"):
        return bridge.suggest(original(name), like=ported(name, mistake), **options).check


def outcome(name, mistake):
    check = checked(name, mistake)
    is_named = not check.ok and re.search(TWINS[name].mistakes[mistake].cause, str(check)) is not None
    return Outcome(not check.ok, is_named, str(check))
