"""A write to a step takes only its own item."""

import numpy as np
import pytest

import bridge
from bridge.storage.paths import locate
from bridge.transfer import opener
from bridge.transfer.save_request import SaveRequest
from tests.support import assert_holds

OLD, NEW = {"w": np.zeros(3)}, {"w": np.ones(3)}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "write", [bridge.convert, lambda tree, path, **options: bridge.jax.save(path, tree, **options)]
)
def test_one_tree_does_not_replace_several_items(write, overwrite, tmp_path):
    for item in ("state", "ema"):
        bridge.jax.save(tmp_path, OLD, step=1, item=item)
    with pytest.raises(bridge.DestinationError, match="ema.*state.*only one item"):
        write(NEW, tmp_path / "1", overwrite=overwrite)
    write(NEW, tmp_path / "1/ema", overwrite=True)
    assert_holds(bridge.open(tmp_path, item="state"), OLD)
    assert_holds(bridge.open(tmp_path, item="ema"), NEW)


def test_the_loser_of_a_race_is_not_told_to_pass_what_it_passed(tmp_path):
    request = SaveRequest.of(locate(tmp_path), {"step": 1, "item": "ema", "overwrite": True})
    output, order = request.output(opener.opened(NEW, request.reading))
    for item in ("state", "ema"):
        bridge.jax.save(tmp_path, OLD, step=1, item=item)
    with pytest.raises(bridge.DestinationError, match="another writer finished .*1/ema first"):
        request.runner.write(output.writer(order))
    assert_holds(bridge.open(tmp_path, item="ema"), OLD)
