"""What a rule does to values. Each step turns a list of parts into another, lazily, and knows its opposite."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from bridge.core import dtypes, views
from bridge.core.layout import Layout, split_axes
from bridge.core.lazy import np
from bridge.core.sources import InMemory, Source


class Part(NamedTuple):
    source: Source
    layout: Layout | None = None


def _is_integer(value: Any) -> bool:
    return type(value) is int


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


_INTEGER = (_is_integer, "an integer")
_INTEGERS = (_list_of(_is_integer), "a list of integers")
_DTYPE = (lambda value: isinstance(value, str) and value in dtypes.ITEMSIZE.keys() - dtypes.OPAQUE, "a dtype's name")
_CUT = {"axis": _INTEGER, "parts": (lambda n: _is_integer(n) and n > 0, "a positive integer"), "sizes": _INTEGERS}
_STACK = {"over": (lambda value: isinstance(value, str), "a placeholder's name"), "axis": _INTEGER, "start": _INTEGER}
_GROUPS = {
    "groups": (_list_of(lambda g: bool(g) and _INTEGERS[0](g)), "a list of lists of integers"),
    "zero": _INTEGERS,
}
_BETAS = {"betas": (_list_of(lambda beta: isinstance(beta, float) and 0 < beta < 1), "a list of numbers below 1")}
_TRUE = {"on": (lambda value: value is True, "true")}

# The first option of each step is required, and may be written alone in place of the table.
OPTIONS: dict[str, dict[str, tuple[Callable[[Any], bool], str]]] = {
    "transpose": {"axes": _INTEGERS},
    "flip": {"axes": _INTEGERS},
    "reshape": {"to": _INTEGERS, "from": _INTEGERS},
    "cast": {"to": _DTYPE, "from": _DTYPE},
    "split": _CUT,
    "concatenate": _CUT,
    "stack": _STACK,
    "unstack": _STACK,
    "regroup": _GROUPS,
    "ungroup": _GROUPS,
    "copy": _TRUE,
    "same": _TRUE,
    "count_from_powers": _BETAS,
    "powers_from_count": _BETAS,
}
_PAIRS = [
    ("split", "concatenate"),
    ("stack", "unstack"),
    ("regroup", "ungroup"),
    ("copy", "same"),
    ("count_from_powers", "powers_from_count"),
]
_OPPOSITES = dict(_PAIRS) | {b: a for a, b in _PAIRS}


@dataclass(frozen=True)
class Step:
    """Anything wrong with a step, or with what it is given, is a ValueError for the rule to put its name to."""

    name: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, name: str, value: Any) -> Step:
        allowed = OPTIONS[name]
        required = next(iter(allowed))
        options = {k: _as_lists(v) for k, v in (value if isinstance(value, Mapping) else {required: value}).items()}
        if required not in options or not options.keys() <= allowed.keys():
            raise ValueError(f"{name} needs {required}, and takes only {', '.join(allowed)}")
        for option, given in options.items():
            if not allowed[option][0](given):
                raise ValueError(f"{name} needs {allowed[option][1]} for its {option}, not {given!r}")
        return cls(name, options)

    @property
    def as_written(self) -> Any:
        return dict(self.options) if len(self.options) > 1 else next(iter(self.options.values()))

    def opposite(self) -> Step:
        options = self.options
        if self.name == "transpose":
            axes = [axis % len(options["axes"]) for axis in options["axes"]]
            return Step(self.name, {"axes": sorted(range(len(axes)), key=axes.__getitem__)})
        if self.name in ("reshape", "cast"):
            if "from" not in options:
                raise ValueError(f"it does not say what it starts from; write {self.name} = {{ from = ..., to = ... }}")
            return Step(self.name, {"from": options["to"], "to": options["from"]})
        return Step(_OPPOSITES.get(self.name, self.name), options)

    def apply(self, parts: Sequence[Part], outputs: int, is_slot: bool) -> list[Part]:
        """`outputs` is how many names the rule has for its results."""
        name, options = self.name, self.options
        if any(part.source.dtype in dtypes.OPAQUE for part in parts):
            raise ValueError(f"{name} works on numbers, not on strings or variants")
        if name in _EACH:
            return [_EACH[name](part, options) for part in parts]
        if name in ("regroup", "ungroup"):
            return (_regroup if name == "regroup" else _ungroup)(parts, options, is_slot)
        if name in _MANY_TO_ONE:
            return [_MANY_TO_ONE[name](parts, options)]
        if len(parts) != 1:
            raise ValueError(f"{name} takes one tensor, and got {len(parts)}")
        return _ONE_TO_MANY[name](parts[0], options, outputs)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return axis % ndim


def _relaid(part: Part, source: Source, change: Callable[[list[Any]], list[Any]]) -> Part:
    layout = part.layout
    return Part(source, layout and Layout(layout.mesh, change(split_axes(layout, len(part.source.shape)))))


def _transpose(part: Part, options: Mapping[str, Any]) -> Part:
    ndim = len(part.source.shape)
    axes = [_axis(axis, ndim) for axis in options["axes"]]
    if sorted(axes) != list(range(ndim)):
        raise ValueError(f"transpose = {options['axes']} must list each of its {ndim} axes once")
    return _relaid(part, views.Transposed(part.source, axes), lambda spec: [spec[axis] for axis in axes])


def _flip(part: Part, options: Mapping[str, Any]) -> Part:
    axes = {_axis(axis, len(part.source.shape)) for axis in options["axes"]}
    return Part(views.Flipped(part.source, sorted(axes)), part.layout)


def _reshape(part: Part, options: Mapping[str, Any]) -> Part:
    def resolved(shape: list[int]) -> tuple[int, ...]:
        if shape.count(-1) > 1 or min(shape, default=0) < -1:
            raise ValueError(f"{shape} is not a shape")
        return tuple(prod(part.source.shape) // max(1, -prod(shape)) if dim == -1 else dim for dim in shape)

    if "from" in options and resolved(options["from"]) != part.source.shape:
        raise ValueError(f"reshape starts from {options['from']}, and got {list(part.source.shape)}")
    return Part(views.reshaped(part.source, resolved(options["to"])))


def _cast(part: Part, options: Mapping[str, Any]) -> Part:
    if options.get("from", part.source.dtype) != part.source.dtype:
        raise ValueError(f"cast starts from {options['from']}, and got {part.source.dtype}")
    return Part(views.Cast(part.source, options["to"]), part.layout)


def _split(part: Part, options: Mapping[str, Any], outputs: int) -> list[Part]:
    axis = _axis(options["axis"], len(part.source.shape))
    length, count = part.source.shape[axis], options.get("parts", outputs)
    sizes = options.get("sizes", [length // count] * count)
    if sum(sizes) != length or min(sizes, default=-1) < 0:
        raise ValueError(f"an axis of {length} does not split into {options.get('sizes', f'{count} equal parts')}")
    return [
        Part(views.Sliced(part.source, axis, *span), part.layout) for span in pairwise(accumulate(sizes, initial=0))
    ]


def _alike(parts: Sequence[Part], but_axis: int | None = None) -> list[Source]:
    sources = [part.source for part in parts]
    if len({(s.dtype, *(None if n == but_axis else dim for n, dim in enumerate(s.shape))) for s in sources}) > 1:
        found = dict.fromkeys(dtypes.describe(source.dtype, source.shape) for source in sources)
        raise ValueError(f"its parts do not go together: {', '.join(found)}")
    return sources


def _concatenate(parts: Sequence[Part], options: Mapping[str, Any]) -> Part:
    axis = _axis(options["axis"], len(parts[0].source.shape))
    sources = _alike(parts, axis)
    sizes = [source.shape[axis] for source in sources]
    # Run backwards, the rule must cut in the same places.
    if sizes != options.get("sizes", sizes[:1] * options.get("parts", len(sizes))):
        raise ValueError(f"its parts are not as it says; write concatenate = {{ axis = {axis}, sizes = {sizes} }}")
    return Part(views.concatenated(sources, axis), parts[0].layout)


def _stack(parts: Sequence[Part], options: Mapping[str, Any]) -> Part:
    axis = _axis(options.get("axis", 0), len(parts[0].source.shape) + 1)
    return _relaid(parts[0], views.stacked(_alike(parts), axis), lambda spec: [*spec[:axis], None, *spec[axis:]])


def _unstack(part: Part, options: Mapping[str, Any], outputs: int) -> list[Part]:
    axis = _axis(options.get("axis", 0), len(part.source.shape))
    return [
        _relaid(part, views.picked(part.source, axis, position), lambda spec: spec[:axis] + spec[axis + 1 :])
        for position in range(part.source.shape[axis])
    ]


def _members(options: Mapping[str, Any]) -> int:
    listed = sorted([*(n for group in options["groups"] for n in group), *options.get("zero", ())])
    if listed != list(range(len(listed))):
        raise ValueError("groups and zero together must list each part once, counting from 0")
    return len(listed)


def _regroup(parts: Sequence[Part], options: Mapping[str, Any], is_slot: bool) -> list[Part]:
    """Biases that are added have one gradient, so their slots are equal, and are not added."""
    if _members(options) != len(parts):
        raise ValueError(f"regroup lists {_members(options)} parts, and got {len(parts)}")
    for position in () if is_slot else options.get("zero", ()):
        if views.any_nonzero(parts[position].source):
            raise ValueError(f"part {position} is not zero, and the target has no place for it")
    groups = [[parts[position] for position in group] for group in options["groups"]]
    return [group[0] if is_slot or len(group) == 1 else Part(views.Summed(_alike(group))) for group in groups]


def _ungroup(parts: Sequence[Part], options: Mapping[str, Any], is_slot: bool) -> list[Part]:
    if len(options["groups"]) != len(parts):
        raise ValueError(f"ungroup lists {len(options['groups'])} groups, and got {len(parts)} parts")
    results = [Part(views.zeros_like(parts[0].source))] * _members(options)
    for part, group in zip(parts, options["groups"], strict=True):
        for position in group:
            results[position] = part if is_slot or position == group[0] else Part(views.zeros_like(part.source))
    return results


def _same(parts: Sequence[Part], options: Mapping[str, Any]) -> Part:
    sources = [part.source for part in parts]
    if all(dtypes.integer_range(source.dtype) for source in sources):  # counters come in several widths
        sources = [views.Cast(source, "int64") for source in sources]
    if not all(views.same_bits(sources[0], other) for other in sources[1:]):
        raise ValueError("the tensors that it takes for copies differ; choose one with a rule of your own")
    return parts[0]


def _powers(betas: Sequence[float], count: int) -> list[float]:
    """TF1's Adam keeps beta ** (steps + 1), in float32."""
    return [float(np.float32(beta)) ** (count + 1) for beta in betas]


def _count_from_powers(parts: Sequence[Part], options: Mapping[str, Any]) -> Part:
    betas, powers = options["betas"], [float(part.source.read().item()) for part in parts]
    count = round(np.log(max(*powers, 1e-38)) / np.log(float(np.float32(max(betas))))) - 1
    if len(powers) != len(betas) or not np.allclose(powers, _powers(betas, count), rtol=2e-3, atol=1e-37):
        raise ValueError(f"{powers} are not powers of the betas {betas}; put in the betas that training used")
    return Part(InMemory(np.array(count, np.int64)))


def _powers_from_count(part: Part, options: Mapping[str, Any], outputs: int) -> list[Part]:
    powers = _powers(options["betas"], int(part.source.read().item()))
    return [Part(InMemory(np.array(power, np.float32))) for power in powers]


_EACH = {"transpose": _transpose, "flip": _flip, "reshape": _reshape, "cast": _cast}
_MANY_TO_ONE = {"concatenate": _concatenate, "stack": _stack, "same": _same, "count_from_powers": _count_from_powers}
_ONE_TO_MANY: dict[str, Callable[[Part, Mapping[str, Any], int], list[Part]]] = {
    "split": _split,
    "unstack": _unstack,
    "copy": lambda part, options, outputs: [part] * outputs,
    "powers_from_count": _powers_from_count,
}
