"""How a preprocessing layer makes its features, in the same words for a configuration, a layer and a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from bridge.core import limits
from bridge.keras_model.given_arrays import numeric, unwrapped
from bridge.keras_model.model_numbers import Number, NumberUse, Standing

KINDS = ("TextVectorization", "StringLookup", "IntegerLookup", "CategoryEncoding", "Hashing", "Discretization")
_OPTIONS = ("standardize", "split", "ngrams", "output_mode", "output_sequence_length", "invert", "mask_token")
# A graph has the same operation for both kinds of hot.
_MODES = {"count": "count", "tf_idf": "tf_idf", "multi_hot": "multi_hot", "one_hot": "multi_hot"}


def setting(layer: str, option: str, value: object) -> Number:
    return Number(layer, Standing.HELD, NumberUse.SETTING, f"{option}={value}")


def ngrams(layer: str, widths: Any) -> Number:
    return setting(layer, "ngrams", ",".join(map(str, sorted(widths))))


def mask_value(layer: str, value: Any) -> Iterator[Number]:
    if isinstance(value, str | bytes):
        yield setting(layer, "mask_value", quote(value if isinstance(value, bytes) else value.encode(errors="replace")))
    elif (values := numeric(value)) is not None and values.size == 1:
        yield setting(layer, "mask_value", f"{values.item() + 0:.6g}")


def options_of(layer: Any) -> dict[str, Any]:
    """Its `get_config()` would spell out its vocabulary too."""
    return {name: vars(layer).get(name, vars(layer).get(f"_{name}")) for name in _OPTIONS}


def of_options(layer: str, kind: str, options: Mapping[str, Any]) -> Iterator[Number]:
    if kind == "TextVectorization":
        if (split := options.get("split", "")) in (None, "whitespace", "character"):
            yield setting(layer, "split", split)
        widths = unwrapped(options.get("ngrams")) or 1
        if isinstance(widths, int):
            widths = list(range(1, min(widths, limits.RANK) + 1))
        if isinstance(widths, list | tuple) and all(isinstance(width, int) for width in widths):
            yield ngrams(layer, widths)
        if options.get("output_mode") == "int":
            yield setting(layer, "output_sequence_length", options.get("output_sequence_length"))
    mask = unwrapped(options.get("mask_token"))
    if kind == "IntegerLookup" and isinstance(mask, int) and not options.get("invert"):
        yield setting(layer, "mask_token", mask)
    if kind in ("Masking", "Hashing"):
        yield from mask_value(layer, options.get("mask_value"))
    if kind == "Normalization":
        yield setting(layer, "invert", bool(options.get("invert")))
    if kind in KINDS and (mode := _MODES.get(str(options.get("output_mode")))):
        yield setting(layer, "output_mode", mode)
