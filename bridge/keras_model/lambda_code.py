"""Whether a function in a Keras file, such as a Lambda's, has the literals of another. Its code is not decoded.

Keras writes a function as base64 text, which ends with its script's path and line. Two are the same if that text is,
up to the path. A live function's literals are encoded as Keras would have them, and looked for in the text.
"""

from __future__ import annotations

import base64
import dis
import marshal
import re
import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, EllipsisType, FunctionType
from typing import Any

from bridge.keras_model import model_wiring, static_digests
from bridge.keras_model.given_arrays import unwrapped
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.reached_values import is_of_a_library

_NOT_FOR_DATA = re.compile("shape|mask|initializer|regularizer|constraint|loss")
_BASE_64 = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
# What is looked for is spelled as marshal's items, in hex, with commas between them and `..` for any byte.
_TUPLE, _REPEAT = "29", "72........"  # of up to 255 items, and the place of an item that was written before
_FLAGGED = (_TUPLE, "67", "69")  # and a float, and an integer
_FIRST_BITS = (32, 8, 2)
_FUNCTION = "63..00000000000000"
_PATHS = ("7a..2f", "5a..2f", "7a....3a", "5a....3a")  # a string that starts as `/` or `C:` does
_SPELLED = re.compile(r"(?:[0-9a-f]{2}|\.\.|,){1,2000}")


def parts_of(function: Any) -> list[Any]:
    """Its code, its defaults and its closure, as any version of Keras records them. Empty if it has only a name."""
    if isinstance(function, dict) and isinstance(config := function.get("config", function), dict):
        function = [config.get(key) for key in ("code", "defaults", "closure")] if "code" in config else config
    parts = unwrapped(function.get("value", function) if isinstance(function, dict) else function)
    is_one = isinstance(parts, list) and len(parts) == 3 and isinstance(parts[0], str)
    return parts if is_one and not any(isinstance(part, str | int) for part in parts[1:]) else []


def in_a_file(model: LayerConfig) -> Iterator[Number]:
    """Those that may have a literal."""
    outer = set(model_wiring.outside_the_weights(model))
    for layer in model.walk():
        for option, function in layer.options.items():
            if layer.kind == "__lambda__" or _NOT_FOR_DATA.search(option) or not (parts := parts_of(function)):
                continue
            if not is_bare(function):
                text = "".join(parts[0].split())
                value = f"{static_digests.of_tokens([text])}:{_before_its_path(text)}"
                yield Number(layer.name, Standing.OUTER if layer in outer else Standing.INNER, NumberUse.CODE, value)


def is_bare(function: Any) -> bool:
    """Whether its code is there, and is seen to have no literal."""
    text = "".join("".join(parts_of(function)[:1]).split())
    return not _holds_a_function(text) and _has(_before_its_path(text) or text, _spelled((None,)))


def in_a_layer(layer: Any) -> Iterator[Number]:
    """The same for a live one. tf-keras writes the code of a library's function too, if a Lambda has it."""
    for name, function in vars(layer).items():
        if type(function) is not FunctionType or _NOT_FOR_DATA.search(name):
            continue
        if (name == "function" or not is_of_a_library(function)) and function.__code__.co_consts != (None,):
            digest = static_digests.of_tokens([base64.b64encode(marshal.dumps(function.__code__)).decode()])
            value = f"{digest}:{_spelled(function.__code__.co_consts)}:{':'.join(_operations(function.__code__))}"
            yield Number(layer.name, Standing.INNER, NumberUse.LITERALS, value)


def are_alike(code: Number, other: Number) -> bool:
    (digest, _, head), (other_digest, _, theirs) = code.value.partition(":"), other.value.partition(":")
    if digest == other_digest or not head:
        return digest == other_digest
    if other.use is not NumberUse.LITERALS:
        return _are_equal_but_for_flags(head, theirs)
    literals, _, rest = theirs.partition(":")
    start, *operations = rest.split(":")
    return _has(head, literals) and (not _has(head, start) or all(_has(head, step) for step in operations))


def _operations(code: CodeType) -> Iterator[str]:
    """How such code starts in this version of Python, and then each literal with its operator, as in `/ 255`."""
    yield f"..{dis.opmap['RESUME']:02x}00"
    for literal, step in pairwise(dis.get_instructions(code)):
        if (literal.opname, step.opname) == ("LOAD_CONST", "BINARY_OP"):
            yield code.co_code[literal.offset : step.offset + 2].hex()


def _are_equal_but_for_flags(ours: str, theirs: str) -> bool:
    """The tag of a number or a tuple has a flag if anything else refers to it, as TF does once it has run the code."""
    if len(ours) != len(theirs):
        return False
    return all(_is_a_flag(ours, at, letter) for at, letter in enumerate(theirs) if letter != ours[at])


def _is_a_flag(text: str, at: int, other_letter: str) -> bool:
    """Of a group's four letters, the first three each have the first bit of a byte."""
    byte = at % 4
    group = text[at - byte : at - byte + 4]
    differing_bits = _BASE_64.find(text[at]) ^ _BASE_64.find(other_letter)
    if byte == 3 or differing_bits != _FIRST_BITS[byte]:
        return False
    return any(_has(group, "..," * byte + tag + ",.." * (2 - byte)) for tag in _FLAGGED)


def _before_its_path(text: str) -> str:
    """Empty where that is not plain to see. The path is its author's, so it is not passed on."""
    starts = [at for path in _PATHS for at in _places(text, path)]
    is_plain = len(starts) == 1 and not _holds_a_function(text) and _has(text[starts[0] :], b".py".hex())
    return text[: starts[0]] if is_plain else ""


def _holds_a_function(text: str) -> bool:
    """An inner one has literals of its own."""
    return _has(text[4:], _FUNCTION)


def _spelled(literals: tuple[Any, ...]) -> str:
    """Empty if one is a function."""
    items = []
    seen = set()
    pending: list[Any] = [literals]
    while pending:
        literal = pending.pop()
        if id(literal) in seen and not isinstance(literal, bool | None):
            items.append(_REPEAT)
        elif isinstance(literal, tuple) and len(literal) < 256:
            items.append(f"{_TUPLE}{len(literal):02x}")
            pending += reversed(literal)
        elif isinstance(literal, int | float | str | EllipsisType | None):
            items.append(marshal.dumps(literal).hex())
        else:
            return ""
        seen.add(id(literal))
    return ",".join(items)


def _has(text: str, spelled: str) -> bool:
    return bool(_SPELLED.fullmatch(spelled) and _places(text, spelled))


def _places(text: str, spelled: str) -> list[int]:
    """The groups of four letters in which it starts."""
    pattern = _encoded(spelled)
    return [at for at in range(0, len(text), 4) if pattern.match(text, at)]


@lru_cache(maxsize=256)
def _encoded(spelled: str) -> re.Pattern[str]:
    """In base64, from any of a group's three bytes. The first bit of an item depends on reference counts."""
    bits = ""
    for item in spelled.split(","):
        bits += "." + "".join("...." if digit == "." else f"{int(digit, 16):04b}" for digit in item)[1:]
    shifted = ("." * shift + bits + "." * 5 for shift in (0, 8, 16))
    return re.compile("|".join("".join(map(_letters, re.findall(".{6}", each))) for each in shifted))


@lru_cache(maxsize=3**6)
def _letters(bits: str) -> str:
    return "[" + "".join(letter for at, letter in enumerate(_BASE_64) if re.fullmatch(bits, f"{at:06b}")) + "]"
