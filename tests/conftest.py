import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import quick

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # tiny models take longer to compile than to run
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, in every Python that a test starts
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C, which tests press

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip what is slow, or uses a framework or another Python")


def pytest_collection(session):
    """Not earlier, since xdist's workers are other Pythons too."""
    if session.config.getoption("quick"):
        quick.install()


def pytest_runtest_setup(item):
    if item.config.getoption("quick"):
        quick.skip_if_slow(item)


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_are_not_searched():
    """Keras collects garbage in each `clear_session`, which would go through all that the frameworks have ever made."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def corpus():
    from tests.support import CORPUS

    if not CORPUS.is_dir():
        pytest.skip(f"the corpus of published checkpoints is not at {CORPUS}")
    return CORPUS
