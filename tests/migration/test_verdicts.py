"""Rules that are not proved need `accept()`, and a check proves only what it tested."""

import numpy as np
import pytest

import bridge
from bridge import Rules
from bridge.cli.main import main
from tests.frameworks import jax, tf_raw_write
from tests.migration.test_drafting import layers, values
from tests.support import assert_same

X = values(3, 4)


def traced(tree, used, role="kernel", layout=lambda kernel: kernel):
    def call(tree, x):
        for name in used.split():
            x = jax.numpy.tanh(x @ layout(tree[name][role]))
        return x

    return bridge.jax.trace(tree, X, call=call)


def kernels(names, role="kernel"):
    return {name: {role: values(4, 4)} for name in names.split()}


@pytest.fixture(scope="module")
def swapped():
    old, new = traced(kernels("a b"), "a b"), traced(kernels("p q"), "p q")
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        return old, new, bridge.suggest(old, like=new, pairs={"a": "q", "b": "p"})


def test_a_failed_check_travels_with_its_rules(swapped):
    old, new, rules = swapped
    from_file = Rules.from_toml(rules.to_toml())
    assert not from_file.check.ok and str(from_file.check) == str(rules.check)
    for source, failed in ((old, rules), (old, from_file), (new, rules.inverse())):
        with pytest.raises(bridge.RuleError, match=r"(?s)failed their check.*accept\(\).*outputs differ"):
            bridge.open(source, rules=failed)
    with pytest.raises(bridge.RuleError, match="failed their check"):
        bridge.open(old, rules=bridge.suggest(bridge.open(old), like=bridge.open(new), rules=rules))


def test_accepted_rules_keep_their_verdict_and_apply(swapped):
    old, _, rules = swapped
    accepted = Rules.from_toml(rules.accept().to_toml())
    assert not rules.accepted and rules.accept().check is rules.check and not accepted.check.ok
    assert_same(bridge.open(old, rules=accepted)["q/kernel"].read(), bridge.open(old)["a/kernel"].read())


def test_a_check_and_a_dry_run_take_any_rules(swapped, tmp_path):
    old, new, rules = swapped
    assert not bridge.check(old, new, rules=rules).ok
    assert "failed their check" in str(bridge.convert(old, tmp_path / "out", rules=rules, dry_run=True))


def test_accepting_answers_no_question():
    rules = bridge.suggest(layers("a b"), like=layers("p q"))
    with pytest.raises(bridge.RuleError, match="undecided"):
        bridge.open(layers("a b"), rules=rules.accept())


def test_a_new_guess_is_not_accepted_with_the_given_rules():
    given = Rules(assumed=["an old guess"]).accept()
    assert bridge.suggest(layers("a"), like=layers("a"), rules=given).accepted
    assert not bridge.suggest(layers("a"), like=layers("b"), rules=given).accepted


def test_the_shell_accepts_when_drafting_or_when_converting(tmp_path, capsys):
    source, like, file, out = (str(tmp_path / name) for name in ("a", "b", "rules.toml", "out"))
    bridge.convert(layers("head"), source)
    bridge.convert(layers("top"), like)
    draft = ["map", source, "--like", like, "-o", file, "--overwrite"]
    convert = ["convert", source, out, "--rules", file, "--overwrite"]
    assert (main(draft), main(convert)) == (0, 2)
    assert "head = top: paired as the only ones" in capsys.readouterr().err
    assert (main([*convert, "--dry-run"]), main([*convert, "--accept"])) == (0, 0)
    assert (main([*draft, "--accept"]), main(convert)) == (0, 0)


def test_a_check_leaves_the_guess_about_a_layer_that_it_did_not_reach():
    old = traced(kernels("body pooler"), "body")
    rules = bridge.suggest(old, like=traced(kernels("body value_head"), "body"))
    assert rules.check.ok and len(rules.assumed) == 1 and "pooler = value_head" in rules.assumed[0]
    assert not bridge.suggest(old, like=traced(kernels("body pooler"), "body")).assumed


def test_an_unused_square_kernel_is_in_doubt_where_the_used_ones_are_transposed():
    old = traced(kernels("body aux"), "body")
    rules = bridge.suggest(old, like=traced(kernels("body aux", "w"), "body", "w", jax.numpy.transpose))
    assert rules.check.ok and [line.partition(":")[0] for line in rules.assumed] == ["aux/kernel = aux/w"]


def test_a_square_kernel_is_in_doubt_where_another_fits_only_transposed():
    rules = bridge.suggest(layers("proj fc", fc=(4, 6)), like=layers("proj") | {"fc": {"kernel": values(6, 4)}})
    assert any(line.startswith("proj/kernel = proj/kernel") for line in rules.assumed)


def test_a_weight_is_not_dropped_on_a_note():
    old = layers("a b", b=(4, 6))
    rules = bridge.suggest(old, like=layers("b"), pairs={"a": "b"})
    assert "b/kernel" in rules.assumed[0] and "left behind" in rules.assumed[0]


def test_a_dense_layer_that_may_take_a_flattened_image_is_a_guess(tmp_path):
    def model(rows):
        return {"conv": {"kernel": values(3, 3, 2, 5)}, "head": {"kernel": values(rows, 7)}}

    for rows, is_flattened in ((20, True), (5, False)):
        flat = {f"{name}/kernel": layer["kernel"] for name, layer in model(rows).items()}
        rules = bridge.suggest(tf_raw_write(str(tmp_path / str(rows)), flat), like=model(rows))
        assert any("flattened image" in line for line in rules.assumed) == is_flattened


def test_pairs_mean_on_traces_what_they_mean_on_trees():
    old = traced(kernels("fc1 fc2 fc3"), "fc1 fc2")
    new = traced(kernels("fc0 fc1 fc2"), "fc0 fc1")
    rules = bridge.suggest(old, like=new, pairs={"fc{i}": "fc{i-1}"})
    assert rules.check.ok and not rules.assumed
    assert_same(bridge.open(old, rules=rules)["fc2/kernel"].read(), bridge.open(old)["fc3/kernel"].read())
    for pairs, cause in (({"fc{i}": "fc0"}, "taken"), ({"fc{i}": "fc{j}"}, "uses {j}"), ({"gc1": "fc0"}, "no layer")):
        with pytest.raises(bridge.RuleError, match=cause):
            bridge.suggest(old, like=new, pairs=pairs)


@pytest.mark.parametrize("name", ["\udc80", "{\udc80}", "{U+DC80}", 'a"\n\x1b[31m\x7f', "'''\\", "层 \U0001f600"])
def test_names_and_notes_stay_text_in_a_rules_file(name, tmp_path):
    source = {name: {"kernel": np.ones((2, 3), "f4")}}
    bridge.suggest(source, like={"other": source[name]}).accept().save(tmp_path / "rules.toml")
    assert (tmp_path / "rules.toml").read_text(encoding="utf-8").replace("\n", "").isprintable()
    assert list(bridge.open(source, rules=tmp_path / "rules.toml")) == ["other/kernel"]
