"""Keras's recurrent layers, unrolled as a trace unrolls them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from bridge.migration.trace.keras_config.layer_call import LayerCall
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray, concatenate
from bridge.migration.trace.operations import Pointwise

# From an input and the states to the next states.
Step = Callable[[SketchArray, Sequence[SketchArray]], list[SketchArray]]


def _gates(call: LayerCall, role: str, letter: str, order: str) -> list[SketchArray]:
    """One tensor for all the gates, or, in Keras 1, one for each."""
    if (fused := call.optional(role)) is not None:
        return [fused]
    return [part for gate in order if (part := call.optional(f"{letter}_{gate}")) is not None]


def _projected(
    x: SketchArray, kernels: Sequence[SketchArray], biases: Sequence[SketchArray], count: int
) -> list[SketchArray]:
    if len(kernels) not in (1, count) or len(biases) not in (0, len(kernels)):
        raise NotUnderstood("the file lacks some of its weights")
    parts = [x @ kernel + biases[number] if biases else x @ kernel for number, kernel in enumerate(kernels)]
    return parts if len(parts) == count else parts[0].split(count)


def _cell(call: LayerCall) -> tuple[Step, list[int]]:
    """Its step, and the width of each of its states."""
    kind = call.config.kind.removesuffix("Cell")
    order = {"LSTM": "ifco", "GRU": "zrh", "SimpleRNN": "h"}.get(kind, "")
    kernels, recurrent, biases = (
        _gates(call, role, letter, order)
        for role, letter in (("kernel", "W"), ("recurrent_kernel", "U"), ("bias", "b"))
    )
    if not order or call.config.is_custom or len(recurrent) not in (1, len(order)) or recurrent[0].rank != 2:
        raise NotUnderstood("its cell is not one of Keras's usual ones")
    state_biases = []
    if kind == "GRU" and biases and biases[0].rank == 2:
        biases, state_biases = [biases[0].item(0, 0)], [biases[0].item(0, 1)]

    def gate(x: SketchArray) -> SketchArray:
        return call.activated(x, "recurrent_activation", "sigmoid")

    def sums(x: SketchArray, state: SketchArray) -> list[SketchArray]:
        both = _projected(x, kernels, biases, len(order)), _projected(state, recurrent, (), len(order))
        return [a + b for a, b in zip(*both, strict=True)]

    def simple(x: SketchArray, states: Sequence[SketchArray]) -> list[SketchArray]:
        return [call.activated(sums(x, states[0])[0])]

    def lstm(x: SketchArray, states: Sequence[SketchArray]) -> list[SketchArray]:
        i, f, g, o = sums(x, states[0])
        memory = gate(f) * states[1] + gate(i) * call.activated(g)
        return [gate(o) * call.activated(memory), memory]

    def gru(x: SketchArray, states: Sequence[SketchArray]) -> list[SketchArray]:
        z, r, n = _projected(x, kernels, biases, 3)
        state = states[0]
        if call.option("reset_after"):
            of_state = _projected(state, recurrent, state_biases, 3)
            z = gate(z + of_state[0])
            n = n + gate(r + of_state[1]) * of_state[2]
        else:
            parts = recurrent if len(recurrent) == 3 else recurrent[0].split(3)
            z = gate(z + state @ parts[0])
            n = n + (gate(r + state @ parts[1]) * state) @ parts[2]
        return [z * state + z.apply(Pointwise.OTHER, lambda z: 1 - z) * call.activated(n)]

    units = recurrent[0].shape[0]
    return {"LSTM": lstm, "GRU": gru, "SimpleRNN": simple}[kind], [units, units] if kind == "LSTM" else [units]


def recurrent(call: LayerCall) -> list[SketchArray]:
    x = call.x
    cell = call.config.inner.get("cell", call.config)
    stack = [call.within(each.name).on(each, x) for each in cell.layers] or [call.on(cell, x)]
    if x.rank != 3 or call.option("time_major"):
        raise NotUnderstood("its input is not a batch of sequences")
    cells = [_cell(each) for each in stack]
    given = [*call.inputs[1:], *call.tensors("initial_state")]
    if given and len(given) != sum(len(widths) for _, widths in cells):
        raise NotUnderstood("it is given other tensors than its states")
    states = []
    for _, widths in cells:
        states.append([given.pop(0) if given else x.sketch.zeros((x.shape[0], width)) for width in widths])
    times = range(x.shape[1])
    if call.option("go_backwards"):
        times = times[::-1]
    outputs = []
    for time in times:
        output = x.item(1, time)
        for number, (step, _) in enumerate(cells):
            states[number] = step(output, states[number])
            output = states[number][0]
        outputs.append(output)
    result = outputs[-1]
    if call.option("return_sequences"):
        result = concatenate([output.reshape((x.shape[0], 1, -1)) for output in outputs], 1)
    return [result, *chain(*states)] if call.option("return_state") else [result]


def bidirectional(call: LayerCall) -> list[SketchArray]:
    forward = call.config.inner.get("layer")
    if forward is None:
        raise NotUnderstood("it wraps no layer")
    turned = replace(forward, options={**forward.options, "go_backwards": not forward.options.get("go_backwards")})
    given = [*call.inputs[1:], *call.tensors("initial_state")]
    ahead, *states = recurrent(call.within("forward").on(forward, call.x, *given[: len(given) // 2]))
    backward = call.config.inner.get("backward_layer", turned)
    behind, *more = recurrent(call.within("backward").on(backward, call.x, *given[len(given) // 2 :]))
    if forward.options.get("return_sequences"):
        behind = behind.cut(1, slice(None, None, -1))
    match call.option("merge_mode"):
        case "concat":
            merged = [concatenate([ahead, behind], -1)]
        case "sum":
            merged = [ahead + behind]
        case "ave":
            merged = [(ahead + behind) / 2]
        case "mul":
            merged = [ahead * behind]
        case _:
            merged = [ahead, behind]
    return [*merged, *states, *more]
