"""The settings of a Keras optimizer that are no part of its state, from a configuration or from the live one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_NO_EFFECT = ("name", "jit_compile", "is_legacy_optimizer")
_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")


def of_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Each setting that is in use, as text."""
    found = {}
    for name, value in options.items():
        is_idle = name in _NO_EFFECT or (name.startswith("ema_") and not options.get("use_ema"))
        if not is_idle and value is not None and value is not False:
            found[name] = _text(value)
    return found


def of_optimizer(optimizer: Any) -> dict[str, str]:
    """Under loss scaling, those of the inner optimizer."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    try:
        found = of_options(optimizer.get_config())
    except Exception:  # a user's own optimizer or schedule need not have a configuration
        found = of_options({name: value for name, value in vars(optimizer).items() if _is_plain(name, value)})
    if any(getattr(optimizer, name, None) for name in _EXCLUSIONS):
        found["exclude_from_weight_decay"] = "some weights"
    return found


def _is_plain(name: str, value: Any) -> bool:
    return not name.startswith("_") and name != "built" and isinstance(value, bool | int | float)


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, Mapping) and isinstance(value.get("config"), Mapping) and depth < 2:
        given = {name: item for name, item in value["config"].items() if name != "name" and item is not None}
        return f"{value.get('class_name')}({', '.join(f'{n}={_text(v, depth + 1)}' for n, v in given.items())})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:200]
