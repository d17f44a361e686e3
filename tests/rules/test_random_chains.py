"""Random chains of steps, from every kind of source to every kind of destination, against NumPy."""

import random
from math import prod

import numpy as np
import pytest

import bridge
from bridge.core import regions
from bridge.transfer.device_loads import BufferUse, LoadOptions, Request, fetch
from tests.reads.counters import KINDS, checkpoint_of, measured, record_of, shards, source_of
from tests.support import assert_holds, assert_same, write


def random_shape(rng, size):
    shape = [1] * rng.randint(1, 4)
    for prime in (2, 3, 5, 7):
        while size % prime == 0:
            shape[rng.randrange(len(shape))] *= prime
            size //= prime
    shape[0] *= size
    return shape


def random_step(rng, parts):
    """A step, and what NumPy makes of the parts."""
    first = parts[0]
    axis, kind = rng.randrange(first.ndim), rng.choice(["move"] * 3 + ["reshape"] * 3 + ["cut"] * 3 + ["values"])
    if kind == "move" and rng.random() < 0.3:
        return {"flip": [axis]}, [np.flip(part, axis) for part in parts]
    if kind == "move":
        order = rng.sample(range(first.ndim), first.ndim)
        return {"transpose": order}, [part.transpose(order) for part in parts]
    if kind == "reshape":
        shape = random_shape(rng, first.size)
        return {"reshape": shape}, [part.reshape(shape) for part in parts]
    if kind == "cut" and len(parts) > 1 and rng.random() < 0.3:
        order = rng.sample(range(len(parts)), len(parts))
        return {"regroup": [order]}, [sum((parts[n] for n in order[1:]), parts[order[0]])]
    if kind == "cut" and len(parts) > 1:
        return {"concatenate": axis}, [np.concatenate(parts, axis)]
    if kind == "cut":
        count = rng.choice([n for n in range(1, 6) if first.shape[axis] % n == 0])
        return {"split": {"axis": axis, "parts": count}}, np.split(first, count, axis)
    return rng.choice(
        [
            ({"cast": "float64"}, [part.astype(np.float64) for part in parts]),
            ({"scale": 0.3}, [part * 0.3 for part in parts]),
            ({"add": 1.5}, [part + 1.5 for part in parts]),
        ]
    )


def random_rule(rng, arrays):
    """The rule, and the tensors that it should make."""
    steps, parts = [], list(arrays.values())
    for _ in range(rng.randint(1, 6)):
        step, parts = random_step(rng, parts)
        steps.append(step)
    axis = rng.randrange(parts[0].ndim)
    names = [f"out{n}" for n in range(len(parts))]
    if len(parts) == 1 and parts[0].ndim > 1 and parts[0].shape[axis] <= 12:
        rule = bridge.Rule(list(arrays), "out{i}", steps=[*steps, {"unstack": {"over": "i", "axis": axis}}])
        return rule, {f"out{n}": part for n, part in enumerate(np.moveaxis(parts[0], axis, 0))}
    if len(parts) == 1 and rng.random() < 0.2:
        return bridge.Rule(list(arrays), ["x", "y"], steps=[*steps, {"copy": True}]), {"x": parts[0], "y": parts[0]}
    return bridge.Rule(list(arrays), names, steps=steps), dict(zip(names, parts, strict=True))


DESTINATIONS = ("tf", "orbax", "safetensors", "flax")


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """Imports are reads too."""
    for to in DESTINATIONS:
        write(tmp_path_factory.mktemp("warm") / "c", {"w": np.ones(1)}, to)


@pytest.mark.parametrize("seed", range(80))
def test_any_chain_gives_numpys_values_and_reads_its_sources_once(seed, tmp_path):
    rng = random.Random(seed)
    shape = random_shape(rng, rng.choice([2**11 * 15, 2**8 * 105, 2**15]))
    arrays = {
        name: np.random.default_rng([seed, ord(name)]).standard_normal(shape, "f4") for name in "ab"[: 1 + seed % 2]
    }
    chunk = [-(-dim // rng.randint(1, 3)) for dim in shape]
    sources = {name: source_of(rng.choice(KINDS), tmp_path / name, values, chunk) for name, values in arrays.items()}
    rule, want = random_rule(rng, arrays)
    ruled = bridge.open(checkpoint_of(**sources), rules=bridge.Rules([rule]))
    once = 1.25 * 4 * prod(shape) * len(arrays)

    for memory in ("32KiB", "1MiB"):  # most of it goes through a temporary file; none of it does
        to = rng.choice(DESTINATIONS)
        with measured() as cost:
            bridge.convert(ruled, tmp_path / memory, to=to, memory=memory)
        assert_holds(bridge.open(tmp_path / memory), want)
    assert cost.read <= once, rule

    tensors = record_of(ruled).tensors
    requests = [Request(tensor, shards(tensor.shape, rng.randrange(len(tensor.shape)), 4) * 2) for tensor in tensors]
    rng.shuffle(requests)
    with measured() as cost:
        loaded = fetch(requests, LoadOptions(memory="1MiB"))
    assert cost.read <= once, rule
    with measured() as cost:
        whole = ruled.tree()
    assert cost.read <= once, rule
    in_turns = fetch(
        [request._replace(use=rng.choice(list(BufferUse))) for request in requests], LoadOptions(memory="32KiB")
    )
    for (tensor, wanted, *_), buffers, again in zip(requests, loaded, in_turns, strict=True):
        for region, buffer in zip(wanted * 2, buffers + again, strict=True):
            assert_same(buffer, want[tensor.name][regions.index(region)])
        assert_same(whole[tensor.name], want[tensor.name])
        index = tuple(slice(*sorted(rng.sample(range(dim + 1), 2))) for dim in tensor.shape)
        assert_same(ruled[tensor.name][index], want[tensor.name][index])
