"""Where a weight stands in its model. Unlike an automatic name, that is the same in every process."""

from enum import StrEnum
from typing import NamedTuple

LayerPath = tuple[int, ...]  # (3, 1): the first layer with weights inside the third. 0 is a model's own weights
Outline = tuple[str, ...]  # digests of a model's layers, each as one kind of file shows them
NTH_LAYER = "#"  # in a path or a key, before a layer's number
UNKNOWN_NAME = "?"


class ListOrder(StrEnum):
    """What order a file lists its weights in."""

    AS_BUILT = ""
    FROZEN_LAST = "frozen last"
    TRAINED_FIRST = "trained first"  # in the whole model, and it says which those are
    BY_CLASS = "by class"  # only the layers of one class are in order
    BY_NAME = "by name"  # as a tree's keys sort, which says nothing of its model


class WeightIdentity(NamedTuple):
    """A weight's place, in each of the ways that its file can tell. A live model can tell them all."""

    variable: str = ""  # its own name, after those of the layers that it is in
    model: str = ""  # the path to its model, where a checkpoint holds more than that
    path: str = ""  # by attributes, from the checkpoint's root: `student/#2/cell/kernel`
    keys: tuple[str, ...] = ()  # by classes, as its model's own file has it: `layers/dense#2/0`
    layers: tuple[LayerPath, ...] = ()  # as deep as is known. A shared layer has several
    order: int | None = None  # among the weights there
    listed: ListOrder = ListOrder.AS_BUILT
    is_frozen: bool | None = None  # only a live model and an export tell
    is_named: bool = True  # if not, its reader made `variable` up
    automatic: tuple[str, ...] = ()  # the names in `variable` that are numbered in order of creation, without numbers
    outline: Outline = ()  # of the layers around its own, unless it is known that none runs beside that
    trained_as: int | None = None  # its place among its model's trained weights, where a file has that and no layers
    read_as: int | None = None  # its place among the like weights that a call reads. A trace and an export tell
    needed_as: int | None = None  # likewise, in an order that does not depend on that of its code's statements
    is_drafted: bool = False  # rules carried it here
