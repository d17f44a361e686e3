"""What a name says about a step, and about the series of names that it belongs to."""

from __future__ import annotations

import re
from typing import NamedTuple

_SUFFIX = r"((?:\.[A-Za-z]\w*)*)"
_NUMBERED = re.compile(rf"(.*?)(?<!\d)(?<!\d\.)(\d{{1,256}}){_SUFFIX}")
_FLAX_NUMBERED = re.compile(r"(.*_)(-?\d{1,32}(?:\.\d{1,32})?(?:e[-+]?\d{1,2})?)()")  # Flax takes floats for steps
_SHARD = re.compile(rf".*?(?<!\d)\d{{1,9}}[-_]of[-_](\d{{1,9}}){_SUFFIX}")
_STEP_WORD = re.compile(r"step|epoch|iter|ckpt|checkpoint|version", re.IGNORECASE)
_MANAGERS_PREFIXES = ("", "ckpt-", "model.ckpt-", "checkpoint_")


class Series(NamedTuple):
    """What the names of some steps have in common, around their numbers."""

    prefix: str
    suffix: str

    @property
    def is_default(self) -> bool:
        """Whether a framework's manager names steps so when it is not told how."""
        return self.prefix in _MANAGERS_PREFIXES

    @property
    def speaks_of_steps(self) -> bool:
        return self.is_default or bool(_STEP_WORD.search(self.prefix))


class StepName(NamedTuple):
    """The name of a step, taken apart."""

    number: int | float
    text: str
    series: Series
    width: int  # that zeros pad its number to; 0 if none do

    def with_number(self, number: int) -> str:
        return f"{self.series.prefix}{number:0{self.width}d}{self.series.suffix}"


def parse(text: str) -> StepName | None:
    found = _FLAX_NUMBERED.fullmatch(text) or _NUMBERED.fullmatch(text)
    if found is None or shard_count(text):
        return None
    prefix, digits, suffix = found.groups()
    if not digits.isdecimal():
        return StepName(float(digits), text, Series(prefix, suffix), 0)
    is_padded = digits.startswith("0") and len(digits) > 1
    return StepName(int(digits), text, Series(prefix, suffix), len(digits) if is_padded else 0)


def shard_count(text: str) -> int:
    """Of a name like model-00001-of-00002.safetensors; 0 for any other."""
    found = _SHARD.fullmatch(text)
    return int(found[1]) if found else 0
