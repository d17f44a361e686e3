"""The columns, ids, thresholds and factors that a model has outside its weights, as a list for each kind of step.

A list is in the order in which the outputs need its steps, which every form of a model has in common.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from bridge.keras_model import need_order
from bridge.keras_model.listed_steps import WITH_IDS, ListedStep
from bridge.keras_model.model_numbers import ROUNDING, SAMPLED, Number, NumberUse, Standing
from bridge.keras_model.need_order import Node

# How the kinds of the lists start that a custom layer may have as an option: single columns, and its fields' sizes.
PICKS, FIELDS = "picks", "fields"
FIRST, LAST, AMONG = "first", "last", "among"  # where a step is: before any weight, after the last, or neither


class PlacedStep(NamedTuple):
    step: ListedStep
    owner: str
    place: str


def in_order(
    results: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]], steps: Mapping[Node, PlacedStep]
) -> Iterator[Number]:
    """A list is of a kind with the others that have as many such steps, at the same end of their models."""
    lists: dict[tuple[str, str], list[ListedStep]] = defaultdict(list)
    for node, operands in need_order.depth_first(results if steps else (), operands_of, set()):
        if node not in steps:
            continue
        step, owner, place = steps[node]
        if step.sign in WITH_IDS and not step.tolerance:
            yield _listed(owner, f"any{step.sign}", [step.ways])
        if step.filled_in is not None and place != AMONG:
            yield _listed(owner, "filled", [[step.filled_in]], ROUNDING)
        if step.curve:
            yield Number(owner, Standing.HELD if place == FIRST else Standing.INNER, NumberUse.CURVE, step.curve)
        if place == AMONG or (step.curve and place == LAST):  # formulas differ too much for a list
            heads = [steps[given].step for given in operands if given in steps and steps[given].step.is_one_column]
            if len(heads) == 1 and step.tolerance:  # its share in a blend
                yield _listed(owner, f"head{step.sign}", [heads[0].ways, step.ways], step.tolerance)
        elif step.first_ids:
            yield _listed(owner, FIELDS, [(first, after - first) for first, after in pairwise(step.first_ids)])
        else:
            lists[owner, place + step.sign].append(step)
    for (owner, kind), own in lists.items():
        ways = [tuple(step.ways) for step in own]
        yield _listed(owner, kind, ways, max(step.tolerance for step in own))
        if kind.endswith("[") and len(set(ways)) < len(ways):  # a converter takes a slice only once
            yield _listed(owner, kind, list(dict.fromkeys(ways)))
        columns = [step.ways for step in own if step.is_one_column and kind.startswith(FIRST)]
        if len(columns) > 1:  # a lag counts back from the end
            yield _listed(owner, PICKS, [{*ways, *map(abs, ways)} for ways in columns])


def of_an_option(owner: str, integers: Sequence[int], may_be_columns: bool) -> Iterator[Number]:
    """An export does not show the size of the last field."""
    ways = [[integer] for integer in integers]
    if len(ways) > 1:
        yield _listed(owner, FIELDS, ways[:-1])._replace(standing=Standing.OPTION)
    if len(set(integers)) == len(ways) > 1 and may_be_columns:
        yield _listed(owner, PICKS, ways)._replace(standing=Standing.OPTION)


def of_a_range(owner: str, step: float, codes_of_zero: Iterable[float]) -> Number:
    """That of quantized results, wherever they are."""
    return _listed(owner, "range", [[step], codes_of_zero], 8 * ROUNDING)


def _listed(owner: str, kind: str, steps: Sequence[Iterable[float]], tolerance: float = 0) -> Number:
    spelled = ",".join("|".join(map(str, sorted(ways))) for ways in steps[:SAMPLED])
    return Number(owner, Standing.HELD, NumberUse.STEP_LIST, f"{kind}.{len(steps)}={spelled}", 1, tolerance)
