"""Names with placeholders. Unlike a regular expression, one can be both matched and filled in."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache

GAP = "\0"
_TOKEN = re.compile(r"\{\{|\}\}|\{([A-Za-z_]\w*)(\*?)\}|[{}]")


def literal(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


class Pattern:
    """`{name}` stands for text within one segment, `{name*}` for any number of segments, and `{{` for a brace."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.placeholders: set[str] = set()
        for token in _TOKEN.finditer(text):
            if len(token[0]) == 1:
                raise ValueError(f"{text!r} has a stray brace; write placeholders as {{name}} or {{name*}}")
            if token[1]:
                self.placeholders.add(token[1])

    @cached_property
    def skeleton(self) -> str:
        """The text that every match has, with `GAP` for each placeholder."""
        return _TOKEN.sub(lambda token: GAP if token[1] else token[0][0], self.text)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        """Compiled on first use, since most of a long draft is literal names."""
        seen: set[str] = set()
        # With a slash after every segment, a run of no segments needs no special case.
        return re.compile("".join(_segment(segment, seen) for segment in self.text.split("/")), re.DOTALL)

    def match(self, name: str) -> dict[str, str] | None:
        found = self._regex.fullmatch(name + "/")
        return None if found is None else found.groupdict("")

    def fill(self, values: Mapping[str, str]) -> str:
        if "{" not in self.text and "}" not in self.text:
            return self.text
        segments = [
            (_TOKEN.sub(lambda token: values[token[1]] if token[1] else token[0][0], segment), segment)
            for segment in self.text.split("/")
        ]
        return "/".join(filled for filled, segment in segments if filled or not segment)


def _segment(segment: str, seen: set[str]) -> str:
    whole = _TOKEN.fullmatch(segment)
    if whole and whole[2] and whole[1] not in seen:
        seen.add(whole[1])
        return f"(?:(?P<{whole[1]}>.*)/)?"
    regex, at = "", 0
    for token in _TOKEN.finditer(segment):
        regex += re.escape(segment[at : token.start()])
        at = token.end()
        name = token[1]
        if name is None:
            regex += re.escape(token[0][0])
        elif name in seen:
            regex += f"(?P={name})"
        else:
            regex += f"(?P<{name}>{'.*' if token[2] else '[^/]+'})"
            seen.add(name)
    return regex + re.escape(segment[at:]) + "/"


pattern = lru_cache(maxsize=1 << 16)(Pattern)
