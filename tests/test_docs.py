"""The examples in the manual run, and its links and its API page are whole."""

import doctest
import inspect
import re

import numpy as np
import pytest

import bridge
from tests import manual
from tests.frameworks import jax, tf
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], section


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs/api.md").read_text()
    assert not [name for name in (*bridge.__all__, *bridge.jax.__all__, *bridge.tf.__all__) if name not in text]


def public_callables():
    for module in (bridge, bridge.jax, bridge.tf):
        for name in module.__all__:
            found = getattr(module, name)
            yield f"{module.__name__}.{name}", found
            for member in vars(found) if inspect.isclass(found) else ():
                value = getattr(found, member)
                if not member.startswith("_") and (callable(value) or isinstance(value, property)):
                    yield f"{module.__name__}.{name}.{member}", value


PUBLIC = dict(public_callables())


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings_cover_the_arguments_and_their_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = PUBLIC[name]
    assert found.__doc__
    if inspect.isroutine(found):
        assert "Returns" in found.__doc__
        assert [p for p in inspect.signature(found).parameters if p != "self" and p not in found.__doc__] == []
    names = {"bridge": bridge, "np": np, "jax": jax, "tf": tf}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(found), names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
