import tracemalloc

import numpy as np
import pytest

import bridge
from bridge import Rule, Rules
from bridge.cli.main import main
from tests.frameworks import jax, jax_mesh, keras_like_slots, tf, tf_values, tf_write
from tests.support import VALUE, assert_holds, assert_same, in_memory, random_bits, write

A, B, C = (random_bits((4, 4), seed=seed) for seed in range(3))
EVERYTHING = """
[[rule]]
from = "enc/layer_{i}/kernel"
to = "params/blocks/kernel"
transpose = [1, 0]
stack = "i"

[[rule]]
from = "qkv"
to = ["q", "k", "v"]
split = { axis = 1, sizes = [1, 1, 2] }

[[rule]]
from = ["x/{n}", "y/{n}"]
to = "xy/{n}"
concatenate = 0
flip = [1]
reshape = { from = [8, 4], to = [2, -1] }

[[rule]]
from = "half/{rest*}"
to = "wide/{rest*}"
cast = { from = "float16", to = "float32" }
"""
SOURCE = {
    "enc/layer_0/kernel": A,
    "enc/layer_1/kernel": B,
    "qkv": C,
    "x/w": A,
    "y/w": B,
    "half/a/b": np.float16([1.5]),
    "same": C,
}
RESULT = {
    "params/blocks/kernel": np.stack([A.T, B.T]),
    "q": C[:, :1],
    "k": C[:, 1:2],
    "v": C[:, 2:],
    "xy/w": np.concatenate([A, B])[:, ::-1].reshape(2, 16),
    "wide/a/b": np.float32([1.5]),
    "same": C,
}


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_one_file_runs_both_ways(encoding, newline, tmp_path):
    file = tmp_path / "rules.toml"
    file.write_text(EVERYTHING, encoding, newline=newline)
    source, there, back = (str(path) for path in (write(tmp_path / "a", SOURCE, "tf"), tmp_path / "b", tmp_path / "c"))
    assert main(["convert", source, there, "--rules", str(file)]) == 0
    assert_holds(bridge.open(there), RESULT)
    assert main(["convert", there, back, "--rules", str(file), "--reverse", "--to", "tf"]) == 0
    assert_holds(bridge.open(back), SOURCE)
    assert bridge.diff(source, there, rules=file).equal
    rules = Rules.load(file)
    assert Rules.from_toml(rules.to_toml()) == rules == rules.inverse().inverse()


@pytest.mark.parametrize(
    "rules, message",
    [
        ('from = "a/{n}"\nto = "b"', r"two tensors land on 'b'.*rule 1"),
        ('from = "a/x"\nto = "c"', r"land on 'c'.*no rule.*rule 1"),
        ('from = "a/z"\nto = "b"', r"rule 1 \(from 'a/z'\) matches nothing.*closest"),
        ('from = "c"\ntranpose = [1, 0]', r"rule 1.*no field 'tranpose'; did you mean 'transpose'"),
        ('form = "c"\nto = "d"', r"rule 1.*did you mean 'from'"),
        ('from = "c"\ntranspose = "1,0"', r"rule 1.*list of integers"),
        ('from = "c"\ndrop = "yes"', r"rule 1.*true or false"),
        ('from = "c"\ntranspose = [0, 0]', r"rule 1.*on c.*each of its 2 axes"),
        ('from = "c"\nto = "{n}"', r"rule 1.*from does not have"),
        ('from = "a/{"\nto = "b"', r"rule 1.*stray brace"),
        ('from = "c"\nto = ["d", "e"]', r"rule 1.*makes 1 tensor and has 2 names"),
        ('from = "c"\nreshape = [5]', r"rule 1.*cannot be reshaped"),
        ('from = "n{i}"\nto = "n"\nstack = "i"', r"rule 1.*number 1 is missing"),
        ('from = "c"\nsteps = [{ tranpose = [1, 0] }]', r"rule 1.*did you mean 'transpose'"),
        ('from = "c"\nsteps = { transpose = [1, 0] }', r"rule 1.*steps must be a list"),
        ('from = "c"\nscale = 0', r"rule 1.*other than zero"),
        ('from = "c"\nto = ""', r"rule 1.*to is empty.*drop = true"),
        ("from = c", "line 2"),
    ],
)
def test_errors_name_the_rule(rules, message):
    with pytest.raises(bridge.RuleError, match=message):
        bridge.open(
            in_memory(dict.fromkeys(["a/x", "a/y", "c", "n0", "n2"], A)), rules=Rules.from_toml(f"[[rule]]\n{rules}")
        )


@pytest.mark.parametrize(
    "rule", [Rule("a", drop=True), Rule("{a}/w", "w"), Rule("a", reshape=[-1]), Rule("a", cast="int8")]
)
def test_what_cannot_be_reversed_says_which_rule(rule):
    with pytest.raises(bridge.RuleError, match="rule 2 .* cannot be reversed"):
        Rules([Rule("x", "y"), rule]).inverse()


def test_the_first_rule_wins_and_names_can_swap():
    rules = Rules([Rule("a", "b"), Rule("b", "a"), Rule("{any*}", "rest/{any*}")])
    assert_holds(bridge.open(in_memory({"a": A, "b": B, "c/d": C}), rules=rules), {"b": A, "a": B, "rest/c/d": C})


def test_slots_follow_their_variable(tmp_path):
    path = keras_like_slots(tmp_path / "c", A, B)
    rule = Rule("{layer*}/w", "params/{layer*}/kernel", transpose=[1, 0])
    assert_holds(
        bridge.open(path, rules=Rules([rule])), {"params/net/kernel": A.T, "optimizer/m/params/net/kernel": B.T}
    )
    dropping = Rules([rule, Rule("optimizer/{rest*}", drop=True)])
    assert_holds(bridge.open(path, rules=dropping), {"params/net/kernel": A.T})
    assert_holds(bridge.open(path, optimizer=False), {"net/w": A})
    as_optax = {"params/net/kernel": A.T, "opt/0/mu/net/kernel": B.T}
    by_table = Rules([rule], slots=[{"from": "optimizer/m", "to": "opt/0/mu", "to_root": "params"}])
    by_rule = Rules([rule, Rule("optimizer/m/{layer}/w", "opt/0/mu/{layer}/kernel")])
    for rules in (by_table, by_rule):
        assert_holds(bridge.open(path, rules=rules), as_optax)
        assert_holds(bridge.open(in_memory(as_optax), rules=rules.inverse()), {"net/w": A, "optimizer/m/net/w": B})


def test_dropping_the_optimizer_keeps_keras_3_weights_and_graph(tmp_path):
    import keras

    from tests.formats.test_tensorflow import trained

    old, new = trained(keras, "adam"), trained(keras, "adam")
    source = tf_write(tmp_path / "c", model=old, optimizer=old.optimizer)
    assert len(bridge.open(source, rules=Rules([Rule("optimizer/{rest*}", drop=True)]))) == len(old.weights)
    bridge.convert(source, tmp_path / "lean", to="tf", optimizer=False)
    tf.train.Checkpoint(model=new, optimizer=new.optimizer).read(str(tmp_path / "lean")).expect_partial()
    for a, b in zip(old.weights, new.weights):
        assert_same(a.numpy(), b.numpy())


def test_include_and_exclude():
    source = in_memory({"enc/0/w": A, "enc/1/w": B, "enc/1/b": B, "dec/w": C})
    assert list(bridge.open(source, include="enc", exclude=["*/b", "enc/0"])) == ["enc/1/w"]
    assert bridge.open(source, exclude="enc/0").tree()["enc"].keys() == {"1"}
    with pytest.raises(bridge.RuleError, match="exclude='encoder' matches nothing"):
        bridge.open(source, exclude="encoder")


def test_rules_on_live_objects_and_layouts(tmp_path):
    rules = Rules([Rule("w", "kernel", transpose=[1, 0], layout=["-", "x"])])
    bridge.tf.save(tmp_path / "a", {"w": tf.Variable(A)}, rules=rules)
    array = bridge.jax.load(tmp_path / "a", mesh=jax_mesh(x=4))["kernel"]
    assert array.sharding.spec == jax.P(None, "x")
    bridge.jax.save(tmp_path / "b", {"kernel": array}, rules=rules.inverse(), to="tf")
    assert_same(tf_values(tmp_path / "b")["w" + VALUE], A)
    assert bridge.open(tmp_path / "b")["w"].layout.spec == ("x", None)
    variable = tf.Variable(B)
    bridge.tf.restore(tmp_path / "b", {"kernel": variable}, rules=rules)
    assert_same(variable.numpy(), A.T)


def test_rules_stay_lazy(tmp_path):
    values = {f"l{i}": random_bits((2048, 2048), seed=i) for i in range(4)}
    source, rules = write(tmp_path / "a", values, "tf"), Rules([Rule("l{i}", "all", transpose=[1, 0], stack="i")])
    tracemalloc.start()
    bridge.convert(source, tmp_path / "b", rules=rules, memory="16MiB")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20
    assert_same(bridge.open(tmp_path / "b")["all"].read(), np.stack([value.T for value in values.values()]))


HEADS = """
[[rule]]
from = "qkv"
steps = [{ reshape = { from = [2, 24], to = [2, 4, 3, 2] } }, { transpose = [0, 2, 1, 3] },
         { reshape = { from = [2, 3, 4, 2], to = [2, 24] } }]

[[rule]]
from = "norm"
add = 1.0
scale = 8.0
"""


def test_steps_repeat_add_and_scale():
    source, rules = {"qkv": random_bits((2, 24)), "norm": np.float16([0.5, -2])}, Rules.from_toml(HEADS)
    there = bridge.open(source, rules=rules)
    permuted = source["qkv"].reshape(2, 4, 3, 2).transpose(0, 2, 1, 3).reshape(2, 24)
    assert_holds(there, {"qkv": permuted, "norm": np.float16([12, -8])})
    assert_holds(bridge.open(there, rules=rules.inverse()), source)
    assert Rules.from_toml(rules.to_toml()) == rules == rules.inverse().inverse()


def test_slots_follow_the_gradient_of_a_shifted_or_scaled_weight():
    def state(weight, mu, nu):
        return {"params/w": np.float32(weight), "opt/0/mu/w": np.float32(mu), "opt/0/nu/w": np.float32(nu)}

    rules = Rules([Rule("params/w", add=1, scale=2)])
    assert_holds(bridge.open(in_memory(state(3, 8, 8)), rules=rules), state(8, 4, 2))
    with pytest.raises(bridge.RuleError, match="give the slot a rule of its own"):
        bridge.open({"params": {"w": A}, "opt": [{"ema": {"w": A}}]}, rules=rules)


def test_integers_are_added_to_exactly_or_not_at_all():
    source = {"step": np.int64(2**62 + 1), "small": np.int8([127])}
    assert bridge.open(source, rules=Rules([Rule("step", add=1)]))["step"].read() == 2**62 + 2
    with pytest.raises(bridge.BridgeError, match="overflows int8"):
        bridge.open(source, rules=Rules([Rule("small", add=1)])).tree()
    for step in ({"add": 0.5}, {"scale": 2}):
        with pytest.raises(bridge.RuleError, match="cast it first"):
            bridge.open(source, rules=Rules([Rule("step", **step)]))


def test_a_float_that_overflows_is_an_error():
    with pytest.raises(bridge.BridgeError, match="overflows float16"):
        bridge.open({"w": np.float16([6e4])}, rules=Rules([Rule("w", scale=2)])).tree()
