"""Optax, which trains the layers of Flax, Haiku and Equinox alike."""

from __future__ import annotations

from bridge.core import tree
from bridge.migration.conventions.forms import Convention, Rate, State, Update
from bridge.rules.learning_rates import value_of
from bridge.rules.name_index import ancestors

_BOXES = ("", "/value")
_ADAM = {"mu": "mu", "nu": "nu"}


def _counts(state: State) -> bool:
    return state.scalar("count") is not None


def _ends_its_chain(state: State) -> bool:
    """Then nothing scales the trace afterwards, so it is the update itself."""
    chain, _, position = state.name.rpartition("/")
    if not position.isdecimal():
        return False
    places = {place for name in state.checkpoint for place in ancestors(name)}
    places |= set(map(tree.join, state.checkpoint.containers))
    return f"{chain}/{int(position) - 1}" in places and f"{chain}/{int(position) + 1}" not in places


def _starts_its_chain(state: State) -> bool:
    """As in `optax.sgd`. Steps that keep no state leave no sign of what they do."""
    return state.name.endswith("/0")


def _is_as_in_rmsprop(state: State) -> bool:
    """`optax.rmsprop` has the learning rate between its second moment and its trace."""
    owners = {tree.slot: tree.owner for tree in state.trees}
    return "trace" not in owners or (owners["nu"].endswith("/0") and owners["trace"].endswith("/2"))


def precedes_a_schedule(state: State) -> bool:
    """Whether the next state in its chain counts steps, as in `optax.sgd` with a schedule."""
    chain, _, position = state.name.rpartition("/")
    return position.isdecimal() and any(f"{chain}/{int(position) + 1}/count{box}" in state.checkpoint for box in _BOXES)


def _follows_a_schedule(state: State) -> bool:
    """Whether a state that holds a count and nothing else comes earlier in any chain that it is in."""
    for place in ancestors(state.name):
        chain, _, position = place.rpartition("/")
        for earlier in range(int(position) if position.isdecimal() else 0):
            inside = [name for name in state.checkpoint if name.startswith(f"{chain}/{earlier}/")]
            if [name.removesuffix("/value") for name in inside] == [f"{chain}/{earlier}/count"]:
                return True
    return False


def _rate(state: State, step: int | None) -> Rate | None:
    """Only `inject_hyperparams` keeps one, and it holds for the state's own step."""
    for place in reversed(ancestors(state.name)):
        for box in _BOXES:
            name = f"{place}/hyperparams/learning_rate{box}"
            if rate := value_of(state.checkpoint.by_name.get(name)):
                return Rate(rate, f"{place}/hyperparams_states/learning_rate/count{box}" not in state.checkpoint, name)
    return None


_TRACE = {"momentum": "trace"}
_RMSPROP = {"nu": "nu", "mu?": "mu", "momentum?": "trace"}
_OPTIMIZERS = (
    Update("adam", _ADAM, _counts),
    Update("adamax", _ADAM, _counts),
    Update(
        "amsgrad",
        _ADAM | {"nu_max": "nu_max"},
        differs="Optax's AMSGrad keeps the maximum of the bias-corrected second moment, and Keras's of the raw one",
    ),
    Update("lion", {"mu": "mu"}),
    Update(
        "sgd",
        _TRACE,
        lambda state: _starts_its_chain(state) and not _follows_a_schedule(state),
        sign=-1,
        is_by_rate=True,
    ),
    Update(
        "sgd",
        _TRACE,
        lambda state: not (_starts_its_chain(state) or _ends_its_chain(state) or _follows_a_schedule(state)),
        sign=-1,
        is_by_rate=True,
        guess="the learning rate is applied after the trace, as in optax.sgd. If before, its slot's scale is 1",
    ),
    Update("sgd", _TRACE, lambda state: _ends_its_chain(state) and _follows_a_schedule(state)),
    Update(
        "sgd",
        _TRACE,
        lambda state: _ends_its_chain(state) and not _follows_a_schedule(state),
        guess="the trace ends its chain, so the learning rate is applied before it",
    ),
    Update(
        "sgd",
        _TRACE,
        lambda state: _follows_a_schedule(state) and not _ends_its_chain(state),
        differs="Optax's trace is scaled both before and after it in its chain, by factors that no file holds",
    ),
    Update("rmsprop", _RMSPROP, lambda state: not _counts(state) and _is_as_in_rmsprop(state)),
    Update(
        "rmsprop",
        _RMSPROP,
        lambda state: not _counts(state) and not _is_as_in_rmsprop(state),
        guess="the learning rate is applied before the trace, as in optax.rmsprop, whose chain has another order",
    ),
    Update("adagrad", {"sum_of_squares": "sum_of_squares"}),
    Update("adadelta", {"e_g": "e_g", "e_x": "e_x"}),
)

OPTAX = Convention("Optax", optimizers=_OPTIMIZERS, is_chained=True, rate=_rate)
