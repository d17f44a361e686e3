"""Trains a model on a DTensor mesh, finds the rules to its JAX twin by tracing, continues there, and comes back."""

import os
import tempfile
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

import bridge

RATE, STEPS = 0.05, 50
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 8)).astype(np.float32)
Y = np.sin(X[:, :1] + X[:, 1:2])


class Model(tf.Module):
    def __init__(self, mesh: dtensor.Mesh) -> None:
        self.replicated = dtensor.Layout.replicated(mesh, rank=2)
        self.hidden = self._weight((8, 32), dtensor.Layout(["data", "model"], mesh))
        self.output = self._weight((32, 1), dtensor.Layout(["model", dtensor.UNSHARDED], mesh))

    @staticmethod
    def _weight(shape: tuple[int, int], layout: dtensor.Layout) -> dtensor.DVariable:
        return dtensor.DVariable(dtensor.relayout(tf.constant(RANDOM.normal(0, 0.3, shape), tf.float32), layout))

    def __call__(self, x: Any) -> tf.Tensor:
        x = dtensor.relayout(tf.convert_to_tensor(x), self.replicated)
        return dtensor.relayout(tf.tanh(x @ self.hidden) @ self.output, self.replicated)

    @tf.function
    def train(self, y: tf.Tensor) -> None:
        weights = [self.hidden, self.output]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(X) - y))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(RATE * gradient)


def predict(params: dict[str, jax.Array], x: Any = X) -> jax.Array:
    """The same model, with other names and its kernels the other way round."""
    return jax.numpy.tanh(x @ params["w0"].T) @ params["w1"].T


@jax.jit
def train(params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    gradients = jax.grad(lambda p: ((predict(p) - Y) ** 2).mean())(params)
    return jax.tree.map(lambda weight, gradient: weight - RATE * gradient, params, gradients)


def report(when: str, old: bridge.Trace, params: dict[str, jax.Array]) -> None:
    found = bridge.check(old, bridge.jax.trace(params, X, call=predict), probes=False)
    print(f"{when}: loss {((predict(params) - Y) ** 2).mean():.4f}. On the trained weights, {found}")
    if not found.ok:
        raise SystemExit(1)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 8)

    model = Model(dtensor.create_mesh([("data", 4), ("model", 2)], device_type="CPU"))
    y = dtensor.relayout(tf.constant(Y), model.replicated)
    for _ in range(STEPS):
        model.train(y)

    fresh = {"w0": np.zeros((32, 8), np.float32), "w1": np.zeros((1, 32), np.float32)}
    old = bridge.tf.trace(model, X, train=lambda: model.train(y))
    rules = bridge.suggest(old, like=bridge.jax.trace(fresh, X, call=predict, train=train))
    print(f"The rules, from tracing both models:\n\n{rules}\nOn random weights, {rules.check}")

    with tempfile.TemporaryDirectory() as folder:
        bridge.tf.save(f"{folder}/from_tf", model)
        params = bridge.jax.load(f"{folder}/from_tf", rules=rules, mesh=bridge.Mesh({"data": 2, "model": 4}))
        print(f"TF's layout:  {bridge.tf.from_dtensor(model.hidden.layout)}")
        print(f"JAX's layout: {bridge.jax.from_sharding(params['w0'].sharding, 2)}")
        report(f"{STEPS} steps in TF, then loaded in JAX", old, params)

        for _ in range(STEPS):
            params = jax.block_until_ready(train(params))  # queued steps can starve 8 CPU devices of threads
        bridge.jax.save(f"{folder}/from_jax", params)
        bridge.tf.restore(f"{folder}/from_jax", model, rules=rules.inverse())
        report(f"{STEPS} more in JAX, then restored in TF", old, params)


if __name__ == "__main__":
    main()
