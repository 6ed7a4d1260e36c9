"""Connected components of an undirected graph."""

from collections.abc import Iterable
from typing import Any


def find_connected_components[Node: (int, str, tuple[Any, ...])](
    edges: Iterable[tuple[Node, Node]],
) -> dict[Node, Node]:
    """Map each node in `edges` to the smallest node of its component."""
    endpoints = [node for edge in edges for node in edge]
    if not endpoints:
        return {}
    from scipy.sparse import coo_array, csgraph  # Most commands have no edges, and so skip this import.

    nodes = sorted(set(endpoints))
    node_indices = {node: index for index, node in enumerate(nodes)}
    indices = [node_indices[node] for node in endpoints]
    adjacency = coo_array(([True] * (len(indices) // 2), (indices[::2], indices[1::2])), (len(nodes), len(nodes)))
    labels = csgraph.connected_components(adjacency, directed=False)[1].tolist()
    smallest_nodes: dict[int, Node] = {}
    return {node: smallest_nodes.setdefault(label, node) for node, label in zip(nodes, labels, strict=True)}
