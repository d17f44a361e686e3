"""What TF builds for a GPU, a TPU or XLA is traced on a CPU too."""

import flax.linen as nn
import keras
import numpy as np
import pytest
from keras.src.backend.tensorflow import rnn

import bridge
from bridge.migration.trace.traces import trace_record_of
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, drafted, normal, randomise


def outputs_of(trace):
    traced = trace_record_of(trace).now()
    values = traced.program.run({name: traced.state[name].read() for name in traced.program.weights}, traced.inputs)
    return [np.asarray(values[port.value]) for port in traced.program.outputs]


@pytest.mark.parametrize(("layer", "cell"), [(keras.layers.LSTM, nn.OptimizedLSTMCell), (keras.layers.GRU, nn.GRUCell)])
def test_cudnns_recurrent_operations(layer, cell, monkeypatch):
    x, mask = normal(2, 3, 3), np.array([[True] * 3, [True, True, False]])
    model = layer(3, go_backwards=True, return_state=True)
    model(x)
    randomise(model.variables)
    want, masked = model(x), model(x, mask=mask)
    with monkeypatch.context() as patched:
        patched.setattr(rnn, "_is_gpu_available", lambda: True)
        assert "CudnnRNNV3" in str(tf.function(model).get_concrete_function(x).graph.as_graph_def())
        assert_close(outputs_of(bridge.tf.trace(model, x, mask, call=lambda x, mask: model(x, mask=mask))), masked)
        old = bridge.tf.trace(model, x, call=lambda x: model(x)[0])
    port = nn.Sequential([nn.RNN(cell(3), reverse=True), lambda h: h[:, -1]])
    fresh = port.init(jax.random.key(0), x)
    rules = drafted(old, bridge.jax.trace(fresh, x, call=port.apply), probes=False)
    assert_close(port.apply(bridge.jax.load(old, like=fresh, rules=rules), x), want[0])


def test_packed_variables():
    strategy, x = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), normal(2, 4)
    strategy._enable_packed_variable_in_eager_mode = True  # as every TPUStrategy has it
    with strategy.scope():
        kernel = tf.Variable(normal(4, 4))
    trace = bridge.tf.trace({"kernel": kernel}, x, call=lambda x: x @ kernel)
    assert "1 layer" in repr(trace)
    assert_close(outputs_of(trace), x @ kernel.numpy())


def test_convolutions_that_only_xla_runs():
    layers = [keras.layers.Conv3D(4, 2, groups=2), keras.layers.Conv3D(2, 2, data_format="channels_first")]
    model, x = keras.Sequential(layers), normal(1, 4, 4, 4, 4)
    want = model(x)
    assert_close(outputs_of(bridge.tf.trace(model, x)), want)
