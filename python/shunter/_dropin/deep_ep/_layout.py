"""The layout of a dispatch, which says where this rank's tokens go."""

from typing import NamedTuple

import torch
from torch import int32

from deep_ep._config import NODE_RANKS, nominal_nodes
from shunter._abi import Arguments, Operation
from shunter._group import Group
from shunter._streams import CommScope


class Layout(NamedTuple):
    per_rank: torch.Tensor
    per_node: torch.Tensor | None
    per_expert: torch.Tensor
    token_in_rank: torch.Tensor


def compute(group: Group, scope: CommScope, ids: torch.Tensor, experts: int, overlaps: bool) -> Layout:
    tokens, topk = ids.shape
    layout = Layout(
        scope.empty((group.size,), int32),
        scope.empty((nominal_nodes(group.size),), int32) if group.size > NODE_RANKS else None,
        scope.empty((experts,), int32),
        scope.empty((tokens, group.size), torch.bool),
    )
    call = Arguments(
        queue_stream=group.streams.raw_comm,
        queue_overlaps=overlaps,
        layout_tokens=tokens,
        layout_top_k=topk,
        layout_experts=experts,
        layout_group_ranks=NODE_RANKS,
        layout_ids=ids,
        layout_routing_map=layout.token_in_rank,
        layout_rank_counts=layout.per_rank,
        layout_group_counts=layout.per_node,
        layout_expert_counts=layout.per_expert,
    )
    group.call(Operation.LAYOUT, call)
    return layout
