"""The package as users get it, and the direction of its imports."""

import ast
import configparser
import graphlib
import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import bridge
from tests.support import ROOT, run_python, write

LAYERS = {
    "core": 0, "storage": 1, "reads": 2, "keras_model": 2, "formats": 3, "rules": 3, "runs": 4, "transfer": 5,
    "hosts": 6, "migration": 6, "jax": 7, "tf": 7, "cli": 8,
}  # fmt: skip
FRAMEWORKS = {"jax": "jax", "tensorflow": "tf", "orbax": None, "flax": None, "keras": None, "pickle": None}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_one_way():
    for file in (ROOT / "bridge").glob("*/**/*.py"):
        layer = file.relative_to(ROOT / "bridge").parts[0]
        for module in imports(file):
            top, _, rest = module.partition(".")
            other = rest.partition(".")[0]
            if top == "bridge" and other != layer:
                assert LAYERS.get(other, 7) < LAYERS[layer], f"{file} imports {module}"
            assert FRAMEWORKS.get(top, layer) == layer, f"{file} imports {module}"
            assert not (module.startswith(("tensorflow.python", "jax._src")) and file.name != "_private.py"), file


def test_no_module_imports_itself_by_any_route():
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("bridge/**/*.py")}
    edges = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                edges[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} & files.keys()
    graphlib.TopologicalSorter(edges).prepare()


@pytest.mark.parametrize("layer", ["formats", "migration"])
def test_subfolders_import_one_way(layer):
    edges = {folder.name: set() for folder in (ROOT / "bridge" / layer).iterdir() if folder.is_dir()}
    for name, others in edges.items():
        for file in (ROOT / "bridge" / layer / name).rglob("*.py"):
            inside = [module.split(".")[2] for module in imports(file) if module.startswith(f"bridge.{layer}.")]
            others |= (set(inside) & edges.keys()) - {name}
    graphlib.TopologicalSorter(edges).prepare()


def test_what_drives_formats_imports_no_particular_one():
    particular = [f"bridge.formats.{folder.parent.name}" for folder in ROOT.glob("bridge/formats/*/__init__.py")]
    for layer in ("rules", "transfer", "hosts"):
        for file in (ROOT / "bridge" / layer).rglob("*.py"):
            assert not [module for module in imports(file) if module.startswith(tuple(particular))], file


def test_the_core_is_small_and_does_no_io():
    files = list(ROOT.glob("bridge/core/*.py"))
    assert sum(len(file.read_text().splitlines()) for file in files) <= 2000
    assert not {module for file in files for module in imports(file)} & {"io", "mmap", "pathlib", "shutil", "tempfile"}


def test_classes_can_be_told_apart():
    nodes = [node for file in ROOT.glob("bridge/**/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_files_can_be_told_apart():
    names = [file.name for file in ROOT.glob("bridge/**/*.py") if file.stem not in ("__init__", "_api", "_private")]
    assert len(names) == len(set(names))


def test_private_members_stay_private():
    command = ["-m", "ruff", "check", "--select", "SLF001", "--output-format", "json", "--exit-zero", ROOT / "bridge"]
    assert len(json.loads(run_python(*command))) <= 60


def test_one_module_holds_the_calls_that_differ_by_platform():
    calls = re.compile(
        r"\b(fcntl|msvcrt|O_BINARY|ctypes\.CDLL|preadv|pwritev|O_DIRECT|O_NONBLOCK|sched_getaffinity|MAP_PRIVATE)\b"
    )
    assert [file.name for file in ROOT.glob("bridge/**/*.py") if calls.search(file.read_text())] == ["system.py"]


def test_every_public_name_loads():
    assert all(getattr(bridge, name).__name__ == name for name in bridge.__all__)


def test_listing_and_converting_import_little(tmp_path):
    prefix = write(tmp_path / "c", {"w": np.ones(3)}, "tf")
    code = f"import bridge, sys; bridge.open({str(prefix)!r}); print(*sys.modules)"
    assert not {"numpy", "rich"} & set(run_python("-c", code).split())
    code = f"import bridge, sys; bridge.convert({str(prefix)!r}, {str(tmp_path / 'out')!r}); print(*sys.modules)"
    assert not {"tensorstore", "ml_dtypes", "jax", "tensorflow"} & set(run_python("-c", code).split())


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installs_and_converts_with_no_framework(route, tmp_path):
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(ROOT / "bridge", checkout / "bridge", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    if route == "wheel":
        run_python("-m", "uv", "build", "--out-dir", tmp_path / "dist", checkout)
        (what,) = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m", "All"],
        ):
            subprocess.run(["git", *step], cwd=checkout, check=True, capture_output=True)
        what = f"git+file://{checkout}"
    run_python("-m", "uv", "venv", "--python", sys.executable, venv)
    run_python("-m", "uv", "pip", "install", "--python", venv, what)
    write(tmp_path / "c", {"w": np.ones(3)}, "tf")
    subprocess.run([venv / "bin/ckpt-bridge", "convert", "c", "out/"], cwd=tmp_path, check=True)
    assert bridge.diff(tmp_path / "c", tmp_path / "out").equal and list(venv.rglob("bridge/py.typed"))
    for module, extra in (("jax", "jax"), ("tf", "tensorflow")):
        failed = subprocess.run(
            [venv / "bin/python", "-c", f"import bridge; bridge.{module}.load"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert f"checkpoint-bridge[{extra}]" in failed.stderr


def resolved(requirements, folder, *options):
    (folder / "wanted.txt").write_text("\n".join(requirements))
    command = ["-m", "uv", "pip", "compile", "--python", sys.executable, "--only-binary", ":all:", *options]
    return dict(re.findall(r"^([\w.-]+)==(\S+)", run_python(*command, folder / "wanted.txt"), re.MULTILINE))


def requirements(*extras):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return [*setup["options"]["install_requires"].split(), *(setup["options.extras_require"][name] for name in extras)]


@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize(
    "platform", ["aarch64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc", "aarch64-manylinux_2_28"]
)
def test_the_core_needs_no_compiler(platform, python, tmp_path):
    found = resolved(requirements(), tmp_path, "--python-platform", platform, "--python-version", python)
    assert {"fastcrc", "h5py", "tensorstore"} <= found.keys()


@pytest.mark.parametrize(
    "pins",
    [
        "tensorflow==2.15.0 jax==0.4.34 numpy==1.24.3 protobuf==3.20.3",
        "tensorflow==2.16.2 jax==0.4.34",
        "tensorflow==2.17.1 jax==0.5.3",
    ],
)
def test_old_pins_can_stay(pins, tmp_path):
    found = resolved([*requirements("tensorflow", "jax"), *pins.split()], tmp_path, "--python-version", "3.11")
    assert set(pins.split()) <= {f"{name}=={version}" for name, version in found.items()}
