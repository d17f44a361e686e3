"""Sorts the nodes of two layer graphs into sets that nothing in their structure tells apart."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from bridge.migration.trace.layer_graph import LayerGraph, Node
from bridge.migration.trace.places import Place
from bridge.migration.trace.weight_use import WeightRole

Key = Callable[[Node], Hashable]


@dataclass(eq=False)
class NodeMatch:
    """Nodes of both sides, any of which could be any other. With one of each, they are a pair."""

    sources: list[Node]
    targets: list[Node]
    number: int
    guess: str = ""  # what it rests on, if that is less than dataflow or trial

    @property
    def is_tie(self) -> bool:
        return len(self.sources) + len(self.targets) > 2

    @property
    def nodes(self) -> list[Node]:
        return [*self.sources, *self.targets]

    def place_of(self, node: Node) -> Place:
        """The order of the data's axes counts only if it is known on both sides."""
        is_known = all(other.ordered_place is not None for other in self.nodes)
        return node.ordered_place if is_known and node.ordered_place is not None else node.place


def _are_any(sources: int, targets: int) -> bool:
    return True


def _are_even(sources: int, targets: int) -> bool:
    return sources == targets


def _are_single(sources: int, targets: int) -> bool:
    return sources == targets == 1


class Structure:
    """The matches between two layer graphs.

    A node that only one side has is in no match, and the others are compared as if it were not there.
    """

    def __init__(self, source: LayerGraph, target: LayerGraph) -> None:
        self.source, self.target = source, target
        self.match_of: dict[Node, NodeMatch] = {}
        self._made = 0
        self._match_kernels()
        self._match_others()
        self._refine(self.matches)

    @property
    def matches(self) -> list[NodeMatch]:
        return list(dict.fromkeys(self.match_of[node] for node in self.source.nodes if node in self.match_of))

    @property
    def unmatched_size(self) -> int:
        """In elements of kernels, on both sides."""
        alone = [node for graph in (self.source, self.target) for node in graph.kernels if node not in self.match_of]
        return sum(node.place.size for node in alone)

    def numbers(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple(sorted(self.match_of[node].number for node in nodes if node in self.match_of))

    def split(self, match: NodeMatch, key: Key, guess: str = "") -> None:
        """Nodes whose key both sides have part from the rest. The key None parts nothing."""
        if changed := self._split(match, key, guess):
            self._refine(self._around(changed))

    def force(self, source: Node, target: Node) -> None:
        for node in (source, target):
            if match := self.match_of.pop(node, None):
                self._regroup(match, [source, target])
        self._new([source], [target], "")
        self._refine(self._around([source, target]))

    def _match_kernels(self) -> None:
        """From the inputs on, first, since it is at the other end that models most often differ."""
        kernels = (self.source.kernels, self.target.kernels)
        self._gather(kernels, self._colours(kernels, lambda node: node.signature, lambda node: node.parents).get)
        if not all(map(self._unmatched, kernels)):
            return
        backwards = [self._unmatched(nodes)[::-1] for nodes in kernels]
        by_children = self._colours(backwards, lambda node: node.signature, lambda node: node.children)
        self._gather(kernels, by_children.get, "the layers after it, since those before it differ")
        unsized = self._colours(kernels, lambda node: None, lambda node: node.parents, afresh=True)
        self._gather(kernels, lambda node: (unsized[node], node.signature), "its position, among layers of other sizes")
        self._gather(kernels, lambda node: node.signature, "its size alone", _are_single)

    def _colours(
        self, sides: Sequence[Sequence[Node]], own: Key, before: Callable[[Node], Iterable[Node]], afresh: bool = False
    ) -> dict[Node, int]:
        """Two nodes get one colour if they, and all that comes before them, are alike."""
        palette: dict[Hashable, int] = {}
        colours = {} if afresh else {node: -1 - match.number for node, match in self.match_of.items()}
        for nodes in sides:
            for node in nodes:
                look = (own(node), *sorted(colours[other] for other in before(node)))
                colours[node] = palette.setdefault(look, len(palette))
        return colours

    def _match_others(self) -> None:
        """The strictest description first. A table on one side may be a plain summand on the other."""
        others = (self.source.others, self.target.others)

        def between(node: Node) -> Hashable:
            return self.numbers(node.parents), self.numbers(node.children)

        def after(node: Node) -> Hashable:
            return self.numbers(node.parents) or None

        def before(node: Node) -> Hashable:
            return self.numbers(node.children) or None

        def summed(node: Node) -> Hashable:
            return self.numbers(node.summed_with) or None

        def described(where: Key, by_role: bool) -> Key:
            def key(node: Node) -> Hashable:
                is_left_with_its_kernel = node.summed_with and not summed(node)
                if where(node) is None or is_left_with_its_kernel:
                    return None
                return where(node), node.place.size, node.role if by_role else None

            return key

        self._gather(others, described(summed, True))
        places = ((between, True), (between, False), (after, True), (before, True), (after, False), (before, False))
        for accepts in (_are_even, _are_any):
            for where, by_role in places:
                guess = "" if where is between else "its size and its neighbours"
                self._gather(others, described(where, by_role), guess, accepts)

    def _unmatched(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in self.match_of]

    def _gather(
        self, sides: Sequence[Sequence[Node]], key: Key, guess: str = "", accepts: Callable[[int, int], bool] = _are_any
    ) -> None:
        for sources, targets in _alike(self._unmatched(sides[0]), self._unmatched(sides[1]), key):
            if accepts(len(sources), len(targets)):
                self._new(sources, targets, guess)

    def _new(self, sources: list[Node], targets: list[Node], guess: str) -> None:
        match = NodeMatch(sources, targets, self._made, guess)
        self._made += 1
        self.match_of |= dict.fromkeys(match.nodes, match)

    def _split(self, match: NodeMatch, key: Key, guess: str) -> list[Node]:
        """Returns the nodes that have left the match."""
        groups = _alike(match.sources, match.targets, key)
        if len(match.sources) == len(match.targets):  # then a key that leaves a node with no partner is a poor one
            groups = [(sources, targets) for sources, targets in groups if len(sources) == len(targets)]
        leaving = [node for sources, targets in groups for node in (*sources, *targets)]
        if not groups or (len(groups) == 1 and len(leaving) == len(match.nodes)):
            return []
        for sources, targets in groups:
            self._new(sources, targets, guess or match.guess)
        match.guess = guess or match.guess
        return leaving + self._regroup(match, leaving)

    def _regroup(self, match: NodeMatch, leaving: Iterable[Node]) -> list[Node]:
        """Returns any nodes that are left with no counterpart."""
        gone = set(leaving)
        match.sources = [node for node in match.sources if node not in gone]
        match.targets = [node for node in match.targets if node not in gone]
        if match.sources and match.targets:
            return []
        alone = match.nodes
        for node in alone:
            del self.match_of[node]
        match.sources, match.targets = [], []
        return alone

    def _around(self, nodes: Iterable[Node]) -> list[NodeMatch]:
        near: list[Node] = []
        for node in nodes:
            near += chain(*_neighbours(node))
        found = {self.match_of[other] for other in near if other in self.match_of}
        return sorted(found, key=lambda match: match.number)

    def _refine(self, matches: Iterable[NodeMatch]) -> None:
        """Splits ties by their neighbours, until none of those has changed."""
        due = deque(matches)
        while due:
            match = due.popleft()
            for position in range(4):
                if match.is_tie and (changed := self._split(match, self._by_neighbours(position), "")):
                    due += self._around(changed)
                    due += {self.match_of[node]: None for node in changed if node in self.match_of}

    def _by_neighbours(self, position: int) -> Key:
        return lambda node: self.numbers(_neighbours(node)[position])


def _neighbours(node: Node) -> tuple[Iterable[Node], ...]:
    """A bias goes by its sum alone: the order in which that is added up differs between implementations."""
    if node.role is WeightRole.BIAS and node.summed_with:
        return (), (), node.summed_with, ()
    return node.parents, node.children, (), node.attached


def _alike(sources: Iterable[Node], targets: Iterable[Node], key: Key) -> list[tuple[list[Node], list[Node]]]:
    groups: dict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for side, nodes in enumerate((sources, targets)):
        for node in nodes:
            groups[key(node)][side].append(node)
    return [group for found, group in groups.items() if found is not None and all(group)]
