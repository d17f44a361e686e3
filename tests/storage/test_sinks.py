from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.storage.paths import locate
from tests.support import random_bits

DATA = random_bits((9_000_000,), "uint8")
cuts = st.lists(st.integers(0, DATA.size), max_size=4).map(lambda inner: sorted([0, *inner, DATA.size]))


@settings(max_examples=20)
@given(cuts, st.sampled_from([999, 70_001, 3 << 20]), st.sampled_from([0, 1, 2 << 20]))
def test_tasks_that_share_a_file_meet_exactly(tmp_path_factory, bounds, piece, buffer_bytes):
    file = tmp_path_factory.mktemp("sink") / "file"

    def write(span):
        with locate(file).sink(span[0], buffer_bytes) as sink:
            for at in range(*span, piece):
                sink.write(DATA[at : min(at + piece, span[1])])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, pairwise(bounds)))
    assert file.read_bytes() == DATA.tobytes()
