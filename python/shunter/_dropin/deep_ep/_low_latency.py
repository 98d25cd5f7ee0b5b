"""The low-latency calls, which move a row per token and choice and never make the host wait for a GPU.

The host's time matters here. Everything that follows from a call's shape is computed once, so a call only compares its
tensors with that shape, allocates its outputs and sets their addresses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import bfloat16, float32, int32, int64

from deep_ep._cache import BoundedCache
from deep_ep._nvfp4 import Allocation, Form, Nvfp4, from_keywords
from deep_ep._runtime import warn_once
from deep_ep._scratch import CombineInput
from deep_ep._signals import add_signals
from deep_ep.utils.event import EventOverlap, handle_for, no_event
from shunter import _checks
from shunter._abi import Arguments, Cast, Kind, Operation
from shunter._builder import Builder, Plan, cast_scales
from shunter._checks import fits, statistics
from shunter._errors import ShunterError
from shunter._group import Group

Hook = Callable[[], None]
Handle = tuple[torch.Tensor, torch.Tensor, int, int, int]

_BOTH = "async_finish and return_recv_hook exclude each other"
_DISPATCH, _COMBINE = Operation.DISPATCH, Operation.COMBINE


class _Cap(int):
    """The cap in a handle. DeepEP's tuple has no place for a plan, so this number carries it as an attribute.

    The attribute has the plan's shape, the plan, and the stream on which its tables were allocated.
    """

    state: tuple["_Shape", Plan, int]


class _Shape:
    """Everything that follows from the shape of a dispatch."""

    def __init__(self, group: Group, hidden: int, topk: int, cap: int, experts: int, form: Cast | Form) -> None:
        self.cap, self.experts, self.hidden, self.topk = cap, experts, hidden, topk
        self.group_number, self.fingerprint = group.number, group.fingerprint
        local, stride = len(group.local_experts(experts)), group.size * cap
        # Tensors have the sizes of a full batch here, because each call checks its own against its tokens.
        fixed = Arguments(
            shape_top_k=topk,
            shape_experts=experts,
            shape_by_expert=True,
            shape_tree_nodes=group.nodes > 1,
            shape_expert_stride=stride,
            shape_capacity=True,
            shape_cap=cap,
            dispatch_route=True,
            dispatch_routing_ids_bytes=8 * cap * topk,
            dispatch_in_bytes=2 * cap * hidden,
            dispatch_counts_bytes=4 * local,
            dispatch_origins_bytes=4 * local * stride,
            dispatch_spans_bytes=8 * local * group.size,
            combine_weighted=True,
            combine_in_bytes=2 * local * stride * hidden,
            combine_out_bytes=2 * cap * hidden,
            combine_ids_bytes=8 * cap * topk,
            combine_weights_bytes=4 * cap * topk,
        )
        self.rows_shape = (local, stride, hidden)
        # The input has this many values in a row, of this type.
        self.width, self.dtype = (
            (hidden // 2, torch.uint8) if isinstance(form, Form) and not form.cast else (hidden, bfloat16)
        )
        self.rows, self.scales = (
            form.outputs(fixed, *self.rows_shape) if isinstance(form, Form) else _outputs(form, fixed, *self.rows_shape)
        )
        self.builder = Builder(group, fixed)
        table_bytes = self.builder.join_tables(self.builder.measure(group, cap))

        # These are the arguments with which the other tensors are allocated.
        self.counts = (local,), (1,), int32
        self.origins = (local, stride), (stride, 1), int32
        self.spans = (local, group.size), (group.size, 1), int64
        self.tables = (table_bytes,), (1,), torch.uint8


def _outputs(cast: Cast, fixed: Arguments, local: int, stride: int, hidden: int) -> tuple[Allocation, Allocation]:
    """Does what Form.outputs does, for rows of BF16 or FP8."""
    words, scale_type = cast_scales(cast, hidden) if cast else (0, float32)
    fixed.dispatch_cast, fixed.dispatch_out_bytes = cast, local * stride * hidden * (1 if cast else 2)
    fixed.dispatch_out_scales_span_bytes = 4 * local * stride * words
    fixed.dispatch_out_scales_row_stride, fixed.dispatch_out_scales_column_stride = 1, stride
    fixed.dispatch_out_scales_expert_stride = words * stride
    rows = (local, stride, hidden), (stride * hidden, hidden, 1), torch.float8_e4m3fn if cast else bfloat16
    return rows, ((local, stride, words), (words * stride, 1, stride), scale_type)


class LowLatency:
    """The low-latency calls of one group. `here` says that the caller has found `x` on the group's device."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._shapes = BoundedCache[_Shape]()
        self._comm_queue = group.streams.raw_comm, 0, True
        # The caller may fill the next input while the communication stream reads the other.
        self._next_input, self._other_input = CombineInput(group), CombineInput(group)

    def _shape_for(
        self,
        hidden: int,
        topk: int,
        cap: Any,
        experts: Any,
        use_fp8: bool,
        round_scale: bool,
        use_ue8m0: bool,
        form: Form | None,
    ) -> _Shape:
        # Only plain values may be keys, because the value of a tensor can change.
        cap = _checks.count("num_max_dispatch_tokens_per_rank", cap, 1)
        shape = hidden, topk, cap, _checks.count("num_experts", experts, 1)
        key = *shape, bool(use_fp8), bool(round_scale), bool(use_ue8m0), form
        rows = form or _cast(use_fp8, round_scale, use_ue8m0)
        return self._shapes.get(key) or self._shapes.keep(key, _Shape(self.group, *shape, rows))

    def dispatch(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        cap: int,
        experts: int,
        running: torch.Tensor | None,
        waited: torch.Tensor | None,
        use_fp8: bool,
        round_scale: bool,
        use_ue8m0: bool,
        asynchronous: bool,
        split: bool,
        keywords: dict[str, Any] | Nvfp4,
        here: bool,
    ) -> tuple[Any, torch.Tensor, Handle, EventOverlap, Hook | None]:
        group = self.group
        try:
            try:
                tokens, hidden = x.shape
                routed, topk = ids.shape
                plain = (
                    here
                    and x.dtype is bfloat16
                    and ids.dtype is int64
                    and routed == tokens
                    and ids.device == group.where
                    and x.is_contiguous()
                    and ids.is_contiguous()
                )
            except (AttributeError, ValueError):
                plain = False
            nvfp4, form = from_keywords(keywords, use_fp8) if keywords else None, None
            if nvfp4:
                tokens, hidden, form = nvfp4.check(x, group.where)
            elif not plain:
                tokens, hidden = _checks.tensor("x", x, group.where, bfloat16, None, None)
            if not plain:
                _, topk = _checks.tensor("topk_idx", ids, group.where, int64, tokens, None)
            if asynchronous and split:
                raise ShunterError(_BOTH)
            key = hidden, topk, cap, experts, use_fp8, round_scale, use_ue8m0, form
            shape = self._shapes.get(key) or self._shape_for(*key)

            empty, stream = group.device.allocator(), group.device.raw_stream()
            rows, counts, tables = empty(*shape.rows), empty(*shape.counts), empty(*shape.tables)
            origins, spans, scales = empty(*shape.origins), empty(*shape.spans), None
            plan = tokens, None, tables, None
            queue = self._comm_queue if asynchronous else (stream, 0, False)
            call = shape.builder.start((_DISPATCH, queue, shape.width, shape.dtype), plan)
            call.dispatch_routing_ids_addr, call.dispatch_in_addr = ids.data_ptr(), x.data_ptr()
            call.dispatch_out_addr, call.dispatch_counts_addr = rows.data_ptr(), counts.data_ptr()
            call.dispatch_origins_addr, call.dispatch_spans_addr = origins.data_ptr(), spans.data_ptr()
            if nvfp4:
                nvfp4.bind(call, topk, shape.rows_shape)
            if use_fp8 or nvfp4:
                scales = empty(*shape.scales)
                call.dispatch_out_scales_span_addr = scales.data_ptr()
            if running is not None:
                name = "cumulative_local_expert_recv_stats"
                call.dispatch_running_counts = statistics(name, running, group.where, int32, shape.rows_shape[0])
            if waited is not None:
                name = "dispatch_wait_recv_cost_stats"
                call.dispatch_waited = statistics(name, waited, group.where, int64, group.size)
            if split:
                call.dispatch_split = True
        except Exception as error:
            group.refuse(Kind.DISPATCH, error)
        if asynchronous or split:
            used = x, ids, running, waited, rows, scales, counts, origins, spans, tables, nvfp4
            event, hook = self._launch(call, used, split)
        else:
            with group.lock:
                group.run(call)
            event, hook = no_event(), None
        carrier = _Cap(shape.cap)
        carrier.state = shape, plan, stream
        handle = origins, spans, carrier, hidden, shape.experts
        if nvfp4:
            return nvfp4.result(rows, scales), counts, handle, event, hook
        return rows if scales is None else (rows, scales), counts, handle, event, hook

    def combine(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        handle: Any,
        use_logfmt: bool,
        zero_copy: bool,
        asynchronous: bool,
        split: bool,
        out: torch.Tensor | None,
        waited: torch.Tensor | None,
        keywords: dict[str, Any],
        here: bool,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        group = self.group
        where = group.where
        try:
            shape, plan, allocated_on = _state_of(handle)
            tokens, _, tables, _ = plan
            stream = group.device.raw_stream()
            queue = self._comm_queue if asynchronous else (stream, 0, False)
            call = shape.builder.start((_COMBINE, queue, shape.hidden, bfloat16), plan)
            if shape.group_number != group.number:
                self._check_foreign(shape, tables)
                call.group = group.number
            if asynchronous and split:
                raise ShunterError(_BOTH)
            signals = add_signals(call, keywords, where) if keywords else None
            if use_logfmt:
                warn_once("use_logfmt is ignored: rows come back in BF16, without LogFMT's loss")
            if waited is not None:
                call.combine_waited = statistics("combine_wait_recv_cost_stats", waited, where, int64, group.size)
            hidden, choices = shape.hidden, (tokens, shape.topk)
            if zero_copy:
                x = self._next_input.for_combine(shape.rows_shape)
            try:
                plain = (
                    here
                    and x.dtype is bfloat16
                    and weights.dtype is float32
                    and ids.dtype is int64
                    and x.shape == shape.rows_shape
                    and choices == weights.shape == ids.shape
                    and weights.device == where == ids.device
                    and x.is_contiguous()
                    and weights.is_contiguous()
                    and ids.is_contiguous()
                )
            except AttributeError:
                plain = False
            if not plain:
                _, _, hidden = _checks.tensor("x", x, where, bfloat16, *shape.rows_shape[:2], None)
                _checks.tensor("topk_weights", weights, where, float32, *choices)
                _checks.tensor("topk_idx", ids, where, int64, *choices)
                call.combine_hidden, call.combine_in_bytes = hidden, x.nbytes
                call.combine_out_bytes = 2 * tokens * hidden
            if out is None:
                out = group.device.allocator()((tokens, hidden), (hidden, 1), bfloat16)
            elif not fits(out, where, bfloat16, (tokens, hidden)):
                _checks.tensor("out", out, where, bfloat16, tokens, hidden)
            if stream != allocated_on:
                # The caller does not know of the tables, so it cannot record them itself.
                group.device.record_stream(tables, group.streams.current())
            call.combine_in_addr, call.combine_out_addr = x.data_ptr(), out.data_ptr()
            call.combine_ids_addr, call.combine_weights_addr = ids.data_ptr(), weights.data_ptr()
            if split:
                call.combine_split = True
        except Exception as error:
            group.refuse(Kind.COMBINE, error)
        if not (asynchronous or split):
            with group.lock:
                group.run(call)
            return out, no_event(), None
        if zero_copy and asynchronous:
            self._next_input, self._other_input = self._other_input, self._next_input
        event, hook = self._launch(call, (x, ids, weights, out, waited, tables, signals), split)
        return out, event, hook

    def _launch(self, call: Arguments, used: tuple[Any, ...], split: bool) -> tuple[EventOverlap, Hook | None]:
        """Makes a split or an asynchronous call.

        The hook or the event keeps its tensors alive. Unlike record_stream, that suits graphs.
        """
        group = self.group
        with group.lock:
            if split:
                return no_event(), group.defer(call, group.run(call), used)
            streams = group.streams
            streams.fork()
            try:
                group.run(call)
            except BaseException:
                # The failure may be that of an earlier call, in which case this call has been queued all the same.
                streams.join()
                raise
            return EventOverlap(handle_for(streams, streams.record()), used), None

    def _check_foreign(self, shape: _Shape, tables: torch.Tensor) -> None:
        """Checks that the handle of another Buffer comes from the same ranks, so that this one can combine with it."""
        if shape.fingerprint != self.group.fingerprint:
            raise ShunterError("the handle belongs to another group")
        _checks.tensor("the handle", tables, self.group.where, None, None)

    def combine_input(self, handle: Any) -> torch.Tensor:
        """Returns the tensor that the next zero-copy combine reads."""
        return self._next_input.for_experts(_state_of(handle)[0].rows_shape)


def _state_of(handle: Any) -> tuple[_Shape, Plan, int]:
    try:
        carrier: _Cap = handle[2]
        return carrier.state
    except (AttributeError, LookupError, TypeError):
        raise ShunterError("the handle is not one that low_latency_dispatch returned") from None


def _cast(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Cast:
    if not use_fp8:
        return Cast.NONE
    if use_ue8m0 and not round_scale:
        raise ShunterError("use_ue8m0 needs round_scale")
    return Cast.UE8M0 if use_ue8m0 else Cast.POWER_OF_TWO if round_scale else Cast.PLAIN
