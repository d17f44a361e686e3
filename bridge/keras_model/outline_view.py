"""One view in a model's outline, which an identity holds as text."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class ViewKind(StrEnum):
    """What a view is made from."""

    WIRING = "wiring"
    SETTINGS = "settings"
    ACTIVATIONS = "activations"
    LAYERS = "layers"
    CODE = "code"
    NAMES = "names"
    NUMBERS = "numbers"
    CLASSES = "classes"
    FLOW = "flow"
    FLOW_ACTIVATIONS = "flow+"
    FLOW_INPUTS = "flow<"
    OWN_FLOW = "own"
    ENDPOINTS = "endpoints"
    PROGRAM = "program"
    UNKNOWN = "unknown"


class OutlineView(NamedTuple):
    """Digests of a model's layers, as one kind of file shows them."""

    kind: str
    generation: str = ""  # of Keras, where that matters
    layers: str = ""  # in any order
    in_order: str = ""

    @property
    def text(self) -> str:
        return ":".join(self)

    @classmethod
    def parse(cls, text: str) -> OutlineView:
        return cls(*text.split(":", 3))
