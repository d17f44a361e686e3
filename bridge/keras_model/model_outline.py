"""A model's outline: digests of what each kind of file shows of the layers that run side by side in it.

Where layers with weights have changed places, whatever sets their branches apart has too. A configuration, or a live
model, gives every view. A file without one gives the one view that it has, for all its weights.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from bridge.core.identity import Outline, WeightIdentity
from bridge.keras_model import inbound_nodes, model_wiring, weight_flow
from bridge.keras_model.model_config import LayerConfig, snake_case, unnumbered
from bridge.keras_model.outline_view import OutlineView, ViewKind
from bridge.keras_model.weight_flow import Flow, FlowStep

UNKNOWN: Outline = (OutlineView(ViewKind.UNKNOWN).text,)
WEIGHTS = "#"  # stands for a layer that has some
NO_WEIGHTS = "."


class Outlines:
    """The outlines that a configuration gives, by the names of the layers that could change places."""

    def __init__(
        self, config: LayerConfig, with_weights: Collection[str], version: str, is_outermost: bool = True
    ) -> None:
        self.with_weights = with_weights
        self.generation = generation_of(version)
        self.by_layer: dict[str, list[str]] = defaultdict(list)
        leaves = (layer.name for layer in config.walk() if layer.name in with_weights and not layer.is_model)
        self._order = {name: number for number, name in enumerate(dict.fromkeys(leaves))}
        self.is_whole = model_wiring.is_whole(config)
        if self.is_whole:
            for model in config.walk():
                self._add(model, is_outermost and model is config)
        if self.generation == "2" and (self.by_layer or not self.is_whole):  # all that one which is not whole shows
            view = _view(ViewKind.LAYERS, "2", list(model_wiring.unwired(config)))
            for name in list(self.by_layer or with_weights):
                self.by_layer[name].append(view)

    def _add(self, model: LayerConfig, is_outermost: bool) -> None:
        beside = model_wiring.side_by_side(model)
        if sum(map(self._has_weights, beside)) > 1:
            views = self._views(model, beside, is_outermost)
            own = {}
            if self.generation == "3":
                flow, holders = self._flow(model, is_outermost)
                views += by_flow(flow)
                own = {layer: by_own_flow(flow, holder) for layer, holder in holders.items()}
            for layer in beside:
                for inner in layer.walk():
                    self.by_layer[inner.name] += [*views, own[layer]] if layer in own else views

    def of(self, layers: Iterable[str]) -> Outline:
        """For a weight that is inside all these layers."""
        return tuple(sorted({view for name in layers for view in self.by_layer.get(name, ())}))

    def _views(self, model: LayerConfig, beside: Sequence[LayerConfig], is_outermost: bool) -> list[str]:
        generation = self.generation
        branches = list(model_wiring.branches(model, beside))
        kinds = [branch.kind for branch in branches]
        wiring = _digest([(branch.kind, branch.feeds) for branch in branches])
        views = [
            OutlineView(ViewKind.WIRING, generation, _digest(sorted(kinds)), wiring).text,
            _view(ViewKind.SETTINGS, generation, [branch.settings for branch in branches]),
            _view(ViewKind.ACTIVATIONS, "", [branch.activation for branch in branches if branch.activation]),
            by_numbers(self._marks(model), generation),
        ]
        if "Lambda" in kinds:
            views.append(_view(ViewKind.CODE, generation, [branch.code for branch in branches]))
        if generation == "3":
            views.append(by_classes(self._classified(model, set())))
        if is_outermost:
            layers = [(layer.name, self._has_weights(layer)) for layer in model.layers if not layer.is_operation]
            views.append(by_names(layers, generation))
        return views

    def _has_weights(self, layer: LayerConfig) -> bool:
        return any(inner.name in self.with_weights for inner in layer.walk())

    def _flow(self, model: LayerConfig, is_outermost: bool) -> tuple[Flow, dict[Hashable, int]]:
        held: dict[Hashable, set[int]] = {}
        for layer in model.layers:
            held[layer] = {self._order[inner.name] for inner in layer.walk() if inner.name in self._order}
        holders = weight_flow.holders(held)
        steps = []
        for layer in model.layers:
            called = {name for inner in layer.walk() for name in (inner.activation, inner.kind.lower())}
            inputs = [name for _, name in model_wiring.feeds_of(layer)]
            steps.append(FlowStep(layer.name, inputs, holders.get(layer), weight_flow.activations(called)))
        ends = inbound_nodes.references(model.options.get("input_layers")) if is_outermost else []
        return Flow(steps, [end.layer for end in ends]), holders

    def _marks(self, model: LayerConfig) -> str:
        marks = []
        for layer in model.layers:
            if not self._has_weights(layer):
                marks.append(NO_WEIGHTS)
            else:
                marks.append(self._marks(layer) if layer.is_plain_model else WEIGHTS)
        return marked(marks)

    def _classified(self, model: LayerConfig, seen: set[str]) -> list[str]:
        """A layer that two models share is stored only where it is first met."""
        by_class: dict[str, list[str]] = defaultdict(list)
        for layer in model_wiring.listed(model):
            kind = snake_case(layer.kind)
            if layer.is_operation or layer.name in seen:
                continue
            if layer.is_plain_model or classified(kind, layer.name) == kind:
                seen.add(layer.name)
            if layer.is_plain_model:
                by_class[kind] += self._classified(layer, seen)
            elif not self._has_weights(layer):
                by_class[kind].append(classified(kind, layer.name))
        return [item for kind in sorted(by_class) for item in by_class[kind]]


def with_views(identity: WeightIdentity, views: Iterable[str]) -> WeightIdentity:
    return identity._replace(outline=tuple(sorted({*identity.outline, *views})))


def generation_of(version: str) -> str:
    """Each of Keras 1, 2 and 3 lists a model's layers in its own way."""
    return {"0": "1", "1": "1", "3": "3"}.get(version[:1], "2")


def by_names(layers: Sequence[tuple[str, bool]], generation: str) -> str:
    """An `.h5` names all the layers of its outermost model. Each comes with whether it has weights."""
    stems = [WEIGHTS if has_weights else unnumbered(name) for name, has_weights in layers]
    return _view(ViewKind.NAMES, generation, stems)


def by_numbers(marks: str, generation: str) -> str:
    """A TF checkpoint only numbers the layers. `marks` is what `marked` gives."""
    return _view(ViewKind.NUMBERS, generation, marks)


def marked(layers: Iterable[str]) -> str:
    """Each layer is `WEIGHTS`, `NO_WEIGHTS`, or what this gave for the layers inside it."""
    return f"({''.join(layers).strip(NO_WEIGHTS)})"  # files differ in listing the inputs, and the last operations


def by_classes(layers: Sequence[str]) -> str:
    """A `.weights.h5` of Keras 3 has the layers of each class in order. Each is as `classified` gives it."""
    return _view(ViewKind.CLASSES, "3", layers)


def classified(kind: str, name: str) -> str:
    """A layer with no weights: its class, and its name if someone chose that."""
    is_automatic = unnumbered(name) in (kind, "keras_tensor")
    return kind if is_automatic else f"{kind} {name}"


def by_flow(flow: Flow) -> list[str]:
    """Keras 3 exports a graph. A layer may have activations that its configuration lacks, so those are apart."""
    feeders = OutlineView(ViewKind.FLOW, "3", _digest(flow.degrees()), _digest(flow.feeders)).text
    inputs = [_view(ViewKind.FLOW_INPUTS, "3", flow.inputs)] if flow.has_several_inputs else []
    return [feeders, _view(ViewKind.FLOW_ACTIVATIONS, "3", flow.activations), *inputs]


def by_own_flow(flow: Flow, holder: int) -> str:
    """Of one layer. It still tells where the two sides' flows differ elsewhere."""
    return OutlineView(ViewKind.OWN_FLOW, in_order=_digest([flow.inputs[holder], flow.activations[holder]])).text


def by_endpoints(names: Sequence[str]) -> str:
    """For a weight that these of an export's endpoints need."""
    return OutlineView(ViewKind.ENDPOINTS, in_order=_digest(names)).text


def by_program(operations: Sequence[object]) -> str:
    """For like weights that nothing else tells apart. Only the same program is known to list them alike."""
    return OutlineView(ViewKind.PROGRAM, in_order=_digest(operations)).text


def _view(kind: ViewKind, generation: str, items: Sequence[str]) -> str:
    return OutlineView(kind, generation, _digest(sorted(items)), _digest(items)).text


def _digest(items: Sequence[object]) -> str:
    return f"{zlib.crc32(ascii(list(items)).encode()):08x}"
