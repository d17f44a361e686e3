"""The check measures strictly, probes beyond its input, and shows what it found."""

import html.parser
from unittest import mock

import numpy as np
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.mutation_study import TWINS, checked, outcome
from tests.migration.twin_models import IDS, normal

jnp = jax.numpy
X, W = normal(4, 4), normal(4, 4, 1)[::-1, :, 0] / 2


def after_kernel(last, x=X, w=W):
    return bridge.jax.trace({"w": w}, x, call=lambda p, x: last(x @ p["w"]))


def in_tf(last, x=X):
    w = tf.Variable(W)
    return bridge.tf.trace({"w": w}, x, call=lambda x: last(x @ w))


QUICK = {
    "perceptron": ["tanh gelu", "slope", "no skip", "softmax axis", "rms norm", "no clip"],
    "unet": ["counts padding", "nearest", "concatenation"],
    "decoder": ["rotary base", "rotary sign", "tiled key heads", "no scale", "not causal", "window off by one"],
    "recommender": ["temperature", "no mask", "empty row"],
    "tabular": ["not normalised", "no imputation", "negative amounts", "row of zeros", "boundary"],
    "bags": ["no mask", "not hashed", "not truncated"],
    "packed": ["interleaved", "unbiased", "post-norm", "merge", "epsilon outside", "segments as padding"],
    "adapted": ["alpha", "relu first", "backwards"],
}


@pytest.mark.parametrize("name", QUICK)
def test_a_right_port_passes_and_each_mistake_is_named(name):
    for spelling in ("", *TWINS[name].spellings):
        right = checked(name, spelling)
        assert right.ok, f"{spelling}: {right}"
    for mistake in QUICK[name]:
        found = outcome(name, mistake)
        assert found.is_named, f"{mistake}: {found.text}"


@pytest.mark.parametrize(
    "right, wrong",
    [
        (lambda h: h * np.float32([3000, 1, 1, 1e-3]), lambda h: h * np.float32([3000, 1, 1, 1.001e-3])),
        (lambda h: h + np.float32([25e4, 0, 0, 0]), lambda h: h + np.float32([25e6, 0, 0, 0])),
        (lambda h: h - np.float32([25e4, 0, 0, 0]), lambda h: h - np.float32([25e6, 0, 0, 0])),
        (lambda h: h.argmax(-1) + 1_000_000, lambda h: h.argmax(-1) + 1_000_001),
        (lambda h: h.argmax(-1) + 1e6, lambda h: h.argmax(-1) + 1e6 + 1),
        (lambda h: {"y": h, "aux": -h}, lambda h: {"y": h}),
        (lambda h: h, lambda h: h.astype(jnp.bfloat16).astype(jnp.float32) * 1.01),
        (lambda h: jnp.minimum(h, 50), lambda h: h),
    ],
    ids=["small column", "large", "large and negative", "integers", "ids as floats", "missing", "bfloat16", "clip"],
)
def test_what_a_loose_measure_would_pass_fails_on_the_given_input_alone(right, wrong):
    assert bridge.check(after_kernel(right), after_kernel(right), probes=False).ok
    assert not bridge.check(after_kernel(right), after_kernel(wrong), probes=False).ok


def test_masks_may_use_other_constants():
    def masked(constant):
        return after_kernel(lambda h: h + np.float32([0, 0, 0, constant]))

    assert bridge.check(masked(-1e4), masked(-np.inf), probes=False).ok


def test_an_argmax_hides_no_layer():
    doubled = bridge.jax.trace({"w": W}, X, call=lambda p, x: (2 * x @ p["w"]).argmax(-1))
    found = bridge.check(after_kernel(lambda h: h.argmax(-1)), doubled, probes=False)
    assert not found.ok and found.error == 0 and found.first.source == "w"


def test_no_layer_compared_is_no_pass():
    with pytest.warns(bridge.BridgeWarning, match="none of the weights"):
        closed = bridge.jax.trace({"w": 0 * W}, X, call=lambda p, x: x @ W)
    assert "no weight was compared" in str(bridge.check(after_kernel(lambda h: h), closed))


def test_nan_weights_are_named():
    broken = after_kernel(jnp.tanh, w=np.where(W > 0, np.nan, W))
    assert "the weights of the source hold NaN" in str(bridge.check(broken, broken))


def test_precision_is_reported_and_is_no_fault():
    narrow = bridge.jax.trace({"w": W.astype(jnp.bfloat16)}, X, call=lambda p, x: x.astype(jnp.bfloat16) @ p["w"])
    found = bridge.check(in_tf(lambda h: h), narrow, probes=False)
    assert found.ok and found.error < 1e-6 and "TF uses float32 and JAX bfloat16" in str(found)
    in_half = in_tf(lambda h: tf.tanh(tf.cast(h, tf.float16)))
    assert bridge.check(in_half, after_kernel(jnp.tanh), probes=False).error < 1e-6


def test_a_live_weight_is_not_unrounded():
    own = W.copy()
    assert bridge.check(after_kernel(jnp.tanh, w=W.astype(jnp.bfloat16)), after_kernel(jnp.tanh, w=own), probes=False)
    assert (own == W).all()


def test_tensor_float_32_is_off_only_while_a_check_runs():
    old, switch = in_tf(tf.tanh), tf.config.experimental.enable_tensor_float_32_execution
    with mock.patch.object(tf.config.experimental, "enable_tensor_float_32_execution", wraps=switch) as spy:
        assert bridge.check(old, after_kernel(jnp.tanh), probes=False).ok
    assert spy.call_args_list[0] == mock.call(False) and tf.config.experimental.tensor_float_32_execution_enabled()


def test_the_tolerance_follows_the_rounding():
    def allowed(last):
        return bridge.check(after_kernel(last), after_kernel(last), probes=False).layers[-1].allowed

    assert allowed(lambda h: jnp.sin(1000 * h)) > 100 * allowed(lambda h: h)


def test_examples_and_probes_reach_what_the_traced_input_does_not():
    old, new = after_kernel(lambda h: h), after_kernel(lambda h: jnp.where(jnp.arange(len(h))[:, None] < 4, h, 0))
    alone = bridge.check(old, new, probes=False)
    assert alone.ok and "not tried: any probe, since probes=False" in alone.covered
    assert "on inputs of the shape (5, 4)" in str(bridge.check(old, new))
    with pytest.warns(bridge.BridgeWarning, match=r"on inputs\[1\]"):
        bridge.suggest(old, like=new, inputs=[(-X,), (normal(5, 4),)], probes=False)


def test_what_both_models_mask_may_differ():
    def trace(at_padding):
        def call(p, ids):
            return at_padding(p["table"][ids] @ p["w"], ids[..., None] == 0)

        return bridge.jax.trace({"table": normal(16, 4), "w": W}, IDS, call=call)

    shifted, zeroed = trace(jnp.add), trace(lambda h, is_padding: jnp.where(is_padding, 0, h))
    assert bridge.check(shifted, zeroed).ok
    not_masked, with_nan = trace(lambda h, is_padding: h), trace(lambda h, is_padding: jnp.where(is_padding, np.nan, h))
    for old, new in ((shifted, not_masked), (shifted, with_nan), (zeroed, shifted)):
        assert "on inputs padded at the end" in str(bridge.check(old, new))


def test_an_input_that_the_port_never_reads_is_a_fault():
    def trace(call):
        return bridge.jax.trace({"w": W}, X, np.float32(0), call=call)

    found = bridge.check(trace(lambda p, x, shift: x @ p["w"] + shift), trace(lambda p, x, _: x @ p["w"]))
    assert not found.ok and "the source reads it, and the target does not" in str(found)


def test_positions_that_skip_the_padding_are_probed_with_it():
    def trace(positions):
        tree = {"table": normal(16, 4), "positions": normal(9, 4), "w": W}
        return bridge.jax.trace(
            tree, IDS + 1, call=lambda p, x: (p["table"][x] + p["positions"][positions(x)]) @ p["w"]
        )

    skipping, counting = trace(lambda ids: (ids != 1).cumsum(1)), trace(lambda ids: (ids * 0 + 1).cumsum(1))
    assert "padded" in str(bridge.check(skipping, counting))


def test_the_bound_on_the_index_of_a_switch_is_no_clip():
    chosen = after_kernel(lambda h: jax.lax.switch(h[0, :2].argmax(), [jnp.sin, jnp.cos], h))
    assert bridge.check(chosen, after_kernel(lambda h: jnp.where(h[0, 0] >= h[0, 1], jnp.sin(h), jnp.cos(h)))).ok


def test_a_clip_on_a_weight_counts_though_no_weight_reaches_it():
    def trace(last):
        return bridge.jax.trace({"w": W, "t": np.float32(1)}, X, call=lambda p, x: x @ p["w"] * last(jnp.exp(p["t"])))

    assert "the source clips a weight at 100" in str(bridge.check(trace(lambda t: t.clip(max=100)), trace(lambda t: t)))


def test_a_layer_that_gives_more_rows_than_are_used_is_not_blamed_for_a_later_fault():
    def trace(middle):
        return bridge.jax.trace({"a": W, "b": W.T}, normal(8, 4), call=lambda p, x: middle(x, p["a"]) @ p["b"])

    found = bridge.check(trace(lambda x, a: jnp.tanh(x[1:] @ a)), trace(lambda x, a: jax.nn.relu((x @ a)[1:])))
    assert found.first.source == "b" and "tanh in the source and relu in the target" in str(found)


def test_a_decoder_gets_longer_inputs_though_its_encoder_takes_one_length():
    def trace(last):
        def call(p, sound, ids):
            return last(p["table"][ids] @ p["w"]) + (sound + normal(16, 4)).mean(1, keepdims=True) @ p["v"]

        return bridge.jax.trace({"table": normal(16, 4), "w": W, "v": W.T}, normal(2, 16, 4), IDS, call=call)

    assert not bridge.check(trace(lambda h: h), trace(lambda h: h * (jnp.arange(h.shape[1]) < 40)[:, None])).ok


@pytest.mark.parametrize(
    "inputs, cause", [(X, "a list of examples"), ([(X, X)], "arrays at 0, 1"), ([(X[:, :3],)], "no input of the first")]
)
def test_a_bad_example_is_an_error(inputs, cause):
    with pytest.raises(bridge.BridgeError, match=cause):
        bridge.check(after_kernel(jnp.tanh), after_kernel(jnp.tanh), inputs=inputs)


def test_a_refused_probe_and_a_changed_call_are_listed_and_are_no_fault():
    fixed = bridge.check(after_kernel(lambda h: h), after_kernel(lambda h: h.reshape(4, 4)))
    assert fixed.ok and "the target refuses it" in str(fixed.covered)
    factor = 1
    late = after_kernel(lambda h: h * factor)
    factor = 2
    found = bridge.check(after_kernel(lambda h: h), late)
    assert found.ok and "has changed since it was traced" in str(found.covered)


def test_only_the_weights_that_a_check_reached_count_as_tested():
    tree = {"table": normal(16, 4), "w": W, "unused": W, "dead": W}

    def call(p, ids):
        return p["table"][ids] @ p["w"] + jnp.zeros_like(p["table"][ids]) * p["table"][ids] @ p["dead"]

    trace = bridge.jax.trace(tree, IDS, call=call)
    assert bridge.suggest(trace, like=trace, probes=False).check.tested.target == {"table", "w"}


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.links = set(), set()
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.names.add(name)
        self.links |= {value for key, value in attributes if key in ("href", "src")}


def test_the_table_and_the_page(tmp_path):
    name = '<script src="x">'

    def trace(middle):
        return bridge.jax.trace({"a": W, name: W}, X, call=lambda p, x: middle(x @ p["a"]) @ p[name])

    found = bridge.check(trace(jnp.tanh), trace(jax.nn.relu))
    assert [(row.source, row.status) for row in found.layers] == [
        ("a", "agrees"), (name, "differs first"), ("the output", "differs"),
    ]  # fmt: skip
    assert found.layers[0].error <= found.layers[0].allowed < found.layers[1].error
    assert found.layers[1].probe == "the traced input" and "differs first" in str(found.layers)
    found.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert found._repr_html_() in page and html.escape(name) in page
    assert "script" not in Tags(page).names and Tags(page).links == {"data:,", "#first-difference"}
    with pytest.raises(bridge.BridgeError, match="cannot write the report"):
        found.save(tmp_path / "absent" / "report.html")
