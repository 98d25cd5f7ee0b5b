"""The dispatch and the combine of the second API. Each is one call of the engine, after a count if the host waits.

A call that has no options for streams runs on the caller's stream, and needs no events. Any other call runs on the
communication stream.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, int32, int64

from deep_ep._cache import BoundedCache
from deep_ep._ep_handle import EPHandle, new_handle
from deep_ep._ep_shape import BufferOptions, Shape
from deep_ep._late_bias import LateBias
from deep_ep.utils.event import EventOverlap, event_to_follow, handle_for, no_event
from shunter import _checks
from shunter._abi import MAX_TOKENS, Arguments, Kind
from shunter._builder import Plan, Queue, Size, add_biases, add_scales, round_up
from shunter._checks import fits
from shunter._device import Allocator
from shunter._errors import ShunterError
from shunter._group import Group
from shunter._streams import CommScope

# The epilogue of a call is the work that PyTorch has to do once the engine has filled the outputs.
Epilogue = Callable[[], None] | None
Prepared = tuple[Arguments, tuple[Any, ...], Epilogue]

_ZERO_STRIDES = (0,) * 8
# A handle has its buffer's fingerprint and its number of tokens in one number. The tokens take this many bits.
_TOKEN_BITS = MAX_TOKENS.bit_length()


class Calls:
    """The second API's calls on one group."""

    def __init__(self, group: Group, options: BufferOptions) -> None:
        self.group, self._options = group, options
        self._fingerprint = zlib.crc32(str(group.number).encode(), group.fingerprint) << _TOKEN_BITS
        self._shapes = BoundedCache[Shape]()
        # A label is the empty tensor whose sizes tell a handle's buffer, tokens and shape. Handles share them.
        self._labels, self._labelled = BoundedCache[Tensor](), BoundedCache[tuple[Shape, int]]()

    def _shape_for(self, topk: int, experts: Any, cap: Any, align: Any, expand: Any, exact: Any) -> Shape:
        # Only plain values may be keys, because the value of a tensor can change.
        experts, cap = _checks.count("num_experts", experts, 1), _checks.count("num_max_tokens_per_rank", cap, 1)
        key = topk, experts, cap, _checks.count("expert_alignment", align, 1), bool(expand), bool(exact)
        return self._shapes.get(key) or self._shapes.keep(key, Shape(self.group, self._options, *key))

    def make(
        self,
        kind: Kind,
        arguments: tuple[Any, ...],
        previous: Any,
        before_epilogue: Any,
        asynchronous: bool,
        allocate_on_comm: bool,
        deferred: bool,
    ) -> Any:
        """Returns a call's results and its event. A deferred call returns only an event, whose wait returns them."""
        group = self.group
        prepare: Callable[..., Prepared] = self._dispatch if kind is Kind.DISPATCH else self._combine
        with group.lock:
            try:
                if previous is None and before_epilogue is None and not (asynchronous or allocate_on_comm or deferred):
                    device = group.device
                    call, results, epilogue = prepare(
                        None, device.raw_stream(), self._options.prefer_overlap, device.allocator(), False, *arguments
                    )
                    group.run(call)
                    if epilogue is not None:
                        epilogue()
                    return *results, no_event()
                if deferred and not asynchronous:
                    raise ShunterError("defer_epilogue needs async_with_compute_stream")
                streams = group.streams
                after = None if previous is None else event_to_follow(streams, previous)
                also_after = None if before_epilogue is None else event_to_follow(streams, before_epilogue)
                overlaps = True if asynchronous else self._options.prefer_overlap
                # Work that follows the event may still be using memory that the caller's stream would hand out.
                with CommScope(streams, after, asynchronous, allocate_on_comm or after is not None) as scope:
                    if also_after is not None:
                        streams.fork(also_after)
                    call, results, epilogue = prepare(
                        scope, streams.raw_comm, overlaps, scope.empty_strided, deferred, *arguments
                    )
                    serial = group.run(call)
                    if epilogue is not None and not deferred:
                        with scope.on_comm_stream():
                            epilogue()
            except Exception as error:
                group.refuse(kind, error)
            event = EventOverlap(handle_for(streams, scope.done))
            if not deferred:
                return *results, event
            receive = group.defer(call, serial, scope)
            event.register_hook_after_wait(functools.partial(self._finish, serial, receive, epilogue, results))
            return event

    def _finish(self, serial: int, receive: Callable[[], None], epilogue: Epilogue, results: Any) -> Any:
        # A later call may have started the receive half already, so that always belongs to the communication stream.
        with self.group.lock, CommScope(self.group.streams, None, False, False) as scope:
            if isinstance(epilogue, LateBias):
                epilogue.before_receive(self.group, serial)
            receive()
            if epilogue is not None:
                with scope.on_comm_stream():
                    epilogue()
        return results

    def _new_label(self, shape: Shape, tokens: int) -> Tensor:
        # It outlives this call, so it must not be an inference tensor.
        with torch.inference_mode(False):
            label = self.group.device.allocator()((self._fingerprint | tokens, 0, *shape.key), _ZERO_STRIDES, int32)
        return self._labels.keep((shape, tokens), label)

    def _read_label(self, numbers: torch.Size) -> tuple[Shape, int]:
        tokens = numbers[0] ^ self._fingerprint
        if tokens >> _TOKEN_BITS:
            raise ShunterError("the handle belongs to another buffer, rank or device")
        return self._labelled.keep(numbers, (self._shape_for(*numbers[2:]), tokens))

    def _plan_of(self, handle: Any) -> tuple[Shape, Tensor, int, Size]:
        """Returns a handle's shape, tables, number of tokens and size."""
        group = self.group
        try:
            numbers, tables = handle.token_metadata_at_forward.shape, handle.dst_buffer_slot_idx
            shape, tokens = self._labelled.get(numbers) or self._read_label(numbers)
            size = shape.worst
            if shape.exact:
                rows, _, arrivals, relayed, most = handle.channel_linked_list.shape
                size = rows, arrivals, relayed, most
        except (AttributeError, IndexError, TypeError, ValueError):
            raise ShunterError("the handle is not an EPHandle with all the tensors that its dispatch gave it") from None
        if not fits(tables, group.where, int32, shape.words):
            _checks.tensor("the handle's dst_buffer_slot_idx", tables, group.where, int32, *shape.words)
        return shape, tables, tokens, size

    def _dispatch(
        self,
        scope: CommScope | None,
        stream: int,
        overlaps: bool,
        empty: Allocator,
        split: bool,
        x: Any,
        ids: Any,
        weights: Tensor | None,
        running: Tensor | None,
        experts: Any,
        cap: Any,
        align: Any,
        sms: int,
        handle: Any,
        copy_ids: bool,
        sync: bool | None,
        expand: bool,
        zero_padding: bool,
        column_major: bool,
    ) -> Prepared:
        group = self.group
        where, scales, is_new = group.where, None, handle is None
        if isinstance(x, (tuple, list)) and len(x) == 2:
            x, scales = x
        tokens, hidden = _matrix("x", x, where, None)
        queue = stream, _checks.count("num_sms", sms, 0) if sms else 0, overlaps
        if is_new:
            routed, topk = _matrix("topk_idx", ids, where, int64)
            key = topk, experts, cap, 1 if align is None else align, expand, sync is None or sync
            shape = self._shapes.get(key) or self._shape_for(*key)
        else:
            shape, tables, routed, size = self._plan_of(handle)
            _check_repeat(shape, ids, experts, cap, align, sync, expand)
            topk = shape.topk
        if routed != tokens:
            raise ShunterError(f"x has {tokens} tokens, but {'topk_idx' if is_new else 'the handle'} {routed}")
        if weights is not None and not fits(weights, where, float32, (tokens, topk)):
            _checks.tensor("topk_weights", weights, where, float32, tokens, topk)
        if scales is not None:
            _checks.scales(scales, where, tokens)
        if is_new and running is not None:
            _checks.statistics("cumulative_local_expert_recv_stats", running, where, int32, shape.local)
        if scope is not None:
            scope.uses(x, scales, weights, *((ids, running) if is_new else (tables,)))
        if is_new:
            handle, tables, size = self._new_plan(scope, queue, empty, shape, ids, tokens, copy_ids)

        rows, dtype = size[0], x.dtype
        if shape.exact:
            out = (scope or group.device).empty((rows, hidden), dtype)
        else:
            out = empty((rows, hidden), (hidden, 1), dtype)
        builder = shape.first if is_new else shape.builder
        call = builder.dispatch(queue, (tokens, size if shape.exact else None, tables, None), x, out, hidden)
        received: Any = out
        out_ids = out_weights = epilogue = None
        if split:
            call.dispatch_split = True
        if is_new:
            call.dispatch_routing_ids_addr = ids.data_ptr()
            shape.add_counts(call)
            if running is not None:
                call.dispatch_running_counts = running
            if shape.has_domains:
                epilogue = functools.partial(self._sum_by_domain, shape, tables)
        if not expand:
            out_ids = empty((rows, topk), (topk, 1), int64)
            call.dispatch_out_ids_addr, call.dispatch_out_ids_bytes = out_ids.data_ptr(), 8 * rows * topk
        elif zero_padding:
            call.dispatch_zero_padding = True
        if weights is not None:
            out_weights = empty((rows,), (1,), float32) if expand else empty((rows, topk), (topk, 1), float32)
            call.dispatch_weighted = True
            call.dispatch_weights_addr, call.dispatch_weights_bytes = weights.data_ptr(), 4 * tokens * topk
            call.dispatch_out_weights_addr, call.dispatch_out_weights_bytes = out_weights.data_ptr(), out_weights.nbytes
        if scales is not None:
            received = out, _send_scales(call, empty, scales, rows, column_major)
        return call, (received, out_ids, out_weights, handle), epilogue

    def _new_plan(
        self,
        scope: CommScope | None,
        queue: Queue,
        empty: Allocator,
        shape: Shape,
        ids: Tensor,
        tokens: int,
        copy_ids: bool,
    ) -> tuple[EPHandle, Tensor, Size]:
        """Allocates a plan's tables, and counts its rows if the outputs are to be sized exactly."""
        group = self.group
        if tokens > shape.cap:
            raise ShunterError(
                f"x has {tokens} tokens, but num_max_tokens_per_rank is {shape.cap}; raise it on all ranks"
            )
        tables, kept = empty(shape.words, (1,), int32), ids
        if copy_ids and scope is None:
            kept = ids.clone()
        elif copy_ids and scope is not None:
            kept = empty((tokens, shape.topk), (shape.topk, 1), int64)
            with scope.on_comm_stream():
                kept.copy_(ids)
        size, views, expanded, counts, sizes = shape.worst, shape.worst_views, shape.most_expanded, [], None
        label = self._labels.get((shape, tokens))
        if shape.exact:
            blank = empty if scope is None else scope.allocate
            found = shape.builder.count(group, queue, tokens, tables, ids)
            size, views = found.size, shape.views(found.size[1])
            counts = [round_up(count, shape.align) for count in found.expert_rows]
            expanded, sizes = sum(counts), blank((size[0], 0, *size[1:]), _ZERO_STRIDES[:5], int32)
        attributes = {
            "do_expand": shape.expand,
            "num_experts": shape.experts,
            "expert_alignment": shape.align,
            "num_max_tokens_per_rank": shape.cap,
            "num_sms": queue[1],
            "topk_idx": kept,
            "num_recv_tokens": size[1],
            "num_expanded_tokens": expanded,
            "num_recv_tokens_per_expert_list": counts,
            "token_metadata_at_forward": self._new_label(shape, tokens) if label is None else label,
            "channel_linked_list": sizes,
        }
        return new_handle(tables, views, attributes), tables, size

    def _sum_by_domain(self, shape: Shape, tables: Tensor) -> None:
        """Turns the prefix sums by source rank into prefix sums by the source's position in its node."""
        domain = self._options.domain
        ends = tables.as_strided((self.group.size // domain, domain), (domain, 1), shape.source_ends_at // 4)
        by_position = tables.as_strided((domain,), (1,), shape.domain_ends_at // 4)
        torch.sub(ends.sum(0, dtype=int32), ends[:-1, -1].sum(dtype=int32), out=by_position)

    def _combine(
        self,
        scope: CommScope | None,
        stream: int,
        overlaps: bool,
        empty: Allocator,
        split: bool,
        x: Tensor,
        handle: Any,
        weights: Tensor | None,
        bias: Any,
        sms: int,
    ) -> Prepared:
        where = self.group.where
        shape, tables, tokens, size = self._plan_of(handle)
        rows, hidden = _matrix("x", x, where, bfloat16)
        if rows < size[0]:
            raise ShunterError(f"x has {rows} rows, but the handle's dispatch returned {size[0]}")
        if sms := sms or handle.num_sms or 0:
            sms = _checks.count("num_sms", sms, 0)
        if weights is not None:
            wanted = (rows,) if shape.expand else (rows, shape.topk)
            if not fits(weights, where, float32, wanted):
                _checks.tensor("topk_weights", weights, where, float32, *wanted)
        biases = () if bias is None else _checks.biases(bias, where, tokens, hidden)
        if scope is not None:
            scope.uses(x, weights, tables, *biases)

        if shape.exact:
            out = (scope or self.group.device).empty((tokens, hidden), bfloat16)
        else:
            out = empty((tokens, hidden), (hidden, 1), bfloat16)
        plan: Plan = tokens, size if shape.exact else None, tables, None
        call = shape.builder.combine((stream, sms, overlaps), plan, x, out, hidden)
        out_weights = epilogue = None
        if split:
            call.combine_split = True
        if weights is not None:
            out_weights = empty((tokens, shape.topk), (shape.topk, 1), float32)
            call.combine_sums_weights, call.combine_weights_in, call.combine_weights_out = True, weights, out_weights
        if split and any(term is not None for term in biases):
            addends = empty((shape.addends, tokens, hidden), (tokens * hidden, hidden, 1), bfloat16)
            call.combine_addends, call.combine_out, epilogue = shape.addends, addends, LateBias(out, biases, addends)
        elif biases:
            add_biases(call, biases)
        return call, (out, out_weights), epilogue


def _matrix(name: str, value: Tensor, where: torch.device, dtype: torch.dtype | None) -> torch.Size:
    """Does quickly what _checks.tensor does for a matrix of any size."""
    try:
        size = value.shape
        if len(size) == 2 and dtype in (None, value.dtype) and value.device == where and value.is_contiguous():
            return size
    except AttributeError:
        pass
    return _checks.tensor(name, value, where, dtype, None, None)


def _check_repeat(shape: Shape, ids: Any, experts: Any, cap: Any, align: Any, sync: Any, expand: Any) -> None:
    """Checks that a dispatch with a handle asks for the same layout as the dispatch that made the handle."""
    if ids is not None or sync:
        raise ShunterError("a dispatch with a handle takes neither topk_idx nor do_cpu_sync")
    for name, given, first in (
        ("num_experts", experts, shape.experts),
        ("num_max_tokens_per_rank", cap, shape.cap),
        ("expert_alignment", align, shape.align),
        ("do_expand", bool(expand), shape.expand),
    ):
        if given is not None and given != first:
            raise ShunterError(f"{name} is {given}, but the handle was made with {first}")


def _send_scales(call: Arguments, empty: Allocator, scales: Tensor, rows: int, column_major: bool) -> Tensor:
    """Adds scales to a dispatch, and returns the tensor in which they arrive."""
    tokens, words = scales.shape
    if scales.stride() == (0, 0) and tokens * words > 1:
        # To the engine, these strides mean a dense matrix.
        raise ShunterError("the scales of x are a single value that has been expanded; make them contiguous")
    out = empty((rows, words), (1, round_up(rows, 4)) if column_major else (words, 1), scales.dtype)
    add_scales(call, scales, out)
    return out
