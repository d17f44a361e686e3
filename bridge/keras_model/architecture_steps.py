"""A step of a model's function, with what its values have been through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from bridge.keras_model.architecture_traits import Trait, Weight

NO_TRAIT = Trait("", "", Weight.NONE)


class DataWay(NamedTuple):
    """The inputs, the results of one product, or several of those together."""

    start: int
    join: Trait | None = None
    layer: str = ""  # of the product


class StepRole(Enum):
    ACTIVATION = auto()
    NORM = auto()
    SUM = auto()  # of several ways
    LOOP = auto()
    UNKNOWN = auto()  # it may be any of those
    OTHER = auto()


class LoopStage(IntEnum):
    BEFORE = 0
    AFTER = 1
    SCORED = 2  # a product has come after it


class Trail(NamedTuple):
    """The last step that had a role, and what has come since that later steps go by."""

    start: int = -1
    role: StepRole = StepRole.OTHER
    marks: frozenset[Trait] = frozenset()


@dataclass(eq=False)
class ArchitectureStep:
    """A trait, a product, or where several values meet."""

    operands: Sequence[ArchitectureStep] = ()
    layer: str = ""
    trait: Trait = NO_TRAIT
    is_a_product: bool = False  # it may apply weights
    is_data: bool = False  # it depends on an input or a variable
    is_weighted: bool = False  # it is a product, or follows one
    tested: ArchitectureStep | None = None  # if it only says which values of that pass a test
    stage: LoopStage = LoopStage.BEFORE
    way: DataWay | None = None  # that its values came, if they depend on an input
    trail: Trail = field(default_factory=Trail)

    @property
    def is_a_mask(self) -> bool:
        return self.tested is not None


CONSTANT, VARIABLE = ArchitectureStep(), ArchitectureStep(is_data=True)
INPUT = ArchitectureStep(is_data=True, way=DataWay(-1))


def an_input() -> ArchitectureStep:
    """One that is told from the others."""
    return replace(INPUT)
