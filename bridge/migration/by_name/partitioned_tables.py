"""TF1's partitioned embeddings. By default it deals ids out to the parts in turn, so their rows are not in order."""

from __future__ import annotations

from bridge.core.sources import Mosaic
from bridge.formats.tensorflow.tf_keys import is_name_based
from bridge.migration.by_name.kernel_uses import PARTITIONS
from bridge.migration.by_name.layer_pairs import LayerPairs
from bridge.migration.correspondence import Correspondence
from bridge.rules.language import Undecided

_ORDER = "with k parts, row r of part p is the id r * k + p"
_BY_MOD = f'the graph looks this table up with partition_strategy="mod": {_ORDER}. Write a rule that reorders its rows'
_GUESS = f'this partitioned table is taken to have its ids in order. With TF1\'s default strategy, "mod", {_ORDER}'


def correspondence(pairs: LayerPairs) -> Correspondence:
    found = Correspondence()
    sides = (
        (pairs.source, pairs.sources_left(), found.source_asked),
        (pairs.target, pairs.targets_left(), found.target_asked),
    )
    for side, layers, asked in sides:
        for table in (tensor for layer in layers for tensor in layer.weights.values()):
            strategy = side.known_settings.get(table.name, {}).get(PARTITIONS)
            is_partitioned = isinstance(table.source, Mosaic) and is_name_based(side.checkpoint)
            if strategy == "mod":
                found.undecided.append(Undecided(table.name, _BY_MOD))
                asked.add(table.name)
            elif is_partitioned and strategy is None and "emb" in table.name.lower():
                found.assume(_GUESS, table.name)
    return found
