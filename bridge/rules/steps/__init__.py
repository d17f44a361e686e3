"""The steps of rules. Importing a step's module enters it in `STEPS`."""

from bridge.rules.steps.axis_steps import Flip, Reshape, Transpose, Trim
from bridge.rules.steps.chosen_parts import On
from bridge.rules.steps.count_steps import Recount
from bridge.rules.steps.head_steps import Deinterleave, Interleave
from bridge.rules.steps.part_steps import Concatenate, Regroup, Split, Stack, Ungroup, Unstack
from bridge.rules.steps.step import STEPS, Part, Step, StepContext, run
from bridge.rules.steps.value_steps import Add, AppendMean, DropMean, Scale

__all__ = [
    "STEPS", "Add", "AppendMean", "Concatenate", "Deinterleave", "DropMean", "Flip", "Interleave", "On", "Part",
    "Recount", "Regroup", "Reshape", "Scale", "Split", "Stack", "Step", "StepContext", "Transpose", "Trim", "Ungroup",
    "Unstack", "run",
]  # fmt: skip
