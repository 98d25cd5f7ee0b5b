"""The calls of HybridEPBuffer. They use the native API's plans, and run on the caller's stream."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, int32, int64, uint8

from shunter import _checks, _maps
from shunter._abi import MAX_TOP_K, Arguments
from shunter._builder import Builder, Plan, Queue, Sizes, add_scales, round_up
from shunter._calls import Calls, Options
from shunter._errors import ShunterError
from shunter._group import Group

Delivered = tuple[Tensor, Tensor | None, Tensor | None]


class Routing(NamedTuple):
    """The routing of a dispatch, as its caller has given it. There is either a map or ids."""

    map: Tensor | None
    ids: Tensor | None
    # This has a weight for each token and expert, and `weights` has one for each id.
    probs: Tensor | None
    weights: Tensor | None
    # No token of the map has more experts than this, if it is not 0.
    most: int


class Handle(NamedTuple):
    """A dispatch's plan. Callers read only the last item, which is 1 if the dispatch has dropped rows."""

    fingerprint: int
    options: Options
    plan: Plan
    rows: int
    ids: Tensor
    counts: Tensor
    overflow: Tensor


class HybridCalls:
    """The calls on one group. If one raises an error before it reaches the engine, its caller must refuse the call."""

    def __init__(self, group: Group, dispatch_sms: int, combine_sms: int) -> None:
        self.group, self._native = group, Calls(group)
        self.dense = self._native.dense
        self._dispatch_sms, self._combine_sms = dispatch_sms, combine_sms

    def _queue(self, sms: int) -> Queue:
        return self.group.device.raw_stream(), sms, False

    def _choices(self, routing: Routing, experts: int, topk: int) -> _maps.Choices:
        """Returns ids that the caller cannot change, and their weights. A map gives each token `topk` ids."""
        if routing.map is not None:
            return self._native.read_map(routing.map, min(routing.most or topk, experts, MAX_TOP_K), routing.probs)
        assert routing.ids is not None
        ids, weights = _maps.read_ids(self.group, routing.ids, experts, routing.probs)
        return ids, routing.weights if weights is None else weights

    def dispatch(
        self, x: Tensor, scales: Tensor | None, routing: Routing, options: Options
    ) -> tuple[Delivered, Handle]:
        """Makes a plan and sends `x`. The host waits for the counts unless the options have a cap."""
        return (self._dispatch_with_cap if options.cap else self._dispatch_exactly)(x, scales, routing, options)

    def _dispatch_with_cap(
        self, x: Tensor, scales: Tensor | None, routing: Routing, options: Options
    ) -> tuple[Delivered, Handle]:
        group, empty = self.group, self.group.device.empty
        # The host cannot learn how many experts a token has, so a map must allow for all.
        ids, weights = self._choices(routing, options.experts, options.experts)
        builder, sizes = self._native.builder_for(ids.shape[1], options)
        plan = len(x), None, empty((sizes.send_table_bytes,), uint8), empty((sizes.recv_table_bytes,), uint8)
        padded, overflow = empty((len(group.local_experts(options.experts)),), int64), empty((1,), int32)
        call, delivered = self._build(builder, plan, options.max_rows, x, scales, weights)
        call.dispatch_route, call.dispatch_routing_ids = True, ids
        call.dispatch_extents, call.dispatch_overflow = padded, overflow
        group.run(call)
        return delivered, Handle(group.fingerprint, options, plan, options.max_rows, ids, padded, overflow)

    def _dispatch_exactly(
        self, x: Tensor, scales: Tensor | None, routing: Routing, options: Options
    ) -> tuple[Delivered, Handle]:
        group = self.group
        widest = 0 if routing.map is None or routing.most else self._widest(routing.map)
        ids, weights = self._choices(routing, options.experts, widest)
        builder, _ = self._native.builder_for(ids.shape[1], options)
        # The GPU stands idle from the count to the dispatch, so whatever can be made earlier or later is.
        padded, overflow = on_host([0] * len(group.local_experts(options.experts)), group), x.new_zeros(1, dtype=int32)
        send_table, sizes = self._count(builder, ids)
        plan = len(x), sizes.size, send_table, group.device.empty((sizes.recv_table_bytes,), uint8)
        call, delivered = self._build(builder, plan, sizes.size[0], x, scales, weights)
        group.run(call)
        padded.copy_(torch.tensor([round_up(count, options.align) for count in sizes.expert_rows], device="cpu"))
        return delivered, Handle(group.fingerprint, options, plan, sizes.size[0], ids, padded, overflow)

    def _widest(self, routing_map: Tensor) -> int:
        """Returns the most experts that a token has on any rank, or 1. It takes one round, whatever the maps hold."""
        mine = max(int(routing_map.sum(dim=1).max()) if len(routing_map) else 0, 1)
        # A count finds the most tokens on any rank, so each rank counts that many, which go nowhere.
        nowhere = routing_map.new_full((mine, 1), -1, dtype=int64)
        _, sizes = self._count(Builder(self.group, Arguments(shape_top_k=1, shape_experts=1)), nowhere)
        return sizes.size[3]

    def _count(self, builder: Builder, ids: Tensor) -> tuple[Tensor, Sizes]:
        group, tokens = self.group, len(ids)
        table = group.device.empty((builder.measure(group, tokens).send_table_bytes,), uint8)
        return table, builder.count(group, self._queue(self._dispatch_sms), tokens, table, ids)

    def _build(
        self, builder: Builder, plan: Plan, rows: int, x: Tensor, scales: Tensor | None, weights: Tensor | None
    ) -> tuple[Arguments, Delivered]:
        """Allocates the outputs of a dispatch, and returns the call that fills them."""
        empty, width = self.group.device.empty, x.shape[1]
        out, out_weights, out_scales = empty((rows, width), x.dtype), None, None
        call = builder.dispatch(self._queue(self._dispatch_sms), plan, x, out, width)
        if weights is not None:
            out_weights = empty((rows,), float32)
            call.dispatch_weighted, call.dispatch_weights, call.dispatch_out_weights = True, weights, out_weights
        if scales is not None:
            out_scales = empty((rows, scales.shape[1]), scales.dtype)
            add_scales(call, scales, out_scales)
        return call, (out, out_weights, out_scales)

    def _builder_of(self, handle: Any) -> Builder:
        if not isinstance(handle, Handle):
            raise ShunterError("the handle is not one that dispatch_with_permute returned")
        if handle.fingerprint != self.group.fingerprint:
            raise ShunterError("the handle belongs to another group, or to another rank")
        for table in handle.plan[2:]:
            _checks.tensor("the handle", table, self.group.where, uint8, None)
        return self._native.builder_for(handle.ids.shape[1], handle.options)[0]

    def repeat(self, x: Tensor, scales: Tensor | None, probs: Any, handle: Handle, rows: int | None) -> Delivered:
        """Sends other rows along a handle's plan, without waiting on the host."""
        builder, weights = self._builder_of(handle), None
        if len(x) != len(handle.ids):
            raise ShunterError(f"hidden has {len(x)} tokens, but the handle was made for {len(handle.ids)}")
        if rows is not None and rows < handle.rows:
            raise ShunterError(f"num_permuted_tokens is {rows}, but the handle's dispatch returned {handle.rows} rows")
        if probs is not None:
            probs = self.dense("probs", probs, float32, len(x), handle.options.experts)
            _, weights = _maps.read_ids(self.group, handle.ids, handle.options.experts, probs)
        call, delivered = self._build(builder, handle.plan, rows or handle.rows, x, scales, weights)
        self.group.run(call)
        return delivered

    def combine(self, x: Any, probs: Any, handle: Handle) -> tuple[Tensor, Tensor | None]:
        builder, empty = self._builder_of(handle), self.group.device.empty
        x, (tokens, topk), experts = self.dense("hidden", x, None, None, None), handle.ids.shape, handle.options.experts
        if len(x) < handle.rows:
            raise ShunterError(f"hidden has {len(x)} rows, but the handle's dispatch returned {handle.rows}")
        out = empty((tokens, x.shape[1]), x.dtype)
        call = builder.combine(self._queue(self._combine_sms), handle.plan, x, out, x.shape[1])
        if probs is None:
            self.group.run(call)
            return out, None
        probs, by_choice = self.dense("probs", probs, float32, len(x)), empty((tokens, topk), float32)
        call.combine_sums_weights, call.combine_weights_in, call.combine_weights_out = True, probs, by_choice
        self.group.run(call)
        return out, _maps.write_map(self.group, handle.ids, experts, by_choice)


def on_host(counts: list[int], group: Group) -> Tensor:
    return torch.tensor(counts, dtype=int64, device="cpu", pin_memory=group.where.type == "cuda")
