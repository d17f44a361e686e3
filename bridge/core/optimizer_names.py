"""The usual names of optimizer state, for the files that do not mark it."""

from __future__ import annotations

import re
from enum import Enum, auto

# Optax's slots, each of which is a tree like that of the weights.
TREE_SLOTS = frozenset({"mu", "nu", "nu_max", "trace", "sum_of_squares", "ema", "e_g", "e_x", "acc_grads"})
ACCUMULATORS = ("accumulated_gradients", "acc_grads")  # Keras's and Optax's gradients since the last update
_OPTIMIZER_KEYS = frozenset({"opt_state", "optimizer_state", "param_states"})
_WRAPPER_KEYS = frozenset({"inner_opt_state", "acc_grads", "mini_step", "gradient_step", "hyperparams_states"})
USUAL_ROOTS = ("params", "model")
# Google BERT's slots and Mesh-TF's, which are named by an ending after their weight's name.
SLOT_ENDING = re.compile(r"(/adam_[mv]|_slot_(m|v|vr|vc))$")
# What people call a moving average of the weights.
AVERAGE = re.compile(
    r"ema(_state)?|(ema|avg|averaged?)_(params|weights|model)|(params|weights|model)_(ema|avg)|ExponentialMovingAverage"
)


class Follows(Enum):
    """What a slot accumulates, which says how it changes when its weight does."""

    WEIGHT = auto()
    GRADIENT = auto()
    SQUARED_GRADIENT = auto()
    UNKNOWN = auto()


FOLLOWS = {
    "average": Follows.WEIGHT,
    **dict.fromkeys(["m", "mu", "momentum", "trace", "mg", "average_gradient", "adam_m"], Follows.GRADIENT),
    **dict.fromkeys(ACCUMULATORS, Follows.GRADIENT),
    **dict.fromkeys(
        ["v", "nu", "vhat", "nu_max", "velocity", "rms", "accumulator", "sum_of_squares", "e_g", "adam_v",
         "accum_grad", "accumulated_grad", "accumulated_grads"],
        Follows.SQUARED_GRADIENT,
    ),
}  # fmt: skip


def is_optimizer_name(name: str) -> bool:
    """T5X keeps its weights under `optimizer/target`."""
    parts = name.split("/")
    if not (_OPTIMIZER_KEYS.isdisjoint(parts) and _WRAPPER_KEYS.isdisjoint(parts)) or SLOT_ENDING.search(name):
        return True
    return parts[0] == "optimizer" and {"target", "model", "_trainable_variables"}.isdisjoint(parts[1:2])
