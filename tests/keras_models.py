"""Small models that any version of Keras can make, and files as Keras 1 wrote them."""

import json

import h5py
import numpy as np

from tests.support import ROOT

KERAS_CORPUS = ROOT.parent / "shared" / "corpus-keras-jax"
RANDOM = np.random.default_rng(0)


def randomise(variables):
    """Vectors are positive, in case they are variances."""
    for variable in variables:
        shape = tuple(variable.shape)
        if "float" in str(variable.dtype):
            values = RANDOM.uniform(0.2, 0.9, shape) if len(shape) < 2 else RANDOM.normal(0, 0.4, shape)
            variable.assign(values.astype("f4"))


def zoo(keras):
    """Layers of many kinds, several of one shape, one of them frozen, and models inside models."""
    layers = keras.layers
    ids = keras.Input((4,), dtype="int32", name="ids")
    x = layers.Embedding(9, 4, name="words")(ids)
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True, name="lstm"), name="both")(x)
    x = layers.RNN([layers.GRUCell(4, name="low"), layers.SimpleRNNCell(4, name="up")], True, name="stack")(x)
    x = layers.TimeDistributed(layers.Dense(4, name="each"), name="timed")(x)
    x = x + layers.MultiHeadAttention(2, 2, name="attend")(x, x)
    x = layers.Dense(4, use_bias=False, name="frozen", trainable=False)(x)
    chain = [layers.Dense(4, name="in"), layers.BatchNormalization(scale=False, name="norm")]
    x = keras.Sequential(chain, name="chain")(x)
    inner = keras.Input((4, 4))
    x = keras.Model(inner, layers.Dense(4, name="nested")(inner), name="graph")(x)
    x = layers.SeparableConv1D(3, 2, name="separable")(layers.PReLU(name="leak")(x))
    x = layers.DepthwiseConv1D(2, name="depthwise")(x)
    model = keras.Model(ids, layers.Dense(2, name="head")(layers.Flatten()(x)), name="zoo")
    randomise(model.weights)
    return model


IDS = np.int32([[1, 5, 2, 8], [3, 3, 7, 4]])


def with_slots(model, optimizer):
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    randomise(variable for variable in optimizer.variables if len(variable.shape))
    optimizer.iterations.assign(7)
    return model


def write_keras_1(path, layers, on_theano=False, with_config=True):
    """A Sequential. Each layer is its class, its options, and its weights by the ends of their names."""
    with h5py.File(path, "w") as file:
        root = file
        if with_config:
            config = [{"class_name": kind, "config": options} for kind, options, _ in layers]
            file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": config}).encode()
            file.attrs["keras_version"] = b"1.2.2"
            root = file.create_group("model_weights")
        root.attrs["layer_names"] = np.array([options["name"].encode() for _, options, _ in layers])
        for _, options, weights in layers:
            names = {f"{options['name']}_{end}{'' if on_theano else ':0'}": array for end, array in weights.items()}
            group = root.create_group(options["name"])
            group.attrs["weight_names"] = np.array([name.encode() for name in names])
            group.update(names)
    return path
