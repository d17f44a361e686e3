"""Runs the examples on a page of the manual, in the current folder: `python tests/manual.py PAGE`."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import bridge


def run(page, text=None):
    """Only in a guide do commands have their files made for them. `text` stands in for the page's own."""
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text or page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "toml":
            assert bridge.Rules.from_toml(code) != bridge.Rules()
        elif language == "sh" and page.parent.name == "guides":
            for command, *arguments in map(shlex.split, code.splitlines()):
                subprocess.run([Path(sys.executable).with_name(command), *arguments], check=True)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
