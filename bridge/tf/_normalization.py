"""Keras's Normalization layer computes with copies of its variables, which it refreshes only when it is told to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_COPIES = ("mean", "variance")


def among(objects: Iterable[Any]) -> list[Any]:
    return [obj for obj in objects if hasattr(type(obj), "finalize_state") and hasattr(obj, "adapt_mean")]


def refresh(layers: Iterable[Any]) -> None:
    for layer in layers:
        layer.finalize_state()


@contextmanager
def reading_variables(layers: Sequence[Any]) -> Iterator[None]:
    """Inside a function that is being traced, makes the copies part of its graph."""
    before = [(layer, name, getattr(layer, name)) for layer in layers for name in _COPIES]
    try:
        refresh(layers)
        yield
    finally:
        for layer, name, copy in before:
            setattr(layer, name, copy)
