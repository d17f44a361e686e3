"""`--quick`, and the skipping of tests that need namespaces."""

import os

import pytest

from tests.support import ROOT, run_python

MIXED = """
import subprocess, sys
import bridge
from tests.frameworks import jax, tf_write

def test_plain(): assert "jax" not in sys.modules
def test_no_flipped_bit_is_on_the_slow_list(): assert False
def test_a_judge(): tf_write("c")
def test_a_module(): jax.devices()
def test_through_the_package(): bridge.tf.load("c")
def test_another_python(): subprocess.run([sys.executable, "-c", "import jax"])
"""
ISOLATED = """
from tests.network import isolated

def test_isolated(tmp_path): isolated(print, tmp_path)
"""


def run_pytest(folder, *options, **settings):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | settings
    return run_python("-m", "pytest", "-p", "tests.conftest", "-rs", *options, cwd=folder, env=environment)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_quick_runs_only_what_needs_no_framework(workers, tmp_path):
    (tmp_path / "test_mixed.py").write_text(MIXED)
    (tmp_path / "test_heavy.py").write_text("import keras\ndef test_never(): assert False")
    assert "1 passed, 6 skipped" in run_pytest(tmp_path, "--quick", "-n", workers)


@pytest.mark.parametrize("is_installed", [False, True])
def test_without_namespaces_a_test_skips_and_says_why(is_installed, tmp_path):
    (tmp_path / "test_isolated.py").write_text(ISOLATED)
    if is_installed:
        (tmp_path / "unshare").write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1")
        (tmp_path / "unshare").chmod(0o755)
    said = run_pytest(tmp_path, PATH=str(tmp_path))
    assert "1 skipped" in said and ("Operation not permitted" if is_installed else "no such command") in said
