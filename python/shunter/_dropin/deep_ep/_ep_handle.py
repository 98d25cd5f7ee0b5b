"""The handle of the second API.

Callers copy, offload and replace a handle's tensors, and build new handles from them. So a later call reads nothing
but three of those. dst_buffer_slot_idx holds the plan's tables, and the numbers that the host needs are the shapes of
token_metadata_at_forward and channel_linked_list, which are empty.
"""

from dataclasses import dataclass
from typing import Any

import torch

from deep_ep._absent import SORTED, absent, mark_absent

# This gives the shape, the strides and the offset of each attribute that is a part of the tables.
Views = dict[str, tuple[tuple[int, ...], tuple[int, ...], int]]
_SORTING = "deterministic_sort", "cached_recv_src_metadata_before_sort"


@dataclass(eq=False, repr=False)
class EPHandle:
    """A record of where a dispatch put its rows. Any number of combines and dispatches on its buffer can use it."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: torch.Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_scaleup_rank: torch.Tensor
    psum_num_recv_tokens_per_expert: torch.Tensor
    num_unaligned_recv_tokens_per_expert: torch.Tensor
    recv_src_metadata: torch.Tensor
    dst_buffer_slot_idx: torch.Tensor
    token_metadata_at_forward: torch.Tensor | None
    channel_linked_list: torch.Tensor | None

    def __getattr__(self, name: str) -> Any:
        """Makes a view of the tables when it is first asked for, which saves time in the dispatch."""
        tables, views = self.__dict__.get("_parts", (None, {}))
        if name in _SORTING:
            absent(name, SORTED)
        if name not in views:
            raise AttributeError(f"'EPHandle' object has no attribute {name!r}")
        view = self.__dict__[name] = tables.as_strided(*views[name])
        return view


mark_absent(EPHandle, SORTED, *_SORTING)


def new_handle(tables: torch.Tensor, views: Views, attributes: dict[str, Any]) -> EPHandle:
    """Returns a handle that takes over the attributes, and finds the remaining ones in the tables."""
    handle = EPHandle.__new__(EPHandle)
    attributes["dst_buffer_slot_idx"], attributes["_parts"] = tables, (tables, views)
    handle.__dict__ = attributes
    return handle
