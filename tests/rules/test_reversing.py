"""Rules on files that they were not written against: their own output, and stock Orbax's."""

import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import bridge
from bridge import Rule, Rules
from tests.frameworks import orbax_save
from tests.support import assert_holds, random_bits

A, B = (random_bits((4, 4), seed=seed) for seed in range(2))
BROAD = Rule("{layer}/w", "{layer}/kernel", transpose=[1, 0])


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors"])
@pytest.mark.parametrize(
    "other, rules", [("kernel", Rules([BROAD])), ("table", Rules([BROAD, Rule("emb/table", "emb/kernel")]))]
)
def test_an_inverse_does_not_take_what_its_rule_did_not_make(other, rules, to, tmp_path):
    source = {"dense": {"w": A}, "emb": {other: B}}
    assert "would wrongly take emb/kernel" in str(bridge.convert(source, tmp_path / "b", to=to, rules=rules))
    with pytest.raises(bridge.RuleError, match="would change emb/kernel.*Put a rule of its own"):
        bridge.open(tmp_path / "b", rules=rules.inverse())
    mended = Rules([Rule(f"emb/{other}", "emb/kernel"), BROAD])
    assert bridge.diff(tmp_path / "b", source, rules=mended.inverse()).equal
    assert not bridge.convert(source, tmp_path / "c", rules=mended).notes


def test_a_rule_matches_a_variable_that_orbax_saved_one_level_down(tmp_path):
    tree = {"nnx": nnx.State({"w": nnx.Param(A)}), "boxed": {"w": nn.Partitioned(B, (None, None))}, "plain": {"w": A}}
    path = orbax_save(tmp_path / "c", tree | {"rate": nnx.State({"now": nnx.Param(np.ones(1))})})
    assert "nnx/w/value" in list(bridge.open(path))
    ruled = bridge.open(path, rules=Rules([BROAD], source_only=["rate/now"]))
    assert_holds(ruled, {"nnx/kernel": A.T, "boxed/kernel": B.T, "plain/kernel": A.T})


def test_a_tensor_that_is_really_called_value_is_no_box():
    with pytest.raises(bridge.RuleError, match="matches nothing"):
        bridge.open({"attention": {"w": {"key": A, "value": B}}}, rules=Rules([BROAD]))
