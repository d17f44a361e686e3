"""The state that Keras's preprocessing layers keep in their configurations and in files, and not in variables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source, objects
from bridge.core.static_state import BUCKETS, DEFAULT, KEYS, VALUES, Group
from bridge.keras_model import given_arrays
from bridge.keras_model.given_arrays import USUAL_RESERVED, unwrapped
from bridge.keras_model.model_config import LayerConfig, snake_case

LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization", "IndexLookup")
NUMBERS = {
    "Normalization": ("mean", "variance"),
    "Discretization": ("bin_boundaries",),
    "Rescaling": ("scale", "offset"),
    **dict.fromkeys(LOOKUPS, ("idf_weights",)),
}
PATH = "file"  # the part of a table whose tokens are in a file outside the model
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def groups(model: LayerConfig | None, vocabularies: Mapping[str, bytes], stored: Mapping[str, Source]) -> list[Group]:
    """`vocabularies` has each vocabulary file's text, by the place of its layer, such as `layers/string_lookup_1`.

    `stored` has the weights file's tensors by their keys.
    """
    files = {_plain_place(place): text for place, text in vocabularies.items() if text}
    found: list[Group] = []
    seen = set()
    layers = list(_placed(model, "")) if model else []
    for place, layer in layers:
        own = of_options(layer.name, layer.kind, layer.options)
        if layer.kind in LOOKUPS:
            parts = _table(layer, files.pop(place, None)) | (own[0][1] if own else {})
            if idf_weights := stored.get(f"{place}/vars/idf_weights"):
                parts["idf_weights"] = idf_weights
            elif "idf_weights" in parts:
                parts["idf_weights"] = _with_weights_for_unknown_tokens(parts["idf_weights"], parts[VALUES])
            own = [(layer.name, parts)]
        elif layer.kind not in NUMBERS:  # an .h5 does not always say that a class is custom
            owner = layer.name or snake_case(layer.kind)
            own = [*given_arrays.in_options(owner, layer.options), *given_arrays.in_calls(layer.name, layer.calls)]
        content = str([source.read().tolist() for _, parts in own for source in parts.values()])
        if (layer.name, content) not in seen:  # a shared layer is in each model's configuration
            seen.add((layer.name, content))
            found += own
    for place, text in files.items():  # in a custom layer, which has no configuration for what it holds
        found.append((place, _keys_and_ids(_lines(text), USUAL_RESERVED, 0, False)))
    return found


def of_options(name: str, kind: str, options: Mapping[str, Any]) -> list[Group]:
    """The numbers that a layer was given. A graph shows those of Rescaling as plain constants."""
    found: dict[str, Source] = {}
    for option in NUMBERS.get(kind, ()):
        if (value := unwrapped(options.get(option))) is not None:
            try:
                found[option] = InMemory(np.array(value, np.float32))
            except (ValueError, TypeError, OverflowError) as error:
                raise Malformed(f"a layer's {option} is not an array of numbers") from error
    if kind == "Rescaling":
        found = {option: source for option, source in found.items() if prod(source.shape) > 1}
    return [(name, found)] if found else []


def for_unknown_tokens(default: Any, buckets: int) -> dict[str, Source]:
    """What a table answers to a key that it lacks, and among how many ids such keys are then spread by a hash."""
    is_text = isinstance(default, str | bytes)
    parts: dict[str, Source] = {DEFAULT: InMemory(np.array([default], object if is_text else None))}
    return parts | {BUCKETS: InMemory(np.array([buckets]))} if buckets else parts


def _with_weights_for_unknown_tokens(weights: Source, ids: Source) -> Source:
    """Keras gives them the mean of those that it was given."""
    if weights.shape != ids.shape or ids.dtype != "int64" or not prod(ids.shape):
        return weights
    values = weights.read()
    unknown = min(int(ids.read().min()), len(values))
    return InMemory(np.pad(values, (unknown, 0), constant_values=values.mean(dtype=np.float64)))


def _plain_place(place: str) -> str:
    """TextVectorization's inner layer saves the same file again, and Keras 2.13 had another name for `layers`."""
    return re.sub(r"\b_layer_checkpoint_dependencies\b", "layers", place).removesuffix("/_lookup_layer")


def _placed(config: LayerConfig, place: str) -> Iterator[tuple[str, LayerConfig]]:
    yield place.rstrip("/"), config
    uses: Counter[str] = Counter()
    for layer in config.layers:
        kind = snake_case(layer.kind)
        edge = f"{kind}_{uses[kind]}" if uses[kind] else kind
        uses[kind] += 1
        yield from _placed(layer, f"{place}layers/{edge}/")
    for option, inner in config.inner.items():
        yield from _placed(inner, f"{place}{option}/")


def _lines(text: bytes) -> list[str]:
    return text.decode("utf-8", "surrogateescape").replace("\r\n", "\n").split("\n")


def _table(layer: LayerConfig, text: bytes | None) -> dict[str, Source]:
    options = layer.options
    given = unwrapped(options.get("vocabulary"))
    if text is not None:
        tokens = _lines(text)
    elif isinstance(given, list) and given:
        tokens = [str(unwrapped(token)) for token in given]
    else:
        tokens = []  # so that a template with no vocabulary does not pass for one with the source's
    is_text = layer.kind == "TextVectorization"
    mask = "" if is_text else options.get("mask_token")
    has_mask = mask is not None and options.get("output_mode", "int") == "int"
    unknown = options.get("num_oov_indices", 1)
    unknown = unknown if isinstance(unknown, int) and 0 <= unknown < 1 << 31 else 1
    reserved = [str(options.get("oov_token", "[UNK]")), *([] if mask is None else [str(mask)])]
    parts = _keys_and_ids(tokens, reserved, has_mask + unknown, layer.kind == "IntegerLookup")
    if isinstance(given, str) and text is None:  # a path from a file is never followed
        return parts | {PATH: InMemory(objects([given.encode("utf-8", "replace")], (1,)))}
    if options.get("invert"):
        default = int(reserved[0]) if layer.kind == "IntegerLookup" and _INTEGER.fullmatch(reserved[0]) else reserved[0]
        return {KEYS: parts[VALUES], VALUES: parts[KEYS]} | for_unknown_tokens(default, 0)
    is_hashed = unknown > 1 and layer.kind != "IntegerLookup"
    return parts | for_unknown_tokens(int(has_mask) if unknown == 1 else -1, unknown if is_hashed else 0)


def _keys_and_ids(
    tokens: Sequence[str], reserved: Sequence[str], first_id: int, are_integers: bool
) -> dict[str, Source]:
    """As TF's table has them: without the tokens for a mask and for what is unknown, which may lead the list."""
    skipped = next((at for at, token in enumerate(tokens) if token not in reserved), len(tokens))
    tokens = tokens[skipped:]
    ids = InMemory(np.arange(len(tokens), dtype=np.int64) + (first_id or skipped))
    if not are_integers:
        words = [token.encode("utf-8", "surrogateescape") for token in tokens]
        return {KEYS: InMemory(objects(words, (len(words),))), VALUES: ids}
    try:
        return {KEYS: InMemory(np.array([int(token) for token in tokens], np.int64)), VALUES: ids}
    except (ValueError, OverflowError) as error:
        raise Malformed("an IntegerLookup's vocabulary holds something other than integers") from error
