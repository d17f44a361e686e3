"""A pattern for each of many layers: no pattern is tried on every name, and no error lists them all."""

import pickle
import random
from fnmatch import fnmatchcase

import numpy as np
import pytest

import bridge
from bridge import Rule, Rules
from bridge.rules.name_index import AnyOf, NameIndex
from bridge.rules.patterns import Pattern, pattern
from tests.support import in_memory, write

LAYERS = range(500)
MODEL = in_memory({f"model/dense_{n}/{leaf}": np.ones(1) for n in LAYERS for leaf in ("kernel", "bias")})


@pytest.mark.parametrize("text", ["model/dense_%d/{p}", "{m}/dense_%d/{p}", "{m*}/{kind}_%d/{p}"])
def test_each_pattern_is_tried_on_few_names(text, monkeypatch):
    tries, match = [], Pattern.match
    monkeypatch.setattr(Pattern, "match", lambda *call: tries.append(1) or match(*call))
    renamed = bridge.open(MODEL, rules=Rules([Rule(text % n, f"{n}/{{p}}") for n in LAYERS]))
    left = bridge.open(MODEL, rules=Rules(source_only=[text % n for n in LAYERS[1:]]))
    assert "499/bias" in renamed and sorted(left) == ["model/dense_0/bias", "model/dense_0/kernel"]
    assert len(tries) < 50 * len(MODEL)


@pytest.mark.parametrize("text", ["model/dense_%d/bias", "*/dense_%d/b*", "*_%d/[ab]ia?"])
def test_each_exclusion_is_tried_on_few_names(text, monkeypatch):
    tried, candidates = [], NameIndex.candidates
    monkeypatch.setattr(NameIndex, "candidates", lambda *call: tried.append(candidates(*call)) or tried[-1])
    left = bridge.open(MODEL, exclude=[text % n for n in LAYERS])
    assert sorted(left) == sorted(f"model/dense_{n}/kernel" for n in LAYERS)
    assert sum(map(len, tried)) < 25 * len(MODEL)


def test_indexes_find_what_trying_everything_finds():
    rng = random.Random(0)
    names = sorted(
        {"".join(rng.choices(["a", "b", "1", "12", "_", "/a", "/1", "é"], k=5)).lstrip("/") for _ in range(400)}
    )

    def with_gaps(gaps):
        text = rng.choice(names)
        start = rng.randrange(len(text))
        return text[:start] + rng.choice(gaps) + text[rng.randint(start + 1, len(text)) :]

    texts, index = [with_gaps(["{x}", "{x*}", "/{x*}/"]) for _ in range(300)], NameIndex.of(names)
    for text in texts:
        assert sorted(index.matching(text)) == [name for name in names if pattern(text).match(name) is not None]
    few = [text for text in texts if 0 < len(index.matching(text)) < 4]
    assert set(filter(AnyOf(few).matches, names)) == {name for text in few for name in index.matching(text)}

    checkpoint = in_memory({f"{name}/w": np.ones(1) for name in names})
    globs = [with_gaps(["*", "*?", "[!x]*"]) for _ in range(300)]
    matches = [{name for name in checkpoint if fnmatchcase(name, f"{glob}/*")} for glob in globs]
    globs, matches = zip(*[pair for pair in zip(globs, matches, strict=True) if len(pair[1]) < 4], strict=True)
    assert set(bridge.open(checkpoint, include=globs)) == set().union(*matches)


def test_a_mismatch_prints_a_screenful_and_keeps_every_problem(tmp_path):
    like = write(tmp_path / "like", {f"params/Dense_{n}": np.ones(1) for n in LAYERS})
    with pytest.raises(bridge.MismatchError) as caught:
        bridge.convert(MODEL, tmp_path / "out", like=like)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        text = str(error)
        assert len(error.problems) == 1500 and len(text.splitlines()) == 25
        assert "not in the checkpoint" in text and "not in the target" in text and "1,477 more" in text


def test_open_questions_print_a_screenful():
    questions = [{"from": f"model/dense_{n}", "why": "a tie", "candidates": list(MODEL)} for n in LAYERS]
    with pytest.raises(bridge.RuleError, match="500 questions") as caught:
        bridge.open(MODEL, rules=Rules(undecided=questions))
    assert len(str(caught.value)) < 12_000
