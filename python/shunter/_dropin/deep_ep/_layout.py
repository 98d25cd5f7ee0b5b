"""The layout of a dispatch."""

from typing import NamedTuple

import torch

from deep_ep._config import NODE_RANKS, nominal_nodes
from shunter._group import Fields, Group
from shunter._streams import Detour


class Layout(NamedTuple):
    per_rank: torch.Tensor
    per_node: torch.Tensor | None
    per_expert: torch.Tensor
    mask: torch.Tensor


def survey(group: Group, detour: Detour, ids: torch.Tensor, experts: int, queue: Fields) -> Layout:
    tokens, topk = ids.shape
    layout = Layout(
        detour.empty(group.size, dtype=torch.int32),
        detour.empty(nominal_nodes(group.size), dtype=torch.int32) if group.size > NODE_RANKS else None,
        detour.empty(experts, dtype=torch.int32),
        detour.empty(tokens, group.size, dtype=torch.bool),
    )
    fields = {
        "Tokens": tokens,
        "TopK": topk,
        "Experts": experts,
        "GroupRanks": NODE_RANKS,
        "IDs": ids,
        "Mask": layout.mask,
        "RankCounts": layout.per_rank,
        "GroupCounts": layout.per_node,
        "ExpertCounts": layout.per_expert,
    }
    group.call("survey", {"DispatchLayout": fields, "Queue": queue})
    return layout
