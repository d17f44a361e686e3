"""The weights that rules were drafted for, with where each stands in its model, and their table in a rules file."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.checkpoint import CheckpointRecord
from bridge.core.identity import UNKNOWN_NAME, LayerPath, ListOrder, Outline, WeightIdentity
from bridge.keras_model import static_digests
from bridge.rules import folded_rows, toml_text
from bridge.rules.folded_rows import Row
from bridge.rules.known_weights import KnownWeight, sole_optimizer, weights_of
from bridge.rules.rule_record import check_fields, texts

SIDES = ("source_model", "target_model")
_COMMENT = "# Where each weight stands in its model. By this, the names above are found in any file of that model.\n"
_AS_ITS_NAME = "="
_COLUMNS = (
    "name", "shape", "variable", "model", "path", "keys", "layers", "order", "listed", "frozen", "named", "outline",
    "trained_as", "read_as", "needed_as",
)  # fmt: skip
# Release 0.2.0 had no table, and began a note with this where its rules would have swapped a nameless file's layers.
_NOTE_OF_0_2 = "these rules do not fit a .weights.h5 that records no names"


@dataclass(frozen=True)
class ModelTable:
    """One side of a draft. With no weights, rules go by names alone; with `needs_names`, only by a file's real ones."""

    weights: Sequence[KnownWeight] = ()
    optimizer: str = ""  # what it was called, if there was one
    needs_names: bool = False
    static: tuple[str, ...] = ()  # digests of its vocabularies and statistics, a line for each layer
    numbers: tuple[str, ...] = ()  # the small constants that it computes with

    def __bool__(self) -> bool:
        return bool(self.weights or self.needs_names or self.static or self.numbers)

    @classmethod
    def of(cls, checkpoint: CheckpointRecord, carried: Container[str]) -> ModelTable:
        """`carried` has the names of the tensors that the rules pair."""
        left = [copy for t, copy in static_digests.of_adapted(checkpoint.tensors).items() if t.name not in carried]
        weights = []
        for weight in weights_of(checkpoint):
            if weight.identity.path or (weight.identity.variable and not weight.has_only_a_name):
                weights.append(KnownWeight(weight.name, weight.shape, weight.identity._replace(is_drafted=True)))
        return cls(
            tuple(weights),
            sole_optimizer(checkpoint) if weights else "",
            static=tuple(static_digests.lines((*checkpoint.tensors, *checkpoint.set_aside, *left))),
            numbers=checkpoint.numbers,
        )

    @classmethod
    def parse(cls, table: Any) -> ModelTable:
        if not isinstance(table, Mapping):
            raise ValueError(f"{table!r:.60} is not a table")
        check_fields(table, ("automatic", "outlines", "weights", "optimizer", "needs_names", "static", "numbers"))
        rows = table.get("weights", [])
        if not isinstance(rows, list) or not all(map(_is_row, rows)):
            raise ValueError("weights must be a list of tables of text, each with a name")
        automatic = texts(table.get("automatic", []), "automatic")
        outlines = [tuple(text.split()) for text in texts(table.get("outlines", []), "outlines")]
        weights = tuple(_weight(row, automatic, outlines) for row in folded_rows.unfolded(rows))
        if len({weight.name for weight in weights}) < len(weights):
            raise ValueError("two of its weights have one name")
        static, numbers = (tuple(texts(table.get(field, []), field)) for field in ("static", "numbers"))
        return cls(weights, str(table.get("optimizer", "")), bool(table.get("needs_names")), static, numbers)

    def fields(self) -> dict[str, Any]:
        """As a rules file has it."""
        automatic = sorted({name for weight in self.weights for name in weight.identity.automatic})
        outlines = list(dict.fromkeys(weight.identity.outline for weight in self.weights if weight.identity.outline))
        fields = {
            "needs_names": self.needs_names,
            "optimizer": self.optimizer,
            "static": list(self.static),
            "numbers": list(self.numbers),
            "automatic": automatic,
            "outlines": [" ".join(outline) for outline in outlines],
            "weights": folded_rows.folded([_row(weight, outlines) for weight in self.weights], by="name"),
        }
        return {name: value for name, value in fields.items() if value}


def tables_in(file: Mapping[str, Any]) -> dict[str, ModelTable]:
    """Each side's table in a parsed rules file."""
    tables = {}
    needs_names = any(note.startswith(_NOTE_OF_0_2) for note in texts(file.get("notes", []), "notes"))
    for side in SIDES:
        try:
            tables[side] = ModelTable.parse(file.get(side, {"needs_names": needs_names}))
        except ValueError as error:
            raise ValueError(f"[{side}]: {error}. Draft the rules again") from error
    return tables


def blocks(source: ModelTable, target: ModelTable) -> list[str]:
    """The end of a rules file."""
    sides = zip(SIDES, (source, target), strict=True)
    return [_COMMENT + toml_text.table(f"[{side}]", table.fields()) for side, table in sides if table]


def _is_row(row: Any) -> bool:
    return isinstance(row, Mapping) and "name" in row and all(isinstance(text, str) for text in row.values())


def _row(weight: KnownWeight, outlines: Sequence[Outline]) -> Row:
    identity = weight.identity
    return {
        "name": weight.name,
        "shape": "x".join(map(str, weight.shape)),
        "variable": "" if identity.variable == weight.name else identity.variable or UNKNOWN_NAME,
        "model": identity.model,
        "path": _AS_ITS_NAME if identity.path == weight.name else identity.path,
        "keys": " ".join(identity.keys),
        "layers": " ".join(map(_layer_text, identity.layers)),
        "order": _place_text(identity.order),
        "listed": str(identity.listed),
        "frozen": {True: "yes", False: "no", None: ""}[identity.is_frozen],
        "named": "" if identity.is_named else "no",
        "outline": str(outlines.index(identity.outline) + 1) if identity.outline else "",
        "trained_as": _place_text(identity.trained_as),
        "read_as": _place_text(identity.read_as),
        "needed_as": _place_text(identity.needed_as),
    }


def _weight(row: Row, automatic: tuple[str, ...], outlines: Sequence[Outline]) -> KnownWeight:
    check_fields(row, _COLUMNS)
    outline = int(row.get("outline") or 0)
    if not 0 <= outline <= len(outlines):
        raise ValueError(f"{row['name']} has outline {outline}, which is not listed")
    identity = WeightIdentity(
        variable=row.get("variable") or row["name"],
        model=row.get("model", ""),
        path=row["name"] if row.get("path") == _AS_ITS_NAME else row.get("path", ""),
        keys=tuple(row.get("keys", "").split()),
        layers=tuple(map(_layer_path, row.get("layers", "").split())),
        order=_place(row, "order"),
        listed=ListOrder(row.get("listed", "")),
        is_frozen={"yes": True, "no": False}.get(row.get("frozen", "")),
        is_named=row.get("named") != "no",
        automatic=automatic,
        outline=outlines[outline - 1] if outline else (),
        trained_as=_place(row, "trained_as"),
        read_as=_place(row, "read_as"),
        needed_as=_place(row, "needed_as"),
        is_drafted=True,
    )
    return KnownWeight(row["name"], tuple(int(size) for size in row.get("shape", "").split("x") if size), identity)


def _place_text(place: int | None) -> str:
    return "" if place is None else str(place)


def _place(row: Row, column: str) -> int | None:
    return int(row[column]) if row.get(column) else None


def _layer_text(layer: LayerPath) -> str:
    return ".".join(map(str, layer)) or "any"


def _layer_path(text: str) -> LayerPath:
    return () if text == "any" else tuple(map(int, text.split(".")))
