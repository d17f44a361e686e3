"""What a draft asks, assumes and is given, on plain trees."""

import sys

import numpy as np
import optax
import pytest

import bridge
from bridge import Rule, Rules
from bridge.cli.main import main
from bridge.formats import numpy_trees
from bridge.migration.correspondence import Correspondence, Guess, Note, WeightGroup
from bridge.migration.rules_draft import Evidence, RulesDraft
from bridge.rules.language import Undecided
from bridge.rules.rule_record import RuleRecord
from tests.frameworks import jax
from tests.support import assert_same

RANDOM = np.random.default_rng(0)


def values(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def layers(names, **shapes):
    return {
        n: {"kernel": values(*shapes.get(n, (4, 4))), "bias": values(shapes.get(n, (4,))[-1])} for n in names.split()
    }


def with_adam(params):
    return {
        "params": params,
        "opt_state": jax.tree.map(lambda x: x + 3 if x.ndim == 0 else values(*x.shape), optax.adam(1).init(params)),
    }


def loaded(source, like, rules, **options):
    return bridge.jax.load(
        jax.tree.map(np.asarray, source), like=like, rules=Rules.from_toml(rules.accept().to_toml()), **options
    )


def assert_trees(got, want):
    jax.tree.map(assert_same, got, want)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (layers("fc1 fc2 fc3 output"), layers("fc0 fc1 fc2 fc3")),
        (layers("fc0 fc1 fc2 fc3"), layers("fc1 fc2 fc3 output")),
        (layers("stem fc0 fc1"), layers("fc0 fc1 fc2")),
        (layers("fc1 fc2"), layers("fc0 fc1 fc2")),
        (layers("stem fc1 fc2 fc3", stem=(2, 4), fc3=(4, 3)), layers("fc1 fc2 fc3 head", fc1=(2, 4), head=(4, 3))),
    ],
)
def test_a_series_that_may_be_offset_is_a_question(ours, theirs):
    rules = bridge.suggest(ours, theirs)
    assert any("different starts" in entry.why for entry in rules.undecided)
    assert not any(entry.startswith("fc") and " = fc" in entry for entry in rules.assumed)


def test_a_series_whose_shapes_rule_out_an_offset_is_not():
    ours = layers("fc0 fc1 fc2 head", fc0=(2, 4), head=(4, 3))
    like = layers("fc0 fc1 fc2 fc3", fc0=(2, 4), fc3=(4, 3))
    rules = bridge.suggest(ours, like)
    assert rules.assumed == rules.inverse().assumed == ("head = fc3: paired as the only ones of their kind and shape",)
    assert Rules.from_toml(rules.to_toml()) == rules and rules.paired == (4, 4)
    assert_trees(list(loaded(ours, like, rules).values()), list(ours.values()))


def test_pairs_take_placeholders():
    ours, like = layers("fc1 fc2 fc3 output"), layers("fc0 fc1 fc2 fc3")
    rules = bridge.suggest(ours, like, pairs={"fc{i}": "fc{i-1}", "output": "fc3"})
    assert not rules.assumed
    assert_trees(list(loaded(ours, like, rules).values()), list(ours.values()))
    ours, like = layers("a_0 a_1 b_0 b_1"), layers("p_0 p_1 q_0 q_1")
    got = loaded(ours, like, bridge.suggest(ours, like, pairs={"a_{i}": "q_{i}", "b_{i}": "p_{i}"}))
    assert_trees([got["q_1"], got["p_0"]], [ours["a_1"], ours["b_0"]])


@pytest.mark.parametrize(
    "pairs, message",
    [
        ({"c_{i}": "p_{i}"}, "no layer 'c_{i}'"),
        ({"a_{i}": "p_{i+1}"}, "no layer 'p_2' to pair with a_1"),
        ({"a_{i}": "p_{j}"}, "uses {j}"),
        ({"{name}": "p_{name+1}"}, "to match a number"),
        ({"a_{i}": "p_0"}, "taken"),
        ({"a_0": "wide"}, r"do not fit.*\[4, 4\].*\[4, 5\]"),
        ({"a_0": "p_0 as conv"}, "Their shapes allow: dense"),
    ],
)
def test_bad_pairs_say_why(pairs, message):
    with pytest.raises(bridge.RuleError, match=message):
        bridge.suggest(layers("a_0 a_1"), layers("p_0 p_1 wide", wide=(4, 5)), pairs=pairs)


@pytest.mark.parametrize(
    "ours, theirs, change",
    [
        ({"weight": (5, 4)}, {"embedding": (5, 4)}, lambda x: x),
        ({"weight": (4, 6), "bias": (1, 6)}, {"kernel": (6, 4), "bias": (6,)}, np.transpose),
        ({"kernel": (1, 1, 4, 6), "bias": (6,)}, {"kernel": (4, 6), "bias": (6,)}, np.squeeze),
        ({"kernel": (4, 2, 3)}, {"kernel": (4, 6)}, lambda x: x.reshape(4, 6)),
        ({"kernel": (4, 6)}, {"embedding": (4, 6)}, lambda x: x),
        ({"gamma": (4,)}, {"alpha": (4,)}, lambda x: x),
    ],
)
def test_pairs_take_any_two_layers_whose_shapes_allow_it(ours, theirs, change):
    source, like = ({role: values(*shape) for role, shape in side.items()} for side in (ours, theirs))
    rules = bridge.suggest({"a": source}, {"b": like}, pairs={"a": "b"})
    got = loaded({"a": source}, {"b": like}, rules)["b"]
    assert_same(got[next(iter(theirs))], change(source[next(iter(ours))]))


def test_map_says_how_much_it_paired_and_assumed(tmp_path, capsys):
    for name, tree in {"a": layers("stem head"), "b": layers("stem top"), "c": layers("wide", wide=(4, 5))}.items():
        bridge.convert(tree, tmp_path / name)
    for flags in ([], ["--dry-run"], ["-o", str(tmp_path / "rules.toml"), "--overwrite"]):
        assert main(["map", str(tmp_path / "a"), "--like", str(tmp_path / "b"), *flags]) == 0
        assert "paired 2 of 2 layers\nassumed: head = top" in "".join(capsys.readouterr())
        assert main(["map", str(tmp_path / "a"), "--like", str(tmp_path / "c"), *flags]) == 1
        assert "paired 0 of 2 layers" in "".join(capsys.readouterr())


def test_given_rules_come_first_and_slots_follow_them():
    ours, like = with_adam(layers("a b c")), with_adam(layers("b q r"))
    given = Rules(
        [Rule("params/a/kernel", "params/b/kernel", transpose=[1, 0]), Rule("params/a/bias", "params/b/bias")]
    )
    rules = bridge.suggest(ours, like, rules=given, pairs={"params/b": "params/q"})
    assert rules.rules[:2] == given.rules
    adam, want = loaded(ours, like, rules)["opt_state"][0], ours["opt_state"][0]
    assert_same(adam.mu["b"]["kernel"], want.mu["a"]["kernel"].T)
    assert_trees([adam.nu["q"], adam.nu["r"]], [want.nu["b"], want.nu["c"]])


@pytest.mark.parametrize("selection", [{"exclude": "params/fc0"}, {"include": ["params/fc[12]", "opt_state"]}])
def test_what_a_selection_leaves_out_stays_behind(selection):
    ours, like = with_adam(layers("fc0 fc1 fc2")), with_adam(layers("fc_1 fc_2"))
    rules = bridge.suggest(ours, like, pairs={"params/fc{i}": "params/fc_{i}"}, **selection)
    assert rules.paired == (2, 2)
    for options in ({}, selection):
        assert_trees(loaded(ours, like, rules, **options)["opt_state"][0].mu["fc_1"], ours["opt_state"][0].mu["fc1"])


def test_options_and_random_state_need_no_answer():
    ours = layers("a") | {"drop": {"p": 0.5, "inference": False}, "dropout_rng": jax.random.PRNGKey(0)}
    like = layers("a") | {"noise": {"p": 0.1}, "seed": jax.random.key(1)}
    rules = bridge.suggest(ours, like)
    assert not rules.assumed and rules.paired == (1, 1) and loaded(ours, like, rules)["noise"]["p"] == 0.1


def group(sources, targets, **fields):
    rule = RuleRecord.parse({"from": sources, "to": targets} | fields)
    return WeightGroup(tuple(sources), tuple(targets), rule)


def drafted(ours, theirs, traced, given=None):
    source, target = (numpy_trees.present(jax.tree.map(np.asarray, tree)) for tree in (ours, theirs))
    return RulesDraft(source, target, ({}, {}), Evidence(given or Rules(), traced=traced)).rules()


def test_slots_follow_traced_groups_and_names_pair_the_rest():
    ours = with_adam({"l0": {"step": values(2, 3)}, "l1": {"step": values(2, 3)}, "qk": values(4, 8), **layers("a")})
    like = with_adam({"all": values(2, 3, 2), "q": values(4, 4), "k": values(4, 4), **layers("a")})
    stacking = {"from": "params/l{i}/step", "to": "params/all", "transpose": [1, 0], "stack": "i"}
    groups = [
        group(["params/l0/step", "params/l1/step"], ["params/all"], **stacking),
        group(["params/qk"], ["params/q", "params/k"], split=1),
    ]
    rules = drafted(ours, like, Correspondence(groups, guesses=[Guess("a guess")], notes=[Note("a note")]))
    assert rules.notes == ("a note",) and rules.assumed[1:] == ("a guess",)
    assert rules.assumed[0].startswith("params/a/kernel = params/a/kernel: its shape fits")
    got = loaded(ours, like, rules)
    mu, want = got["opt_state"][0].mu, ours["opt_state"][0].mu
    assert_trees([mu["all"][1], mu["k"], mu["a"]], [want["l1"]["step"].T, want["qk"][:, 4:], want["a"]])
    assert_trees(loaded(got, ours, rules.inverse()), ours)


def test_the_rest_of_a_traced_layer_follows_it():
    def norms(*names):
        return {name: {role: values(4) for role in ("scale", "mean", "var")} for name in names}

    ours, like = norms("a", "b", "c") | layers("x"), norms("p", "q", "r") | layers("y")
    groups = [group([f"{a}/scale"], [f"{b}/scale"]) for a, b in ("aq", "br", "cp")]
    question = Undecided("x", "it is tied")
    rules = drafted(ours, like, Correspondence(groups, [question], {"x/kernel", "x/bias"}, {"y/kernel", "y/bias"}))
    assert rules.undecided == (question,) and not rules.notes
    given = Rules([Rule("a/{w}", "p/{w}")])
    for rules, order in (
        (drafted(ours, like, Correspondence(groups)), "qrp"),
        (drafted(ours, like, Correspondence(groups), given), "prq"),
    ):
        got = loaded(ours, like, rules)
        assert_trees([got[name] for name in order], [ours[name] for name in "abc"])


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:05}") + "x"


def lines_run(work):
    count = 0

    def step(*_):
        nonlocal count
        count += 1
        return step

    sys.settrace(step)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (lambda n: f"block_{n}", lambda n: f"layers_block_{n}"),
        (word, lambda n: word(n).upper()),
        (lambda n: f"dense_{n + 1}", lambda n: f"Dense_{n}"),
    ],
    ids=["numbered", "named", "tied"],
)
def test_the_work_grows_in_step_with_the_layers(ours, theirs):
    def work(count):
        source, like = (with_adam(layers(" ".join(map(name, range(count, 2 * count))))) for name in (ours, theirs))
        source, like = (bridge.open(jax.tree.map(np.asarray, tree)) for tree in (source, like))

        def run():
            rules = bridge.suggest(source, like)
            if not rules.undecided:
                assert set(bridge.open(source, rules=rules.accept())) == set(like)
                return
            assert max(len(entry.candidates) for entry in rules.undecided) == 20
            with pytest.raises(bridge.RuleError, match=f"{count} questions"):
                bridge.open(source, rules=rules)

        return lines_run(run)

    assert work(200) < 5.5 * work(40)


def test_a_model_pairs_with_itself_on_no_assumption():
    model = with_adam({"w": values(4, 4), "b": values(4), **layers("Dense_0 Dense_1 fc1 fc2")})
    assert bridge.suggest(model, model) == Rules()


def test_two_optimizers_keep_their_own_steps():
    def run(name, steps):
        state = with_adam(layers(name))
        return state | {"opt_state": [state["opt_state"][0]._replace(count=np.int32(steps))]}

    ours, like = {"a": run("gen", 2), "b": run("critic", 7)}, {"p": run("critic", 0), "q": run("gen", 0)}
    got = loaded(ours, like, bridge.suggest(ours, like, pairs={"a/{x*}": "q/{x*}", "b/{x*}": "p/{x*}"}))
    assert_trees([got["q"], got["p"]], [ours["a"], ours["b"]])
