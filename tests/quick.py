"""`pytest --quick`: a test is skipped at the moment that it reaches for a framework, or starts another Python.

Only the slowest of the rest are listed. A file that imports a framework at its top is skipped whole.
"""

import subprocess
import sys
import types

import pytest

FRAMEWORKS = {
    "jax", "flax", "optax", "orbax", "equinox", "haiku",
    "tensorflow", "keras", "tf_keras", "sonnet",
    "transformers", "distributed",
}  # fmt: skip
SLOW = ("test_atomic.py", "test_cluster.py", "test_read_costs.py", "test_no_flipped_bit", "test_rules_stay_lazy")


def _skip(cause):
    pytest.skip(f"not a quick test: it {cause}", allow_module_level=True)


class _NoFrameworks:
    def find_spec(self, name, path=None, target=None):
        if name in FRAMEWORKS:
            _skip(f"imports {name}")


class _Judge:
    """Stands for any name in tests/frameworks.py, so that importing one does not skip a file's other tests."""

    def __call__(self, *arguments, **options):
        _skip("uses a framework")

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # pytest asks each object in a file whether it is a fixture
            raise AttributeError(name)
        _skip("uses a framework")


class _Judges(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Judge()


def skip_if_slow(test):
    if any(name in test.nodeid for name in SLOW):
        _skip("takes seconds")


def install():
    start = subprocess.Popen.__init__

    def start_unless_python(self, args, *arguments, **options):
        if sys.executable in str(args):
            self._child_created = False  # for Popen's finalizer
            _skip("starts another Python")
        start(self, args, *arguments, **options)

    subprocess.Popen.__init__ = start_unless_python
    sys.meta_path.insert(0, _NoFrameworks())
    sys.modules["tests.frameworks"] = _Judges("tests.frameworks")
