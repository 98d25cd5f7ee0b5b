"""The normal calls, which move a row per token and rank on the group's side stream.

A plan is made from ids or from a mask. Where both are given the mask decides, as in DeepEP, and the engine compares
them on the device, so it does not matter how either was edited. If a mask sends a token where none of its ids lead,
the ids and weights travel as extra scales, and a few PyTorch operators pack and unpack them.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from deep_ep import _handle, _heap
from deep_ep._config import round_up
from deep_ep._handle import Plan, Route
from shunter import _checks
from shunter._errors import MixedRoutingError, ShunterError
from shunter._group import Fields, Group, element_of, strided_scales
from shunter._streams import Detour

_MOST_TOKENS = 1 << 20  # layout.MaxTokens
_EXTRAS_WEIGHTED = 1 << 7  # layout.ExtrasWeighted


@dataclass
class Tokens:
    """Rows with what travels beside them."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    def x(self) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return self.rows if self.scales is None else (self.rows, self.scales)


class Call:
    """One normal call. Whatever it raises before it reaches the engine, its caller must refuse."""

    def __init__(self, group: Group, detour: Detour, sms: int) -> None:
        self._group, self._detour = group, detour
        self._queue = {"Stream": group.streams.raw_side, "SMs": sms}

    def take(self, x: Any, ids: torch.Tensor | None, weights: torch.Tensor | None) -> Tokens:
        """Checks a dispatch's inputs."""
        where = self._group.where
        rows, scales = x if isinstance(x, tuple | list) and len(x) == 2 else (x, None)
        tokens, _ = _checks.tensor("x", rows, where, None, None, None)
        if scales is not None:
            _checks.scales(scales, where, tokens)
        if ids is not None and _checks.tensor("topk_idx", ids, where, torch.int64, tokens, None)[1] == 0:
            raise ShunterError("topk_idx has no columns")
        if weights is not None:
            if ids is None:
                raise ShunterError("topk_weights needs topk_idx")
            _checks.tensor("topk_weights", weights, where, torch.float32, *ids.shape)
        self._detour.uses(rows, scales, ids, weights)
        if scales is not None and scales.stride() == (0, 0):
            # To the engine, these strides mean a dense matrix.
            with self._detour.aside():
                scales = scales.contiguous()
        return Tokens(rows, scales, ids, weights)

    def plan_of(self, handle: Any) -> Plan:
        plan = _handle.unpack(self._group, handle)
        self._detour.uses(plan.home, plan.away)
        return plan

    def dispatch_again(self, sent: Tokens, plan: Plan) -> Tokens:
        if sent.ids is not None:
            raise ShunterError("a dispatch with a handle takes neither topk_idx nor topk_weights")
        if len(sent.rows) != plan.route.tokens:
            raise ShunterError(f"x has {len(sent.rows)} tokens, but the handle was made for {plan.route.tokens}")
        return self._move(sent, plan, {})

    def dispatch(
        self, sent: Tokens, mask: torch.Tensor | None, per_expert: torch.Tensor | None, alignment: int, room: int
    ) -> tuple[Tokens, list[int], tuple[torch.Tensor, ...]]:
        group, tokens = self._group, len(sent.rows)
        if per_expert is None or (mask is None and sent.ids is None):
            raise ShunterError("a dispatch needs a handle, or else is_token_in_rank and num_tokens_per_expert")
        (experts,) = _checks.tensor("num_tokens_per_expert", per_expert, group.where, torch.int32, None)
        if mask is not None:
            _checks.tensor("is_token_in_rank", mask, group.where, torch.bool, tokens, group.size)
        self._detour.uses(mask, per_expert)
        route = Route(tokens, 0 if sent.ids is None else sent.ids.shape[1], experts)
        ends = self._detour.empty(*_handle.ends_shape(group), dtype=torch.int32)
        options = _handle.ends_fields(group, ends)
        counts: list[int] = []
        if room > 0:
            if sent.ids is None:
                raise ShunterError("num_worst_tokens needs topk_idx, which marks the rows that are not in use")
            route.cap, route.room = self._cap(route, sent.rows.shape[1], room), room
            plan = self._reserve(route)
            options = {**options, "Route": True, "Routing": {"IDs": sent.ids, "Mask": mask}}
        else:
            plan, counts = self._count_either_way(route, sent.ids, mask, per_expert)
        move = self._move if sent.ids is None or plan.route.topk > 0 else self._move_with_ids_as_scales
        received = move(sent, plan, options)
        return received, [round_up(count, alignment) for count in counts], _handle.pack(group, plan, ends, mask)

    def _cap(self, route: Route, hidden: int, room: int) -> int:
        """Returns a bound on every rank's tokens, on which the ranks must agree without a word.

        num_worst_tokens bounds only the rows that arrive. A cap costs nothing until it needs a further wave, so it
        is at least what one wave of the combine holds.
        """
        group = self._group
        cap = max(room, _heap.wave_tokens(group.number, _heap.Demand(0, hidden, route.topk, route.experts, True)))
        if route.tokens > cap:
            cap = max(group.size * room, 1 << (route.tokens - 1).bit_length())
        return min(cap, _MOST_TOKENS)

    def _reserve(self, route: Route) -> Plan:
        """Returns a plan for the worst case."""
        sizes = self._group.measure(route.shape(self._group), self._queue)
        home, away = self._table(sizes.home_bytes), self._table(sizes.away_bytes)
        return Plan(route, sizes.rows, sizes.relayed, sizes.most_tokens, home, away)

    def _count_either_way(
        self, route: Route, ids: torch.Tensor | None, mask: torch.Tensor | None, per_expert: torch.Tensor
    ) -> tuple[Plan, list[int]]:
        """Counts by ids if they lead wherever the mask does on every rank, and otherwise by the mask."""
        routing = {"IDs": ids, "Mask": mask, "ExpertCounts": per_expert}
        with contextlib.suppress(MixedRoutingError):
            return self._count(route, routing)
        return self._count(replace(route, topk=0), routing)

    def _count(self, route: Route, routing: Fields) -> tuple[Plan, list[int]]:
        shape = route.shape(self._group)
        home = self._table(self._group.measure(shape, self._queue).home_bytes)
        sizes = self._group.count(shape, home, routing, self._queue)
        away = self._table(sizes.away_bytes)
        return Plan(route, sizes.rows, sizes.relayed, sizes.most_tokens, home, away), sizes.expert_counts

    def _table(self, size: int) -> torch.Tensor:
        return self._detour.empty(size, dtype=torch.uint8)

    def _like(self, tensor: torch.Tensor | None, rows: int) -> torch.Tensor | None:
        return None if tensor is None else self._detour.empty(rows, tensor.shape[1], dtype=tensor.dtype)

    def _move(self, sent: Tokens, plan: Plan, options: Fields, extras: int = 0) -> Tokens:
        rows = self._detour.empty(plan.rows, sent.rows.shape[1], dtype=sent.rows.dtype)
        received = Tokens(rows, *(self._like(part, plan.rows) for part in (sent.scales, sent.ids, sent.weights)))
        dispatch = {
            "In": sent.rows,
            "RowBytes": sent.rows.shape[1] * sent.rows.element_size(),
            "Element": element_of(sent.rows.dtype),
            "ScaleElement": None if sent.scales is None else element_of(sent.scales.dtype),
            "InScales": None if sent.scales is None else strided_scales(sent.scales),
            "ScaleWords": 0 if sent.scales is None else sent.scales.shape[1],
            "Weighted": sent.weights is not None,
            "Weights": sent.weights,
            "Out": received.rows,
            "OutScales": {"Span": received.scales},
            "OutIDs": received.ids,
            "OutWeights": received.weights,
            **options,
        }
        fields = {**plan.fields(self._group, extras), "Dense": plan.route.cap == 0, "Queue": self._queue}
        self._group.call("dispatch", {**fields, "Dispatch": dispatch})
        return received

    def _move_with_ids_as_scales(self, sent: Tokens, plan: Plan, options: Fields) -> Tokens:
        assert sent.ids is not None
        group, experts = self._group, plan.route.experts
        scales, ids, weights = (self._like(part, plan.rows) for part in (sent.scales, sent.ids, sent.weights))
        assert ids is not None
        with self._detour.aside():
            parts = [sent.ids.clamp(-1, experts).int(), sent.weights, sent.scales]
            words = [part.detach().view(torch.int32) for part in parts if part is not None]
            packed = torch.cat(words, dim=1)
        if sent.scales is not None:
            packed = packed.view(sent.scales.dtype)
        extras = _extras(sent.ids.shape[1]) | (0 if weights is None else _EXTRAS_WEIGHTED)
        arrived = self._move(Tokens(sent.rows, packed), plan, options, extras)
        assert arrived.scales is not None
        with self._detour.aside():
            columns = arrived.scales.view(torch.int32).split([part.shape[1] for part in words], dim=1)
            local = columns[0] - group.rank * experts // group.size
            here = (local >= 0) & (local < group.local_experts(experts))
            ids.copy_(torch.where(here, local, -1))
            if weights is not None:
                weights.view(torch.int32).copy_(torch.where(here, columns[1], 0))
            if scales is not None:
                scales.view(torch.int32).copy_(columns[-1])
        return Tokens(arrived.rows, scales, ids, weights)

    def combine(
        self, x: torch.Tensor, plan: Plan, weights: torch.Tensor | None, bias: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        where, tokens = self._group.where, plan.route.tokens
        rows, hidden = _checks.tensor("x", x, where, torch.bfloat16, None, None)
        if rows < plan.rows:
            raise ShunterError(f"x has {rows} rows, but the handle's dispatch delivered {plan.rows}")
        biases = _checks.biases(bias, where, tokens, hidden)
        if weights is not None:
            _checks.tensor("topk_weights", weights, where, torch.float32, rows, None)
        self._detour.uses(x, weights, *biases)
        out, summed = self._detour.empty(tokens, hidden, dtype=torch.bfloat16), self._like(weights, tokens)
        options: Fields = {"Biases": {str(index): term for index, term in enumerate(biases)}}
        if weights is None or summed is None:
            self._sum(x, out, plan, options)
        elif weights.shape[1] == plan.route.topk > 0:
            self._sum(x, out, plan, {**options, "SumsWeights": True, "WeightsIn": weights, "WeightsOut": summed})
        else:
            self._sum(x, out, plan, options, _extras(weights.shape[1]))
            self._sum_as_digits(weights, summed, plan)
        return out, summed

    def _sum(self, x: torch.Tensor, out: torch.Tensor, plan: Plan, options: Fields, extras: int = 0) -> None:
        combine = {"In": x, "Out": out, "Hidden": x.shape[1], **options}
        fields = {**plan.fields(self._group, extras), "Combine": combine, "Dense": True, "Queue": self._queue}
        self._group.call("combine", fields)

    def _sum_as_digits(self, values: torch.Tensor, out: torch.Tensor, plan: Plan) -> None:
        """Sums FP32 values that the plan has no choices for, in a second combine.

        Each rank writes its values' bytes, which BF16 holds exactly, in columns of its own. So they reach the
        home unchanged, and it adds them up.
        """
        group, tokens, width = self._group, plan.route.tokens, 4 * values.shape[1]
        if width == 0:
            return
        with self._detour.aside():
            digits = values.new_zeros((len(values), group.size, width), dtype=torch.bfloat16)
            digits[:, group.rank] = values.detach().flatten().view(torch.uint8).view(-1, width)
            home = digits.new_empty((tokens, group.size * width))
            self._sum(digits.flatten(1), home, plan, {})
            terms = home.to(torch.uint8).flatten().view(torch.float32).view(tokens, group.size, width // 4)
            out.zero_()
            for term in terms.unbind(1):
                out += term


def _extras(values: int) -> int:
    """Returns the number by which ranks compare the ids or weights that the engine does not know of."""
    return min(values, _EXTRAS_WEIGHTED - 1)
