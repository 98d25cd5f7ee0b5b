"""The sizes of a group's nodes, in the terms of DeepEP's second API."""

import weakref
from typing import Any

from shunter import _group
from shunter._errors import ShunterError
from shunter._rendezvous import gather_through

# This has the node of each rank, for every process group whose ranks have found that out.
known_nodes: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def physical_size(node_of: list[int]) -> tuple[int, int]:
    """Returns the number of nodes, and the number of ranks on the largest node."""
    nodes = max(node_of) + 1
    return nodes, max(map(node_of.count, range(nodes)))


def logical_size(node_of: list[int], hybrid: bool) -> tuple[int, int]:
    """Returns the physical size if DeepEP could number the ranks by node and position, and otherwise one domain."""
    nodes, ranks = physical_size(node_of)
    is_grid = node_of == [node for node in range(nodes) for _ in range(ranks)]
    return (nodes, ranks) if hybrid and is_grid else (1, len(node_of))


def _nodes_of(group: Any) -> list[int]:
    if group not in known_nodes:
        if _group.invited():
            raise ShunterError("a process that takes a lost rank's place must make its buffer first, and ask that")
        # Only a set-up finds out which ranks can share memory. This one has the smallest heap.
        temporary = _group.join(group.rank(), group.size(), gather_through(group), 1)
        temporary.close()
        known_nodes[group] = temporary.node_of
    return known_nodes[group]


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Returns the number of nodes of a process group, and the number of ranks on the largest node.

    The first call for a group is collective, unless a buffer of the second API has been made on that group.
    """
    return physical_size(_nodes_of(group))


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Returns the physical sizes in hybrid mode on equal nodes, and otherwise 1 and the number of ranks.

    It is collective whenever `get_physical_domain_size` would be.
    """
    return logical_size(_nodes_of(group), allow_hybrid_mode)
