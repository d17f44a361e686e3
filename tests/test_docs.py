"""The examples in the manual run, and its links and its API page are whole."""

import re

import pytest

import bridge
import tests.frameworks  # noqa: F401
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "toml":
            assert bridge.Rules.from_toml(code) != bridge.Rules()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs/api.md").read_text()
    assert not [name for name in (*bridge.__all__, *bridge.jax.__all__, *bridge.tf.__all__) if name not in text]
