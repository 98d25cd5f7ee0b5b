"""The handle of a normal dispatch, which is a tuple of tensors on the call's device and nothing else.

Frameworks copy, offload and record handles as they would any tensors, and may use one with a later Buffer. So the
plan's tables are two of the tensors, and the few numbers that the host needs are the shapes of two empty ones. As in
DeepEP, the handle also has the caller's own is_token_in_rank, which no later call reads.
"""

from dataclasses import dataclass
from typing import Any

import torch

from deep_ep._config import NODE_RANKS
from shunter import _checks
from shunter._abi import Arguments
from shunter._builder import Builder, Size
from shunter._errors import ShunterError
from shunter._group import Group

# With this many fingerprints, the strides of an empty tensor still fit in 63 bits.
_FINGERPRINTS = 1 << 17


@dataclass
class Shape:
    """The shape of a plan. A top-k of 0 routes by is_token_in_rank, and a cap sizes for the worst case."""

    tokens: int
    topk: int
    experts: int
    cap: int = 0
    max_rows: int = 0

    def builder(self, group: Group) -> Builder:
        fixed = Arguments(
            shape_top_k=self.topk,
            shape_experts=self.experts,
            shape_by_routing_map=self.topk == 0,
            shape_tree_ranks=True,
            # DeepEP rounds each node's sum only in groups of more than eight ranks.
            shape_tree_nodes=group.size > NODE_RANKS and group.nodes > 1,
            shape_capacity=self.cap > 0,
            shape_cap=self.cap,
            shape_max_rows=self.max_rows,
        )
        return Builder(group, fixed)


@dataclass
class Handle:
    """The contents of a handle, and the builder of its calls."""

    shape: Shape
    builder: Builder
    size: Size
    send_table: torch.Tensor
    recv_table: torch.Tensor

    def plan(self) -> tuple[int, Size, torch.Tensor, torch.Tensor]:
        return self.shape.tokens, self.size, self.send_table, self.recv_table


def ends_shape(group: Group) -> tuple[int, ...]:
    """Returns the shape of the tensor in which a handle has the prefix sums of its rows by source rank."""
    return (group.size, group.size) if group.size <= NODE_RANKS else (group.size,)


def add_ends(call: Arguments, group: Group, ends: torch.Tensor) -> None:
    """Makes a dispatch fill that tensor, or this rank's column if it is a matrix."""
    column = 4 * group.rank if ends.dim() == 2 else 0
    call.dispatch_source_ends_addr, call.dispatch_source_ends_bytes = ends.data_ptr() + column, ends.nbytes - column
    call.dispatch_source_stride = ends.stride(0)


def pack(group: Group, handle: Handle, ends: torch.Tensor, in_rank: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """Returns the tuple for the caller, which is as long as DeepEP's."""
    shape, send, recv = handle.shape, handle.send_table, handle.recv_table
    rows, _, relayed, most_tokens = handle.size
    sizes, fingerprint = send.new_empty((rows, relayed, 0)), group.fingerprint % _FINGERPRINTS
    numbers = send.new_empty((shape.tokens, 0, most_tokens, shape.topk, shape.experts, int(shape.cap > 0), fingerprint))
    if in_rank is None:
        in_rank = send.new_empty((shape.tokens, 0))
    if group.size <= NODE_RANKS:
        return ends, send, recv, sizes, in_rank, numbers
    return in_rank, send, recv, numbers, numbers, numbers, ends, sizes, numbers, numbers


def unpack(group: Group, handle: Any) -> Handle:
    try:
        if group.size <= NODE_RANKS:
            _, send, recv, sizes, _, numbers = handle
        else:
            _, send, recv, _, _, _, _, sizes, _, numbers = handle
        rows, relayed, _ = sizes.shape
        tokens, _, most_tokens, topk, experts, capacity, fingerprint = numbers.shape
    except (TypeError, ValueError, AttributeError):
        raise ShunterError("the handle is not one that a normal dispatch of this group returned") from None
    if fingerprint != group.fingerprint % _FINGERPRINTS:
        raise ShunterError("the handle belongs to another group, or to another rank")
    for table in (send, recv):
        _checks.tensor("the handle", table, group.where, torch.uint8, None)
    shape = Shape(tokens, topk, experts, most_tokens if capacity else 0, rows if capacity else 0)
    return Handle(shape, shape.builder(group), (rows, rows, relayed, most_tokens), send, recv)
