"""The layout of a dispatch, and whether a caller's layout is the one that its ids imply."""

import weakref
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from deep_ep._config import NODE_RANKS, nominal_nodes
from shunter._group import Fields, Group
from shunter._streams import Detour


class Layout(NamedTuple):
    per_rank: torch.Tensor
    per_node: torch.Tensor | None
    per_expert: torch.Tensor
    mask: torch.Tensor


class _Origin:
    """Remembers tensors as they are now, without keeping them alive."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._seen = [(weakref.ref(tensor), _version(tensor)) for tensor in tensors]

    def matches(self, *tensors: torch.Tensor) -> bool:
        return all(
            reference() is tensor and version == _version(tensor)
            for (reference, version), tensor in zip(self._seen, tensors, strict=True)
        )


# Has the origin of each mask that survey has made.
_origins = WeakIdKeyDictionary()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
    group.call("survey", {"Survey": fields, "Queue": queue})
    _origins[layout.mask] = _Origin(ids, layout.mask, layout.per_expert)
    return layout


def is_surveyed(ids: torch.Tensor, mask: torch.Tensor, per_expert: torch.Tensor) -> bool:
    """Reports whether get_dispatch_layout gave this layout for these ids, and none of it has changed since."""
    origin = _origins.get(mask)
    return origin is not None and origin.matches(ids, mask, per_expert)


def is_implied(
    group: Group, detour: Detour, ids: torch.Tensor, mask: torch.Tensor, per_expert: torch.Tensor, queue: Fields
) -> bool:
    """Compares a layout of the caller's own making with that of its ids. The host waits for the answer."""
    with detour.aside():
        implied = survey(group, detour, ids, len(per_expert), queue)
        return torch.equal(implied.mask, mask) and torch.equal(implied.per_expert, per_expert)


def without_masked(group: Group, ids: torch.Tensor, mask: torch.Tensor, experts: int) -> torch.Tensor:
    """Returns the ids with -1 for the choices on ranks that the mask leaves out."""
    owners = ((ids + 1) * group.size - 1) // experts
    return torch.where(mask.gather(1, owners.clamp(0, group.size - 1)), ids, -1)
