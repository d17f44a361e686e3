"""`pairs=`: the user's answers, parsed once for dataflow and for names."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from bridge.core.errors import RuleError
from bridge.rules.name_index import NameIndex
from bridge.rules.patterns import pattern
from bridge.rules.rule_record import blaming

_ARITHMETIC = re.compile(r"\{(\w+) ?([+-]) ?(\d+)\}")


class Answer(NamedTuple):
    """One entry of `pairs=`, such as `"fc{i}": "fc{i-1}"` or `"up": "params/up as conv_transpose"`."""

    source: str
    target: str
    variant: str = ""  # how the layers are to be read

    def pairs_among(self, names: NameIndex) -> dict[str, str]:
        """The target's name for each of these names that the answer's pattern matches."""
        with blaming(f"the pair {self.source}={self.target}"):
            return {name: _filled(self.target, values) for name, values in names.matching(self.source).items()}


def parsed(pairs: Mapping[str, str] | None) -> list[Answer]:
    if pairs is None:
        return []
    if not isinstance(pairs, Mapping) or not all(isinstance(text, str) for text in (*pairs, *pairs.values())):
        raise RuleError(f"pairs= maps the names of the source's layers to the target's, and is not {pairs!r:.60}")
    answers = []
    for source, choice in pairs.items():
        target, _, variant = choice.partition(" as ")
        answers.append(Answer(source, target, variant))
    return answers


def literal_first(answers: Collection[Answer], names: Collection[str]) -> list[Answer]:
    """So that an answer for one layer can make an exception to a pattern."""
    return sorted(answers, key=lambda answer: answer.source not in names)


def _filled(text: str, values: Mapping[str, str]) -> str:
    def shifted(token: re.Match[str]) -> str:
        if not values.get(token[1], "").isdecimal():
            raise ValueError(f"{token[0]} needs {{{token[1]}}} to match a number, not {values.get(token[1])!r}")
        return str(int(values[token[1]]) + int(token[2] + token[3]))

    wanted = pattern(_ARITHMETIC.sub(shifted, text))
    if unknown := wanted.placeholders - values.keys():
        raise ValueError(f"its target uses {{{min(unknown)}}}, which its source does not have")
    return wanted.fill(values)
