"""What a call that JAX compiled does to its inputs and outputs, as its export shows it."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from jax.experimental import jax2tf
from jaxlib.mlir.dialects import stablehlo

import bridge
from bridge.core.errors import Malformed
from bridge.formats.tensorflow import compiled_steps, suspect_constants
from bridge.formats.tensorflow.compiled_program import CompiledProgram
from tests.frameworks import jax, tf
from tests.support import run_on_the_jax_backend

X = np.float32([[1, 2, 4], [3, 5, 0]])
SPEC = tf.TensorSpec(X.shape)


def network(w, x):
    y = jax.jit(lambda x: (x / 255 - np.float32([1, 2, 3])) * 2)(x)
    y, _ = jax.lax.scan(lambda state, _: (jax.numpy.tanh(state @ w) + 0.5, 0), y, None, length=2)
    y = jax.lax.cond(y.sum() > 0, lambda: y * 3, lambda: y)
    return jax.nn.gelu(y).mean(1) * 7.5 + 4, jax.nn.sigmoid(y), jax.nn.hard_sigmoid(y)


@pytest.fixture(scope="module")
def exported():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), "float32")
    return jax.export.export(jax.jit(network))(np.ones((3, 3), "f"), x)


@pytest.mark.parametrize("version", [None, "0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0"])
def test_the_steps_are_found_in_every_version_of_the_format(exported, version):
    module = exported.mlir_module_serialized
    if version:
        module = stablehlo.serialize_portable_artifact_str(exported.mlir_module(), version)
    program = CompiledProgram(module)
    found = compiled_steps.outer_steps(program, program.arguments[-1:], True)
    first, last = ([(operator, by.read().tolist()) for operator, by in steps] for steps in found[:2])
    assert first == [("/", 255), ("-", [1, 2, 3]), ("*", 2)]
    assert last == [("*", 7.5), ("+", 4)]


def test_damage_is_a_clear_error(exported):
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(400):
        module = np.frombuffer(exported.mlir_module_serialized, np.uint8).copy()
        module[random.integers(4, len(module), 3)] = random.integers(0, 256, 3)
        refused += 1
        with suppress(Malformed):
            program = CompiledProgram(module.tobytes())
            compiled_steps.outer_steps(program, program.arguments[-1:], True)
            list(suspect_constants.of_compiled_call(program, program.arguments[-1:], (), True))
            program = CompiledProgram(module.tobytes(), with_layers=True)
            list(map(program.settings, program.made))
            refused -= 1
    assert refused


def module_of(compute, wrap=lambda compute: compute):
    found = tf.Module()
    found.w = tf.Variable(tf.random.normal((3,)))
    call = wrap(compute)
    found.serve = tf.function(lambda x: call(found.w, x), [SPEC], autograph=False)
    return found


def compiled(compute, path):
    module = module_of(compute, lambda compute: jax2tf.convert(compute, with_gradient=False))
    tf.saved_model.save(module, str(path), options=tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    return path


@pytest.mark.parametrize("other", [lambda w, x: x / 127.5 * w + 2.5, lambda w, x: x / 255 * w + 3.5])
def test_a_model_in_tf_must_have_the_same(other, tmp_path):
    def compute(w, x):
        return x / 255 * w + 2.5

    export = compiled(compute, tmp_path / "export")
    bridge.tf.restore(export, same := module_of(compute))
    loaded = tf.saved_model.load(str(export))
    np.testing.assert_allclose(same.serve(X), loaded.serve(X), rtol=1e-6)
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(export, module_of(other))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.save(tmp_path / "refused", module_of(other), like=export)


STD = np.float32([3, 5, 7])
UNLIKE = {
    "moved": (lambda w, x: jax.numpy.tanh(x / 255 * w), lambda w, x: jax.numpy.tanh(x * w) / 255),
    "factor for divisor": (lambda w, x: x / STD * w, lambda w, x: x * STD * w),
    "bounds": (lambda w, x: x.clip(-1, 1) * w, lambda w, x: x.clip(-2, 2) * w),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_and_another_export_must_use_them_alike(case, tmp_path):
    computes = (UNLIKE[case][0], *UNLIKE[case])
    source, same, other = (compiled(compute, tmp_path / str(at)) for at, compute in enumerate(computes))
    assert bridge.convert(source, tmp_path / "new", like=same).tensors
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "refused", like=other)


def test_so_must_keras_on_jax(tmp_path):
    run_on_the_jax_backend("-m", __name__, tmp_path)


if __name__ == "__main__":
    import keras
    from keras import layers

    def adapted():
        (layer := layers.Normalization()).adapt(X)
        return layer

    def model(make):
        body = [make(), layers.Dense(2, "sigmoid", name="score")]
        return keras.Sequential([keras.Input((3,)), *(body[::-1] if make in ON_OUTPUTS else body)])

    def clip(bound):
        return layers.Lambda(lambda x: keras.ops.clip(x, -bound, bound))

    def scale(factor):
        return layers.Lambda(lambda x: x * factor)

    def masked(kept):
        body = [layers.Dense(4), layers.Lambda(lambda h: h if kept is None else keras.ops.where(kept, h, 0))]
        return keras.Sequential([keras.Input((3,)), *body, layers.Dense(2)])

    masked(None).export(dense := str(Path(sys.argv[1], "dense")), verbose=False)
    with pytest.raises(bridge.MismatchError, match="which the target's graph lacks"):
        bridge.jax.save(f"{dense}-refused", masked(np.array([True, False, False, True])), like=dense)

    ON_OUTPUTS = (lambda: layers.Rescaling(50.0), lambda: layers.Identity())
    UNLIKE = [
        ON_OUTPUTS,
        (lambda: layers.Rescaling(1 / 255), layers.Identity),
        (lambda: layers.Normalization(None, 2.5, 3.0), lambda: layers.Normalization(None, 0.0, 3.0)),
        (lambda: layers.Lambda(lambda x: x / 255), lambda: layers.Lambda(lambda x: x / 127.5)),
        (lambda: clip(3), lambda: clip(5)),
        (lambda: scale(255.0), lambda: scale(1.0)),  # which 255 might have been worked out from
        (lambda: layers.Normalization(None, 3.0, 3.0), lambda: layers.Normalization(None, 0.0, 3.0)),
        (lambda: layers.Normalization(None, 2.5, 3.0, invert=True), None),
        (adapted, None),
    ]
    for number, (make, make_other) in enumerate(UNLIKE):
        (source := model(make)).export(export := str(Path(sys.argv[1], str(number))), verbose=False)
        np.testing.assert_array_equal(bridge.jax.load(export, like=model(make))(X), source(X))
        if make_other:
            with pytest.raises(bridge.MismatchError, match="outside its variables"):
                bridge.jax.load(export, like=model(make_other))
            with pytest.raises(bridge.MismatchError, match="outside its variables"):
                bridge.jax.save(f"{export}-refused", model(make_other), like=export)
