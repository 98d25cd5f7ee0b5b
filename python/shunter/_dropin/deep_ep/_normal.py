"""The normal calls, which move a row per token and rank on the group's communication stream.

A plan is made from the ids or from is_token_in_rank. If both are given, is_token_in_rank decides, as in DeepEP. The
engine compares them on the device, so it does not matter how either was edited. If is_token_in_rank sends a token to a
rank that has none of its experts, the ids and weights travel as extra scales, and PyTorch packs and unpacks them.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from deep_ep import _handle, _heap
from deep_ep._handle import Handle, Shape
from shunter import _checks
from shunter._abi import EXTRAS_WEIGHTED, MAX_TOKENS, Arguments
from shunter._builder import Queue, add_biases, add_scales, round_up
from shunter._errors import MixedRoutingError, ShunterError
from shunter._group import Group
from shunter._streams import CommScope

_Biases = tuple[torch.Tensor | None, ...]


@dataclass
class Tokens:
    """Rows, with the scales, ids and weights that travel with them."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    def x(self) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return self.rows if self.scales is None else (self.rows, self.scales)


class Call:
    """One normal call. If it raises an error before it reaches the engine, its caller must refuse the call."""

    def __init__(self, group: Group, scope: CommScope, queue: Queue) -> None:
        self._group, self._scope, self._queue = group, scope, queue

    def check_inputs(self, x: Any, ids: torch.Tensor | None, weights: torch.Tensor | None) -> Tokens:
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
        self._scope.uses(rows, scales, ids, weights)
        if scales is not None and scales.stride() == (0, 0):
            # To the engine, these strides mean a dense matrix.
            with self._scope.on_comm_stream():
                scales = scales.contiguous()
        return Tokens(rows, scales, ids, weights)

    def unpack(self, handle: Any) -> Handle:
        unpacked = _handle.unpack(self._group, handle)
        self._scope.uses(unpacked.send_table, unpacked.recv_table)
        return unpacked

    def dispatch_again(self, sent: Tokens, handle: Handle) -> Tokens:
        if sent.ids is not None:
            raise ShunterError("a dispatch with a handle takes neither topk_idx nor topk_weights")
        if len(sent.rows) != handle.shape.tokens:
            raise ShunterError(f"x has {len(sent.rows)} tokens, but the handle was made for {handle.shape.tokens}")
        call, received = self._build_dispatch(sent, handle)
        self._group.run(call)
        return received

    def dispatch(
        self, sent: Tokens, in_rank: torch.Tensor | None, per_expert: torch.Tensor | None, align: int, max_rows: int
    ) -> tuple[Tokens, list[int], tuple[torch.Tensor, ...]]:
        group, tokens = self._group, len(sent.rows)
        if per_expert is None or (in_rank is None and sent.ids is None):
            raise ShunterError("a dispatch needs a handle, or else is_token_in_rank and num_tokens_per_expert")
        (experts,) = _checks.tensor("num_tokens_per_expert", per_expert, group.where, torch.int32, None)
        if in_rank is not None:
            _checks.tensor("is_token_in_rank", in_rank, group.where, torch.bool, tokens, group.size)
        self._scope.uses(in_rank, per_expert)
        shape = Shape(tokens, 0 if sent.ids is None else sent.ids.shape[1], experts)
        ends = self._scope.empty(_handle.ends_shape(group), torch.int32)
        counts: list[int] = []
        if max_rows > 0:
            if sent.ids is None:
                raise ShunterError("num_worst_tokens needs topk_idx, which marks the rows that are not in use")
            shape.cap, shape.max_rows = self._cap(shape, sent.rows.shape[1], max_rows), max_rows
            handle = self._reserve(shape)
        else:
            handle, counts = self._count_either_way(shape, sent.ids, in_rank, per_expert)
        if sent.ids is None or handle.shape.topk > 0:
            call, received = self._build_dispatch(sent, handle)
            _handle.add_ends(call, group, ends)
            if max_rows > 0:
                call.dispatch_route, call.dispatch_routing_ids, call.dispatch_routing_map = True, sent.ids, in_rank
            group.run(call)
        else:
            received = self._dispatch_with_ids_as_scales(sent, handle, ends)
        return received, [round_up(count, align) for count in counts], _handle.pack(group, handle, ends, in_rank)

    def _cap(self, shape: Shape, hidden: int, max_rows: int) -> int:
        """Returns a bound on the tokens of every rank. The ranks must arrive at the same one without communicating.

        num_worst_tokens bounds only the rows that arrive. A larger cap costs nothing until it needs another wave, so
        the cap is at least what one wave of the combine holds.
        """
        group = self._group
        cap = max(max_rows, _heap.wave_tokens(group.number, _heap.Demand(0, hidden, shape.topk, shape.experts, True)))
        if shape.tokens > cap:
            cap = max(group.size * max_rows, 1 << (shape.tokens - 1).bit_length())
        return min(cap, MAX_TOKENS)

    def _reserve(self, shape: Shape) -> Handle:
        """Returns a handle with room for the worst case."""
        builder = shape.builder(self._group)
        sizes = builder.measure(self._group, shape.tokens)
        send_table, recv_table = self._table(sizes.send_table_bytes), self._table(sizes.recv_table_bytes)
        return Handle(shape, builder, sizes.size, send_table, recv_table)

    def _count_either_way(
        self, shape: Shape, ids: torch.Tensor | None, in_rank: torch.Tensor | None, per_expert: torch.Tensor
    ) -> tuple[Handle, list[int]]:
        """Counts by the ids if, on every rank, they lead wherever in_rank does. Otherwise it counts by in_rank."""
        with contextlib.suppress(MixedRoutingError):
            return self._count(shape, ids, in_rank, per_expert)
        return self._count(replace(shape, topk=0), ids, in_rank, per_expert)

    def _count(
        self, shape: Shape, ids: torch.Tensor | None, in_rank: torch.Tensor | None, per_expert: torch.Tensor
    ) -> tuple[Handle, list[int]]:
        group, builder = self._group, shape.builder(self._group)
        table = self._table(builder.measure(group, shape.tokens).send_table_bytes)
        sizes = builder.count(
            group, self._queue, shape.tokens, table, ids, routing_map=in_rank, expert_counts=per_expert
        )
        return Handle(shape, builder, sizes.size, table, self._table(sizes.recv_table_bytes)), sizes.expert_rows

    def _table(self, size: int) -> torch.Tensor:
        return self._scope.empty((size,), torch.uint8)

    def _like(self, tensor: torch.Tensor | None, rows: int) -> torch.Tensor | None:
        return None if tensor is None else self._scope.empty((rows, tensor.shape[1]), tensor.dtype)

    def _build_dispatch(self, sent: Tokens, handle: Handle) -> tuple[Arguments, Tokens]:
        """Allocates the outputs of a dispatch, and returns the call that fills them."""
        count, width = handle.size[0], sent.rows.shape[1]
        rows = self._scope.empty((count, width), sent.rows.dtype)
        received = Tokens(rows, *(self._like(part, count) for part in (sent.scales, sent.ids, sent.weights)))
        call = handle.builder.dispatch(self._queue, handle.plan(), sent.rows, rows, width)
        call.dense, call.dispatch_out_ids = handle.shape.cap == 0, received.ids
        if sent.weights is not None:
            call.dispatch_weighted = True
            call.dispatch_weights, call.dispatch_out_weights = sent.weights, received.weights
        if sent.scales is not None and received.scales is not None:
            add_scales(call, sent.scales, received.scales)
        return call, received

    def _dispatch_with_ids_as_scales(self, sent: Tokens, handle: Handle, ends: torch.Tensor) -> Tokens:
        assert sent.ids is not None
        group, experts = self._group, handle.shape.experts
        scales, ids, weights = (self._like(part, handle.size[0]) for part in (sent.scales, sent.ids, sent.weights))
        assert ids is not None
        with self._scope.on_comm_stream():
            parts = [sent.ids.clamp(-1, experts).int(), sent.weights, sent.scales]
            words = [part.detach().view(torch.int32) for part in parts if part is not None]
            packed = torch.cat(words, dim=1)
        if sent.scales is not None:
            packed = packed.view(sent.scales.dtype)
        call, arrived = self._build_dispatch(Tokens(sent.rows, packed), handle)
        call.shape_extras = _extras(sent.ids.shape[1]) | (0 if weights is None else EXTRAS_WEIGHTED)
        _handle.add_ends(call, group, ends)
        group.run(call)
        assert arrived.scales is not None
        with self._scope.on_comm_stream():
            columns = arrived.scales.view(torch.int32).split([part.shape[1] for part in words], dim=1)
            owned = group.local_experts(experts)
            here = (columns[0] >= owned.start) & (columns[0] < owned.stop)
            ids.copy_(torch.where(here, columns[0] - owned.start, -1))
            if weights is not None:
                weights.view(torch.int32).copy_(torch.where(here, columns[1], 0))
            if scales is not None:
                scales.view(torch.int32).copy_(columns[-1])
        return Tokens(arrived.rows, scales, ids, weights)

    def combine(
        self, x: torch.Tensor, handle: Handle, weights: torch.Tensor | None, bias: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        where, tokens = self._group.where, handle.shape.tokens
        rows, hidden = _checks.tensor("x", x, where, torch.bfloat16, None, None)
        if rows < handle.size[0]:
            raise ShunterError(f"x has {rows} rows, but the handle's dispatch delivered {handle.size[0]}")
        biases = _checks.biases(bias, where, tokens, hidden)
        if weights is not None:
            _checks.tensor("topk_weights", weights, where, torch.float32, rows, None)
        self._scope.uses(x, weights, *biases)
        out, summed = self._scope.empty((tokens, hidden), torch.bfloat16), self._like(weights, tokens)
        if weights is not None and summed is not None and not weights.shape[1] == handle.shape.topk > 0:
            self._combine_as_bytes(x, weights, biases, out, summed, handle)
            return out, summed
        call = self._build_combine(x, out, biases, handle)
        if weights is not None:
            call.combine_sums_weights, call.combine_weights_in, call.combine_weights_out = True, weights, summed
        self._group.run(call)
        return out, summed

    def _build_combine(self, x: torch.Tensor, out: torch.Tensor, biases: _Biases, handle: Handle) -> Arguments:
        call = handle.builder.combine(self._queue, handle.plan(), x, out, x.shape[1])
        call.dense = True
        add_biases(call, biases)
        return call

    def _combine_as_bytes(
        self,
        x: torch.Tensor,
        values: torch.Tensor,
        biases: _Biases,
        out: torch.Tensor,
        summed: torch.Tensor,
        handle: Handle,
    ) -> None:
        """Combines rows, and also sums FP32 values that do not belong to the plan's choices.

        Each rank appends the bytes of its values, which BF16 holds exactly, to the rows in columns of its own. They
        therefore reach the token's source rank unchanged, and that rank adds the values up. A second combine would
        not do: on a GPU the host does not know whether the first was refused, so the ranks could fall out of step.
        """
        group, (tokens, hidden), count = self._group, out.shape, values.shape[1]
        columns = 4 * count * group.size
        first, padding = hidden + 4 * count * group.rank, (0, round_up(columns, 8))
        with self._scope.on_comm_stream():
            sent, *widened = (None if part is None else pad(part.detach(), padding) for part in (x, *biases))
            assert sent is not None
            sent[:, first : first + 4 * count] = values.detach().flatten().view(torch.uint8).view(len(x), 4 * count)
            arrived = sent.new_empty((tokens, sent.shape[1]))
            call = self._build_combine(sent, arrived, tuple(widened), handle)
            call.shape_extras = _extras(count)
            group.run(call)
            out.copy_(arrived[:, :hidden])
            terms = arrived[:, hidden : hidden + columns].to(torch.uint8).flatten().view(torch.float32)
            summed.zero_()
            for term in terms.view(tokens, group.size, count).unbind(1):
                summed += term


def _extras(values: int) -> int:
    """Returns the number by which ranks compare the ids or weights that the engine does not know of."""
    return min(values, EXTRAS_WEIGHTED - 1)
