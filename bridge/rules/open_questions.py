"""Refuses to apply drafted rules while one of their questions has no answer."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from bridge.core.errors import RuleError, counted, screenful
from bridge.core.tensor import TensorRecord
from bridge.rules.language import Undecided
from bridge.rules.slot_trees import Slot


def refuse(
    questions: Sequence[Undecided],
    tensors: Sequence[TensorRecord],
    slots: Mapping[TensorRecord, Slot],
    is_answered: Callable[[TensorRecord], bool],
) -> None:
    """A question is about the tensors under its name or, if some of them are slots, about those."""
    if not questions:
        return
    inside: dict[str, list[TensorRecord]] = defaultdict(list)
    for tensor in tensors:
        for end in re.finditer(r"[/.:]|\Z", tensor.name):
            inside[tensor.name[: end.start()]].append(tensor)
        if tensor in slots and slots[tensor].tree.is_suffix:
            inside[slots[tensor].tree.prefix].append(tensor)

    def is_open(source: str) -> bool:
        about = inside[source]
        if all(slots[tensor].tree.prefix.startswith(source) for tensor in about if tensor in slots):
            about = [tensor for tensor in about if tensor in slots] or about
        return not about or not all(map(is_answered, about))

    if still := [entry for entry in questions if is_open(entry.source)]:
        rows = [(entry.source, str(entry).removeprefix(f"{entry.source}: ")) for entry in still]
        raise RuleError(
            f"the rules leave {counted(len(still), 'question')} undecided. Answer with pairs= (--pair) when "
            "drafting them, or with rules of your own",
            screenful(rows, "the [[undecided]] of the rules"),
        )
