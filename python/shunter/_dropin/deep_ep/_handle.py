"""The handle of a normal dispatch: a tuple of tensors on the call's device, and nothing else.

Frameworks copy, offload and record handles as they would any tensors, and may use one with a later Buffer. So the
plan's tables are two of the tensors, and the few numbers that the host needs are the shapes of two that are empty.
The mask is the caller's own tensor, as in DeepEP, so no call reads it.
"""

from dataclasses import dataclass
from typing import Any

import torch

from deep_ep._config import NODE_RANKS
from shunter import _checks
from shunter._errors import ShunterError
from shunter._group import Fields, Group

# With this many marks, the strides of an empty tensor still fit in 63 bits.
MARKS = 1 << 17


@dataclass
class Route:
    """What a plan is made for. A top-k of 0 routes by a mask, and a cap sizes for the worst case."""

    tokens: int
    topk: int
    experts: int
    cap: int = 0
    room: int = 0

    def shape(self, group: Group) -> Fields:
        return {
            "Tokens": self.tokens,
            "TopK": self.topk,
            "Experts": self.experts,
            "Masked": self.topk == 0,
            # DeepEP rounds each node's sum only in groups of more than eight ranks.
            "Tree": {"Ranks": True, "Nodes": group.size > NODE_RANKS and group.nodes > 1},
            "Capacity": self.cap > 0,
            "Cap": self.cap,
            "MaxRows": self.room,
        }


@dataclass
class Plan:
    """A route with its sizes and its tables."""

    route: Route
    rows: int
    relayed: int
    most_tokens: int
    home: torch.Tensor
    away: torch.Tensor

    def fields(self, group: Group, extras: int) -> Fields:
        size = {"Rows": self.rows, "Arrivals": self.rows, "Relayed": self.relayed, "MostTokens": self.most_tokens}
        shape = {**self.route.shape(group), "Extras": extras}
        return {"Shape": shape, "Size": size, "SendTable": self.home, "RecvTable": self.away}


def ends_shape(group: Group) -> tuple[int, ...]:
    """Returns the shape of the tensor in which a handle has the rows up to and including each source."""
    return (group.size, group.size) if group.size <= NODE_RANKS else (group.size,)


def ends_fields(group: Group, ends: torch.Tensor) -> Fields:
    """Has a dispatch fill that tensor, or this rank's column of it."""
    column = 4 * group.rank if ends.dim() == 2 else 0
    span = {"Addr": ends.data_ptr() + column, "Bytes": ends.nbytes - column}
    return {"SourceEnds": span, "SourceStride": ends.stride(0)}


def pack(group: Group, plan: Plan, ends: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    route, home, away = plan.route, plan.home, plan.away
    sizes = home.new_empty((plan.rows, plan.relayed, 0))
    numbers = plan.most_tokens, route.topk, route.experts, int(route.cap > 0), group.mark % MARKS
    terms = home.new_empty((route.tokens, 0, *numbers))
    if mask is None:
        mask = home.new_empty((route.tokens, 0))
    if group.size <= NODE_RANKS:
        return ends, home, away, sizes, mask, terms
    return mask, home, away, terms, terms, terms, ends, sizes, terms, terms


def unpack(group: Group, handle: Any) -> Plan:
    try:
        if group.size <= NODE_RANKS:
            _, home, away, sizes, _, terms = handle
        else:
            _, home, away, _, _, _, _, sizes, _, terms = handle
        rows, relayed, _ = sizes.shape
        tokens, _, most_tokens, topk, experts, capacity, mark = terms.shape
    except (TypeError, ValueError, AttributeError):
        raise ShunterError("the handle is not one that a normal dispatch of this group returned") from None
    if mark != group.mark % MARKS:
        raise ShunterError("the handle belongs to another group, or to another rank")
    for table in (home, away):
        _checks.tensor("the handle", table, group.where, torch.uint8, None)
    route = Route(tokens, topk, experts, most_tokens if capacity else 0, rows if capacity else 0)
    return Plan(route, rows, relayed, most_tokens, home, away)
