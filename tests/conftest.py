import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["JAX_PLATFORMS"] = "cpu"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test that uses a framework or another Python")


def pytest_configure(config):
    if config.getoption("quick"):
        from tests import quick

        quick.install()


@pytest.fixture
def corpus():
    from tests.support import CORPUS

    if not CORPUS.is_dir():
        pytest.skip(f"the corpus of published checkpoints is not at {CORPUS}")
    return CORPUS
