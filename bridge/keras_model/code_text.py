"""What a Python function's code spells out, from its bytecode."""

from __future__ import annotations

import dis
import marshal
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_UNTELLING = ("EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN", "PRECALL", "TO_BOOL")
_ARITHMETIC = ("+", "-", "*", "/", "+=", "-=", "*=", "/=")
_ARITHMETIC_CALLS = ("add", "subtract", "multiply", "divide", "truediv", "clip", "clip_by_value", "minimum", "maximum")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_OF_NAMES = (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_DEREF")
_FILLS = ("append", "appendleft", "extend")
_TRAINS = re.compile(r"_?(is_)?(train|training|explore|augment)(_mode)?")
PIXELS = 255
_LITERALS = (int, float, str, tuple)
Steps = Sequence[dis.Instruction]


class CodeText(NamedTuple):
    words: frozenset[str] = frozenset()
    globals: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    updated: frozenset[str] = frozenset()  # from what they were, as a running mean is
    filled: frozenset[str] = frozenset()  # as by `values.append(x)` or `rows[at] = x`
    read: frozenset[str] = frozenset()  # at inference, and not just to be filled
    literals: frozenset[Any] = frozenset()
    dotted: frozenset[tuple[str, str]] = frozenset()  # as `np.random` is
    indexed: frozenset[Any] = frozenset()  # by a variable, as in `SCALES[mode]`
    sequences: frozenset[tuple[Any, ...]] = frozenset()  # of the numbers that each function applies
    # The rest have both literals and names.
    operands: frozenset[Any] = frozenset()  # to the right of an operator
    divisors: frozenset[Any] = frozenset()
    applied: frozenset[Any] = frozenset()  # in arithmetic, at inference
    chained: frozenset[Any] = frozenset()  # to what a float was applied to, as in `x / 127.5 - 1`
    in_branches: frozenset[Any] = frozenset()  # but for those of training
    in_training: frozenset[Any] = frozenset()
    at_inference: frozenset[Any] = frozenset()

    def joined(self, other: CodeText) -> CodeText:
        return CodeText(*(ours | theirs if theirs else ours for ours, theirs in zip(self, other, strict=True)))

    def may_be_served(self, name_or_literal: Any) -> bool:
        return name_or_literal in self.at_inference or name_or_literal not in self.in_training


@lru_cache(maxsize=4096)
def of(code: CodeType) -> CodeText:
    """From a copy, since to hold a function's literal would change the text that Keras saves for it."""
    return _read(marshal.loads(marshal.dumps(code)))


def _read(code: CodeType) -> CodeText:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _UNTELLING]
    training, conditional = _branches(steps)
    served = [step for step in steps if step.offset not in training]
    pairs = list(pairwise(steps))
    filled = list(_filled(steps))
    applied = list(_in_arithmetic(served))
    text = CodeText(
        words=frozenset(code.co_names),
        globals=_loaded(step for step in steps if step.opname == "LOAD_GLOBAL"),
        assigned=frozenset(step.argval for step in steps if _assigns(step, code)),
        updated=frozenset(_updated(steps, code)),
        filled=_loaded(filled),
        read=_loaded(step for step in served if step.opname in _OF_NAMES and step not in filled),
        literals=frozenset(value for value in code.co_consts if type(value) in _LITERALS),
        dotted=frozenset((a.argval, b.argval) for a, b in pairs if "LOAD" in a.opname and b.opname in _ATTRIBUTES),
        indexed=_loaded(a for (a, key), (_, then) in pairwise(pairs) if _is_local(key) and "SUBSCR" in then.opname),
        operands=_loaded(a for a, b in pairs if b.opname == "BINARY_OP"),
        divisors=_loaded(a for a, b in pairs if b.opname == "BINARY_OP" and b.argrepr in ("/", "/=")),
        sequences=frozenset([tuple(step.argval for step in applied if type(step.argval) in (int, float))]),
        applied=_loaded(applied),
        chained=_loaded(_chained(served)),
        in_branches=_loaded(step for step in served if step.offset in conditional),
        in_training=_loaded(step for step in steps if step.offset in training),
        at_inference=_loaded(served),
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            text = text.joined(_read(constant))
    return text


@lru_cache(maxsize=4096)
def returns_a_value(code: CodeType) -> bool:
    pairs = pairwise(dis.get_instructions(code))
    return any(b.opname in ("RETURN_VALUE", "YIELD_VALUE") and a.opname != "LOAD_CONST" for a, b in pairs)


def _loaded(steps: Iterable[dis.Instruction]) -> frozenset[Any]:
    return frozenset(step.argval for step in steps if "LOAD" in step.opname and type(step.argval) in _LITERALS)


def _is_local(step: dis.Instruction) -> bool:
    return step.opname.startswith("LOAD_FAST")


def _assigns(step: dis.Instruction, code: CodeType) -> bool:
    """To something that outlasts the call."""
    is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    return is_nonlocal or step.opname in ("STORE_ATTR", "STORE_GLOBAL")


def _updated(steps: Steps, code: CodeType) -> Iterator[str]:
    loaded = set()
    for step in steps:
        if step.opname in _OF_NAMES:
            loaded.add(step.argval)
        elif _assigns(step, code) and step.argval in loaded:
            yield step.argval


def _with_first_operands(steps: Steps) -> Iterator[tuple[int, dis.Instruction, dis.Instruction]]:
    """In the source, an operation starts where its left operand does, and a call where its callee does."""
    latest: dict[Any, dis.Instruction] = {}
    for at, step in enumerate(steps):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        yield at, step, latest.get(start, step)
        latest[start] = step


def _filled(steps: Steps) -> Iterator[dis.Instruction]:
    for at, step, first in _with_first_operands(steps):
        if step.opname == "STORE_SUBSCR":
            yield first
        elif step.opname in _ATTRIBUTES and step.argval in _FILLS:
            yield steps[at - 1]


def _in_arithmetic(steps: Steps) -> Iterator[dis.Instruction]:
    """As in `x - a`, `a * f(x)`, `x - stats["a"]`, `x - tf.constant(a)` and `tf.subtract(x, a)`."""
    for at, step, first in _with_first_operands(steps):
        if step.opname == "BINARY_OP" and step.argrepr in _ARITHMETIC:
            is_wrapped = steps[at - 1].opname in ("CALL", "BINARY_SUBSCR", "UNARY_NEGATIVE", "LIST_EXTEND")
            yield from (first, steps[at - 2] if is_wrapped else steps[at - 1])
        elif step.opname == "CALL" and first.opname in _ATTRIBUTES and first.argval in _ARITHMETIC_CALLS:
            yield from steps[at - max(step.argval - 1, 1) : at]


def _chained(steps: Steps) -> Iterator[dis.Instruction]:
    last = None  # the position of the latest operator in such a chain
    for at, (operand, operator) in enumerate(pairwise(steps)):
        if operator.argrepr in _ARITHMETIC and operator.opname == "BINARY_OP" and type(operand.argval) in (int, float):
            if last == at - 1:
                yield operand
            if last == at - 1 or type(operand.argval) is float or operand.argval == PIXELS:
                last = at + 1


def _in_losses(steps: Steps) -> Iterator[int]:
    for _, step, first in _with_first_operands(steps):
        if step.opname == "CALL" and first.argval == "add_loss":
            yield from range(first.offset, step.offset)


def _branches(steps: Steps) -> tuple[set[int], set[int]]:
    """The offsets that only training gets to, and those that depend on any condition."""
    training = set(_in_losses(steps))
    conditional: set[int] = set()
    offsets = [step.offset for step in steps]
    for at, jump in enumerate(steps):
        if "JUMP" not in jump.opname or "_IF_" not in jump.opname or jump.offset in training:
            continue
        target = jump.argval
        last = steps[bisect_left(offsets, target) - 1]
        end = last.argval if last.opname == "JUMP_FORWARD" else steps[-1].offset if "RETURN" in last.opname else target
        first, second = range(jump.offset, target), range(target, end)
        conditional.update(first, second)
        flag = str(steps[at - 1].argval)
        # Not as in `flag or training`, which has two ways in.
        if jump.opname.endswith(("FALSE", "TRUE")) and not steps[at + 1].is_jump_target:
            if_set, if_not = (first, second) if jump.opname.endswith("FALSE") else (second, first)
            training.update(if_set if _TRAINS.fullmatch(flag) else if_not if flag == "deterministic" else ())
    return training, conditional
