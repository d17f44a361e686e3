"""The state that Keras's preprocessing layers keep in their configurations and in files, and not in variables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.core import static_state, tree
from bridge.core.errors import Malformed
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source, objects
from bridge.core.static_state import KEYS, VALUES
from bridge.core.tensor import TensorRecord
from bridge.keras_model.model_config import LayerConfig, snake_case

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization", "IndexLookup")
_NUMBERS = {"Normalization": ("mean", "variance"), "Discretization": ("bin_boundaries",)}
_NUMBERS |= dict.fromkeys(_LOOKUPS, ("idf_weights",))
_USUAL_RESERVED = ("", "[UNK]", "-1")


def records(model: LayerConfig | None, vocabularies: Mapping[str, bytes]) -> list[TensorRecord]:
    """`vocabularies` has each vocabulary file's text, by the place of its layer, such as `layers/string_lookup_1`."""
    files = {_plain_place(place): text for place, text in vocabularies.items() if text}
    groups: list[tuple[str, dict[str, Source]]] = []
    seen = set()
    layers = list(_placed(model, "")) if model else []
    for place, layer in layers:
        text = files.pop(place, None)
        parts = numbers(layer.kind, layer.options)
        if layer.kind in _LOOKUPS:
            parts |= _table(layer, text)
        content = str([source.read().tolist() for source in parts.values()])
        if parts and (layer.name, content) not in seen:  # a shared layer is in each model's configuration
            seen.add((layer.name, content))
            groups.append((layer.name, parts))
    for place, text in files.items():  # in a custom layer, which has no configuration for what it holds
        groups.append((place, _keys_and_ids(_lines(text), _USUAL_RESERVED, 0, False)))
    tensors = []
    for owner, (_, parts) in zip(tree.distinct(owner for owner, _ in groups), groups, strict=True):
        tensors += [static_state.record(owner, part, source) for part, source in parts.items()]
    return tensors


def numbers(kind: str, options: Mapping[str, Any]) -> dict[str, Source]:
    found: dict[str, Source] = {}
    for name in _NUMBERS.get(kind, ()):
        if (value := _unwrapped(options.get(name))) is not None:
            try:
                found[name] = InMemory(np.array(value, np.float32))
            except (ValueError, TypeError, OverflowError) as error:
                raise Malformed(f"a layer's {name} is not an array of numbers") from error
    return found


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


def _unwrapped(value: Any) -> Any:
    """Keras writes an array, a tensor or a tuple as an object that holds a list."""
    if not isinstance(value, dict):
        return value
    inner = value.get("config")
    return inner.get("value") if isinstance(inner, dict) else value.get("items")


def _lines(text: bytes) -> list[str]:
    return text.decode("utf-8", "surrogateescape").replace("\r\n", "\n").split("\n")


def _table(layer: LayerConfig, text: bytes | None) -> dict[str, Source]:
    options = layer.options
    given = _unwrapped(options.get("vocabulary"))
    if text is not None:
        tokens = _lines(text)
    elif isinstance(given, list) and given:
        tokens = [str(_unwrapped(token)) for token in given]
    else:
        tokens = []  # so that a template with no vocabulary does not pass for one with the source's
    is_text = layer.kind == "TextVectorization"
    mask = "" if is_text else options.get("mask_token")
    has_mask = mask is not None and options.get("output_mode", "int") == "int"
    unknown = options.get("num_oov_indices", 1)
    unknown = unknown if isinstance(unknown, int) and 0 <= unknown < 1 << 31 else 1
    reserved = [str(options.get("oov_token", "[UNK]")), *([] if mask is None else [str(mask)])]
    parts = _keys_and_ids(tokens, reserved, has_mask + unknown, layer.kind == "IntegerLookup")
    if isinstance(given, str) and text is None:  # a path outside the model, which is not followed
        return parts | {"file": InMemory(objects([given.encode("utf-8", "replace")], (1,)))}
    return {KEYS: parts[VALUES], VALUES: parts[KEYS]} if options.get("invert") else parts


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
