"""A YAML loader that limits a document's depth and its size after alias expansion."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

MAX_BYTES = 512 * 1024
MAX_NODES = 20_000
MAX_DEPTH = 32


@dataclass
class Usage:
    """What has been parsed so far, by all documents that share the limits."""

    byte_count: int = 0
    node_count: int = 0


class _Expansion(NamedTuple):
    """The size of a node with its aliases expanded."""

    node_count: int
    character_count: int
    depth: int


class BoundedLoader(yaml.BaseLoader):
    """Checks the limits while it parses, so that no oversized value is ever constructed."""

    def __init__(self, stream: bytes | str, usage: Usage) -> None:
        super().__init__(stream)
        self._expansions: dict[yaml.Node, _Expansion] = {}
        self._depth, self._usage = 0, usage

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self._depth += 1
        self._usage.node_count += 1
        _validate_limits(_Expansion(self._usage.node_count, 0, self._depth), mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._expansions[node] = self._measure_expansion(node)
            _validate_limits(self._expansions[node], mark)
        elif node not in self._expansions:
            raise yaml.MarkedYAMLError(
                problem="an alias is inside its own anchor", problem_mark=mark
            )
        return node

    def _measure_expansion(self, node: yaml.Node) -> _Expansion:
        if isinstance(node, yaml.ScalarNode):
            return _Expansion(1, len(node.value), 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        expansions = [self._expansions[child] for child in children]
        return _Expansion(
            1 + sum(expansion.node_count for expansion in expansions),
            sum(expansion.character_count for expansion in expansions),
            1 + max((expansion.depth for expansion in expansions), default=0),
        )


def _validate_limits(expansion: _Expansion, mark: yaml.Mark) -> None:
    limits = {"keys and values": MAX_NODES, "characters": MAX_BYTES, "nesting levels": MAX_DEPTH}
    for size, (unit, limit) in zip(expansion, limits.items(), strict=True):
        if size > limit:
            problem = f"exceeds the limit of {limit:,} {unit}, with aliases and bases expanded"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
