"""Quantized weights and LoRA's factors, against what Keras computes with them."""

import keras
import numpy as np
import pytest

import bridge
from bridge import Rule, Rules

TOKENS = np.arange(8).reshape(2, 4)


def network():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(9, 5, embeddings_initializer="normal", name="embed")(tokens)
    x = keras.layers.Dense(5, name="square")(x)
    x = keras.layers.EinsumDense("abc,cde->abed", (4, 3, 3), name="heads")(x)
    return keras.Model(tokens, keras.layers.Dense(7, name="fc")(x))


def real_weights(model):
    """Each kernel as Keras itself applies it: its layer's answer to the identity, with activations left in floats."""
    for layer in model.layers:
        layer.inputs_quantizer = None
    embed, square, heads, fc = model.layers[1:]
    rows = np.repeat(np.eye(5, dtype="f4")[:, None], 4, 1)
    return {
        "embed": {"embeddings": np.asarray(embed(np.arange(9)))},
        "square": {"kernel": np.asarray(square(rows))[:, 0], "bias": np.zeros(5, "f4")},
        "heads": {"kernel": np.asarray(heads(rows))[:, 0].swapaxes(1, 2)},
        "fc": {"kernel": np.asarray(fc(np.eye(3, dtype="f4")[:, None, None]))[:, 0, 0], "bias": np.zeros(7, "f4")},
    }


def assert_close(found, wanted):
    for layer, weights in wanted.items():
        for name, values in weights.items():
            np.testing.assert_allclose(found[layer][name], values, atol=1e-6, err_msg=f"{layer}/{name}")


def quantized(mode, path):
    model = network()
    if mode == "int8":
        model.quantize("int8")
    else:
        config = getattr(getattr(keras, "quantizers", None), "Int4QuantizationConfig", None)
        if config is None:
            pytest.skip("this Keras has no int4")
        model.quantize(config=config(block_size=2 if mode == "int4 in groups" else None))
    model.save(path)
    return model


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "m.keras"
    return path, real_weights(quantized("int8", path))


@pytest.mark.parametrize("mode", ["int8", "int4", "int4 in groups"])
def test_converts_as_stored_and_a_cast_dequantizes(mode, tmp_path):
    source = tmp_path / "m.keras"
    wanted = real_weights(quantized(mode, source))
    formats = ("orbax", "tf", "safetensors", "npz", "flax")
    for to in formats:
        bridge.convert(source, tmp_path / to, to=to)
        assert bridge.diff(source, tmp_path / to).equal
    for path in (source, *(tmp_path / to for to in formats)):
        with pytest.raises(bridge.MismatchError, match="quantized.*cast=True dequantizes") as caught:
            bridge.jax.load(path, like=wanted)
        assert "partial" not in str(caught.value)
        assert_close(bridge.jax.load(path, like=wanted, cast=True), wanted)
    piece = bridge.open(source, rules=Rules([Rule("fc/kernel", to="fc/kernel", cast="float32")]))["fc/kernel"]
    np.testing.assert_allclose(piece[1:, 3:6], wanted["fc"]["kernel"][1:, 3:6], atol=1e-6)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_with_no_configuration_the_codes_show_their_width(mode, tmp_path):
    config = getattr(getattr(keras, "quantizers", None), "Int4QuantizationConfig", None)
    if config is None:
        pytest.skip("this Keras has no int4")
    dense, embed = keras.layers.Dense(1, use_bias=False, name="fc"), keras.layers.Embedding(3, 6, name="embed")
    model = keras.Model(tokens := keras.Input((), dtype="int32"), dense(embed(tokens)))
    model.quantize(**({"mode": mode} if mode == "int8" else {"config": config(block_size=None)}))
    model.save_weights(path := tmp_path / "m.weights.h5")
    dense.inputs_quantizer = None
    wanted = {"fc": {"kernel": np.asarray(dense(np.eye(6, dtype="f4")))}}
    assert_close(bridge.jax.load(path, like=wanted, include="fc", cast=True), wanted)
    as_floats = Rules([Rule("embed/embeddings", to="table", cast="float32")])
    if mode == "int8":
        np.testing.assert_allclose(bridge.open(path, rules=as_floats)["table"].read(), embed(np.arange(3)), atol=1e-6)
    else:  # its rows could have had five values or six
        with pytest.raises(bridge.RuleError, match="does not say how its scales apply"):
            bridge.open(path, rules=as_floats)


def test_scales_follow_their_weight_through_rules_and_selection(int8, tmp_path):
    path, wanted = int8
    rules = Rules([Rule("square/kernel", to="linear/weight", transpose=[1, 0])])
    like = {"linear": {"weight": wanted["square"]["kernel"].T}}
    for include in ("square/kernel*", "square/kernel"):
        assert_close(bridge.jax.load(path, like=like, rules=rules, include=include, cast=True), like)
    bridge.convert(path, tmp_path / "moved", rules=rules, include="square/kernel*")
    with pytest.raises(bridge.MismatchError, match="does not say how its scales apply"):
        bridge.jax.load(tmp_path / "moved", like=like, cast=True, partial=True)


def test_a_draft_for_a_float_model_needs_no_rule_for_scales(int8):
    path, wanted = int8
    like = {"params": {"fc": wanted["fc"]}}
    rules = bridge.suggest(path, like=like, include="fc", pairs={"fc": "params/fc"})
    assert_close(bridge.jax.load(path, like=like, rules=rules, cast=True)["params"], like["params"])


def test_floats_are_not_cut_down_to_a_quantized_target(int8, tmp_path):
    path, wanted = int8
    with pytest.raises(bridge.MismatchError, match="the target is quantized"):
        bridge.convert(wanted, tmp_path / "out.keras", like=path, cast=True, partial=True)


def test_scales_of_an_unknown_library_are_not_guessed_at():
    stored = {"fc": {"weight": np.ones((2, 2), "i1"), "weight_scale": np.ones(2, "f4")}}
    with pytest.raises(bridge.MismatchError, match="quantized"):
        bridge.jax.load(stored, like={"fc": {"weight": np.ones((2, 2), "f4")}}, cast=True, partial=True)


@pytest.mark.parametrize(
    ("stored", "like"),
    [
        ({"w": np.ones(2, "i1")}, {"w": np.ones(2, "f4")}),
        ({"w": np.ones(2, "f4")}, {"w": np.ones(2, "i1")}),
        ({"n": np.int32(300)}, {"n": np.int8(0)}),
        ({"w": np.ones(2, "f4"), "adapter": np.ones(2, "f4")}, {"w": np.ones(2, "f4")}),
        ({"w": np.ones(2, "f4"), "old": np.ones(2, "f4")}, {"w": np.ones(2, "f4"), "new": np.ones(2, "f4")}),
    ],
)
def test_no_advice_that_would_give_a_wrong_model(stored, like):
    with pytest.raises(bridge.MismatchError) as caught:
        bridge.jax.load(stored, like=like)
    assert "=True" not in str(caught.value)


def test_nnx_factors_merge_unless_they_are_left_out():
    kernel, a, b = np.eye(3, dtype="f4"), np.ones((3, 1), "f4"), np.float32([[1, 2, 3]])
    stored = {"fc": {"kernel": kernel, "lora": {"lora_a": a, "lora_b": b}}}
    plain = {"fc": {"kernel": kernel}}
    assert_close(bridge.jax.load(stored, like=plain), {"fc": {"kernel": kernel + a @ b}})
    assert_close(bridge.jax.load(stored, like=plain, exclude="fc/lora"), plain)
    assert_close(bridge.jax.load(stored, like=stored), plain)
    wrapped = {"base_module": {"kernel": kernel}, "lora_a": a, "lora_b": b}
    assert_close(
        bridge.jax.load(wrapped, like={"base_module": plain["fc"]}), {"base_module": {"kernel": kernel + a @ b}}
    )
