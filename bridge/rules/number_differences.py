"""A small constant in which two models differ, and the words for it."""

from __future__ import annotations

import re
from math import isnan
from typing import NamedTuple

from bridge.core.static_state import PREFIX
from bridge.keras_model.model_numbers import Number, NumberUse, Standing

ARCHITECTURE = f"{PREFIX}architecture"  # what `exclude=` knows all of a model's traits by
_IN_WORDS = (NumberUse.TEXT, NumberUse.SETTING, NumberUse.CURVE)
_OF_PADDING = re.compile("^the (unmasked|mask|merged mask|custom layer|mask after a recurrence) '")
_DOUBTS = (NumberUse.CODE, NumberUse.NAMED, NumberUse.LISTED)


class Difference(NamedTuple):
    """A number of each model, or of only one."""

    ours: Number | None
    theirs: Number | None

    @property
    def owner(self) -> str:
        return next(number.label for number in self if number)

    @property
    def name(self) -> str:
        name = ARCHITECTURE if self.pattern == ARCHITECTURE else f"{PREFIX}number"
        return f"{self.owner}/{name}".removeprefix("/")

    @property
    def pattern(self) -> str:
        """What `exclude=` takes to let it be."""
        if any(number and number.use is NumberUse.TRAIT for number in self):
            return ARCHITECTURE
        is_a_setting = any(number and number.use is NumberUse.SETTING for number in self)  # and not its vocabulary
        return f"{self.theirs.label if self.theirs else self.owner}/{PREFIX}{'number' if is_a_setting else '*'}"

    @property
    def is_a_doubt(self) -> bool:
        return None in self and any(number and number.use in _DOUBTS for number in self)

    def described(self, ours: str, theirs: str) -> str:
        if not (self.ours and self.theirs):
            has, lacks = (ours, theirs) if self.ours else (theirs, ours)
            if (number := next(filter(None, self))).use is NumberUse.NAMED:
                return f"{has} has the option {number.kind[1]}, and nothing shows that {lacks} was made with the same"
            if number.use is NumberUse.CODE:
                return f"{has} has code that is never decoded, and nothing shows that {lacks} has the same numbers"
            if number.use is NumberUse.UNREAD:
                return f"this JSON beside {has} is damaged, or differs from another there that has the same layers"
            if number.use is NumberUse.UNSERVED:
                return f"{has} does not serve the statistics that this layer's variables hold"
            if number.use is NumberUse.ROUTE:
                return f"{has} has a call of such a layer that {lacks} lacks"
            if number.use is NumberUse.LISTED:
                return f"{has} has this layer, whose code may shift or scale, and {lacks} has none like it"
            return f"{has} has {_in_words(number)} that {lacks} lacks"
        if self.ours.use in (NumberUse.NAMED, NumberUse.UNTAKEN) and (self.ours.size > 1 or "[" in self.ours.value):
            return f"{ours} has other values in {self.ours.kind[1] or 'its code'} than {theirs}"
        if NumberUse.LOOKED_UP in (self.ours.use, self.theirs.use):
            hashes, looks_up = (ours, theirs) if self.ours.use is NumberUse.HASH else (theirs, ours)
            return f"{hashes} hashes tokens where {looks_up} has a vocabulary"
        if self.ours.use is NumberUse.PROGRAM:
            return f"{ours} has the same operations as {theirs}, with other settings, constants or order"
        if self.ours.use is NumberUse.ROUTE:
            return f"{ours} has this step in another place than {theirs}"
        if self.ours.use is NumberUse.TOKENS:
            return f"{ours} has another vocabulary than {theirs}"
        if self.ours.use is NumberUse.VARIABLE:
            return f"{ours} computes with other values of this variable than {theirs}"
        if self.ours.use is NumberUse.COLUMN:
            return f"{ours} takes other columns of its inputs than {theirs}"
        if self.ours.use is NumberUse.STEP_LIST:
            return f"{ours} takes other columns than {theirs}, or has other ids, thresholds or factors for them"
        if self.ours.use is NumberUse.ORDER:
            what = "constants" if self.ours.standing is Standing.INNER else "features or outputs"
            return f"{ours} has its {what} in another order than {theirs}"
        if self.ours.use is NumberUse.HASH:
            return f"{ours} has another salt or number of bins than {theirs}"
        return f"{ours} has {_in_words(self.ours)} where {theirs} has {_in_words(self.theirs)}"

    def refusal(self) -> str:
        if self.ours and self.ours.use is NumberUse.VARIABLE:
            return (
                f"{self.described('the target', 'the checkpoint')}, and its root does not track it. Give it the values "
                f"that it had at the save, and then restore. If they are meant to differ, say so with "
                f"exclude={self.pattern!r}"
            )
        if any(number and number.use is NumberUse.UNREAD for number in self):
            return (
                f"{self.described('the target', 'the checkpoint')}, so the statistics that the weights go by are not "
                "known. Put their model's JSON there under the name of their file. If you know that the two models "
                f"were built alike, say so with exclude={self.pattern!r}"
            )
        if self.theirs and self.theirs.use is NumberUse.UNSERVED:
            return (
                f"{self.described('the target', 'the checkpoint')}, as after a set_weights() with no finalize_state(). "
                f"The target would get the variables. If those are the right ones, say so with exclude={self.pattern!r}"
            )
        if any(number and number.use is NumberUse.TRAIT and _OF_PADDING.search(number.value) for number in self):
            return (
                f"{self.described('the target', 'the checkpoint')}, outside its variables. Releases of Keras pass a "
                "mask of padding on by other rules. Call each layer with the `mask=` that it had in the checkpoint's "
                f"model. If no input is padded, or they are meant to differ, say so with exclude={self.pattern!r}"
            )
        if self.is_a_doubt:
            return (
                f"{self.described('the target', 'the checkpoint')}, outside its variables. Compare how the two were "
                f"built. If this layer is the same in both, or meant to differ, say so with exclude={self.pattern!r}"
            )
        return (
            f"{self.described('the target', 'the checkpoint')}, outside its variables. Build or export the target as "
            f"the checkpoint's model was. If they are meant to differ, say so with exclude={self.pattern!r}"
        )

    def refusal_of_a_folded_step(self) -> str:
        return (
            f"{self.described('the target', 'the checkpoint')}, outside its variables. Its converter may have folded "
            "that step into the weights, and the target would then apply it twice. Build the target without it"
        )


def doubt_between(rival: str) -> str:
    return (
        f"the checkpoint has several layers like it, and nothing shows which goes with these weights. {rival} has "
        f"other values outside its variables. If that is another layer, say so with exclude={f'{rival}/{PREFIX}*'!r}"
    )


def _in_words(number: Number) -> str:
    if number.use is NumberUse.UNTAKEN:
        return f"{number.value.removeprefix('=') if number.size == 1 else 'an array'} in a branch of its code"
    if number.use is NumberUse.TRAIT:
        return number.value
    if number.use is NumberUse.NAMED:
        return f"the option {number.value}"
    if number.use is NumberUse.TOKENS:
        return f"a list of {number.size} tokens"
    if number.use in _IN_WORDS or (number.use is NumberUse.APPLIED and isnan(number.amount)):
        return f"the {'setting' if '=' in number.value else 'step'} {number.value!r}"
    what = {NumberUse.SHIFT: "an offset", NumberUse.SCALE: "a factor", NumberUse.DIVISOR: "a divisor"}.get(
        number.use, "a constant"
    )
    if number.size > 1:
        return f"{what} with {number.size} values, around {number.amount:.5g}"
    return f"{what} of {number.amount:.7g}" if number.tolerance else f"{what} of {number.value}"
