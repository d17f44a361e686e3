"""A probe: one input, and perhaps larger weights, on which two models are compared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Probe:
    """The name completes "they differ on ..."."""

    name: str
    inputs: Sequence[np.ndarray] | None = None  # the source's. None for those that were traced
    factors: Mapping[tuple[int, str], float] = field(default_factory=dict)  # for weights, by their side and name
    is_given: bool = False  # by the caller
    is_magnified: bool = False
    is_aimed: bool = False  # at every bound in the traces that no value has passed
    is_padded: bool = False
    is_edge: bool = False  # with values that the source guards against, or may
    is_retraced: bool = False  # even at the traced shapes, since a model takes another branch
    leeway: float = 1  # how many times the usual margin it needs
    padding: Sequence[np.ndarray] = ()  # for each length of sequence, the positions that both models mask
    empty_row: int | None = None  # one that is wholly masked, where the result depends on the mask's constant

    def unspecified(self, source: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Where two right implementations may differ. Never by a NaN, nor where the source has set its padding to 0."""
        found = np.zeros(output.shape, bool)
        if self.is_given:
            return found
        for padding in self.padding:
            if output.shape[:2] == padding.shape and source[padding].any():
                found[padding] = True
            if output.ndim == 4 and (output.shape[0], output.shape[2]) == padding.shape:  # attention's weights
                found.swapaxes(1, 2)[padding] = True
        if self.empty_row is not None and output.ndim and len(output) > self.empty_row:
            found[self.empty_row] = True
        return found & ~np.isnan(output) if output.dtype.kind == "f" else found


class ProbeGroup(NamedTuple):
    """Probes for one kind of fault, the most telling first. Only the first that both models take is used."""

    title: str
    probes: Iterable[Probe]
