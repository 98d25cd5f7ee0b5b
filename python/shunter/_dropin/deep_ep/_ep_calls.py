"""The dispatch and the combine of the second API. Each is one call of the engine, after a count if the host waits.

A call that asks nothing of streams runs on the caller's own, which takes no events. Any other takes a detour.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, int32, int64

from deep_ep._cache import BoundedCache
from deep_ep._config import round_up
from deep_ep._ep_handle import EPHandle, new_handle
from deep_ep._ep_recipe import Recipe, Style
from deep_ep._late_bias import LateBias
from deep_ep.utils.event import EventOverlap, event_within, handle_for
from shunter import _checks
from shunter._checks import fits
from shunter._device import Allocator
from shunter._errors import ShunterError
from shunter._group import Group, Kind, element_of
from shunter._streams import Detour

# A call's block, its results, and what PyTorch has to do once the engine has filled those.
Prepared = tuple[bytes, tuple[Any, ...], Callable[[], None] | None]
# The rows, the arrivals, the relayed tokens and the most tokens of any rank.
Size = tuple[int, int, int, int]

_FLAT = (0,) * 8
_NO_SCALES: tuple[int, ...] = (0,) * 10
# A handle has its buffer's mark and its number of tokens in one number. The tokens take this many bits.
_TOKEN_BITS = 21


class Calls:
    """The calls of one group."""

    def __init__(self, group: Group, style: Style) -> None:
        self.group, self._style = group, style
        self._mark = zlib.crc32(str(group.number).encode(), group.mark) << _TOKEN_BITS
        self._recipes = BoundedCache[Recipe]()

    def _recipe_for(self, topk: int, experts: Any, cap: Any, align: Any, expand: Any, exact: Any) -> Recipe:
        # Only plain values may be keys: a tensor's can change.
        experts, cap = _checks.count("num_experts", experts, 1), _checks.count("num_max_tokens_per_rank", cap, 1)
        key = topk, experts, cap, _checks.count("expert_alignment", align, 1), bool(expand), bool(exact)
        return self._recipes.get(key) or self._recipes.keep(key, Recipe(self.group, self._style, *key))

    def make(
        self,
        kind: Kind,
        arguments: tuple[Any, ...],
        previous: Any,
        before_epilogue: Any,
        asynchronous: bool,
        on_side: bool,
        deferred: bool,
    ) -> Any:
        """Returns a call's results and its event, or just an event whose wait returns the results."""
        group = self.group
        prepare: Callable[..., Prepared] = self._dispatch if kind is Kind.DISPATCH else self._combine
        with group.turn:
            try:
                if previous is None and before_epilogue is None and not (asynchronous or on_side or deferred):
                    device = group.device
                    block, results, then = prepare(None, device.raw_stream(), device.allocator(), False, *arguments)
                    group.run(block)
                    if then is not None:
                        then()
                    return *results, EventOverlap()
                if deferred and not asynchronous:
                    raise ShunterError("defer_epilogue needs async_with_compute_stream")
                streams = group.streams
                after, also_after = event_within(streams, previous), event_within(streams, before_epilogue)
                # Work that follows the event may still be using memory that the caller's stream would hand out.
                with streams.detour(after, asynchronous, on_side or after is not None) as detour:
                    if also_after is not None:
                        streams.fork(also_after)
                    block, results, then = prepare(detour, streams.raw_side, detour.empty_strided, deferred, *arguments)
                    serial = group.run(block)
                    if then is not None and not deferred:
                        with detour.aside():
                            then()
            except Exception as error:
                group.refuse(kind, error)
            event = EventOverlap(handle_for(streams, detour.done))
            if not deferred:
                return *results, event
            receive = group.defer(serial, streams.raw_side, detour.tensors)
            event.register_hook_after_wait(functools.partial(self._finish, serial, receive, then, results))
            return event

    def _finish(self, serial: int, receive: Callable[[], None], then: Callable[[], None] | None, results: Any) -> Any:
        # A later call may have started the receive half already, so it always belongs to the side stream.
        with self.group.turn, self.group.streams.detour(None, False, False) as detour:
            if isinstance(then, LateBias):
                then.offer(self.group, serial)
            receive()
            if then is not None:
                with detour.aside():
                    then()
        return results

    def _plan_of(self, handle: Any) -> tuple[Recipe, Tensor, int, Size]:
        """Returns a handle's recipe, tables, number of tokens and size."""
        group = self.group
        try:
            numbers, tables = handle.token_metadata_at_forward.shape, handle.dst_buffer_slot_idx
            tokens, key = numbers[0] ^ self._mark, numbers[2:]
            if tokens >> _TOKEN_BITS:
                raise ShunterError("the handle belongs to another buffer, rank or device")
            recipe = self._recipes.get(key) or self._recipe_for(*key)
            size = recipe.worst
            if recipe.exact:
                rows, _, arrivals, relayed, most = handle.channel_linked_list.shape
                size = rows, arrivals, relayed, most
        except (AttributeError, IndexError, TypeError, ValueError):
            raise ShunterError("the handle is not an EPHandle with all the tensors that its dispatch gave it") from None
        if not fits(tables, group.where, int32, recipe.words):
            _checks.tensor("the handle's dst_buffer_slot_idx", tables, group.where, int32, *recipe.words)
        return recipe, tables, tokens, size

    def _dispatch(
        self,
        detour: Detour | None,
        stream: int,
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
        where, scales = group.where, None
        if isinstance(x, (tuple, list)) and len(x) == 2:
            x, scales = x
        tokens, hidden = _matrix("x", x, where, None)
        if sms:
            sms = _checks.count("num_sms", sms, 0)
        if handle is None:
            routed, topk = _matrix("topk_idx", ids, where, int64)
            key = topk, experts, cap, 1 if align is None else align, expand, sync is None or sync
            recipe = self._recipes.get(key) or self._recipe_for(*key)
        else:
            recipe, tables, routed, size = self._plan_of(handle)
            _check_repeat(recipe, ids, experts, cap, align, sync, expand)
            topk = recipe.topk
        if routed != tokens:
            raise ShunterError(f"x has {tokens} tokens, but {'topk_idx' if handle is None else 'the handle'} {routed}")
        if weights is not None and not fits(weights, where, float32, (tokens, topk)):
            _checks.tensor("topk_weights", weights, where, float32, tokens, topk)
        if scales is not None:
            _checks.scales(scales, where, tokens)

        then = None
        if handle is None:
            statistics = 0, 0
            if running is not None:
                name = "cumulative_local_expert_recv_stats"
                statistics = _checks.statistics(name, running, where, int32, recipe.local)
            if detour is not None:
                detour.uses(ids, running)
            handle, tables, size = self._new_plan(detour, stream, empty, recipe, ids, copy_ids, sms)
            pack, home = recipe.pack_first, tables.data_ptr()
            tallies = home + recipe.counts_at, home + recipe.expert_ends_at, home + recipe.source_ends_at
            routing: tuple[int, ...] = ids.data_ptr(), *tallies, *statistics
            if recipe.folds:
                then = functools.partial(self._fold, recipe, tables)
        else:
            pack, home, routing = recipe.pack_again, tables.data_ptr(), ()

        rows, row_bytes = size[0], hidden * x.element_size()
        out = self._rows(detour, rows, hidden, x.dtype) if recipe.exact else empty((rows, hidden), (hidden, 1), x.dtype)
        received: Any = out
        out_ids = out_weights = None
        with_ids, with_weights, with_scales = (0, 0), (0, 0, 0, 0, 0), _NO_SCALES
        if not expand:
            out_ids = empty((rows, topk), (topk, 1), int64)
            with_ids = out_ids.data_ptr(), 8 * rows * topk
        if weights is not None:
            out_weights = empty((rows,), (1,), float32) if expand else empty((rows, topk), (topk, 1), float32)
            with_weights = 1, weights.data_ptr(), 4 * tokens * topk, out_weights.data_ptr(), out_weights.nbytes
        if scales is not None:
            out_scales, with_scales = _carry_scales(empty, scales, rows, column_major)
            received = out, out_scales
        if detour is not None:
            detour.uses(x, scales, weights, tables)
        block = pack(
            *(stream, sms, tokens, home, home + recipe.away_at, *size),
            *(x.data_ptr(), tokens * row_bytes, out.data_ptr(), rows * row_bytes),
            *(row_bytes, element_of(x.dtype), 1 if zero_padding and expand else 0, 1 if split else 0),
            *with_ids,
            *with_weights,
            *with_scales,
            *routing,
        )
        return block, (received, out_ids, out_weights, handle), then

    def _new_plan(
        self,
        detour: Detour | None,
        stream: int,
        empty: Allocator,
        recipe: Recipe,
        ids: Tensor,
        copy_ids: bool,
        sms: int,
    ) -> tuple[EPHandle, Tensor, Size]:
        """Allocates a plan's tables, and counts its rows if they are to be exact."""
        group, tokens = self.group, ids.shape[0]
        if tokens > recipe.cap:
            raise ShunterError(
                f"x has {tokens} tokens, but num_max_tokens_per_rank is {recipe.cap}; raise it on all ranks"
            )
        tables, kept = empty(recipe.words, (1,), int32), ids
        if copy_ids and detour is None:
            kept = ids.clone()
        elif copy_ids and detour is not None:
            kept = detour.empty(*ids.shape, dtype=int64)
            with detour.aside():
                kept.copy_(ids)
        size, views, expanded, counts, sizes = recipe.worst, recipe.worst_views, recipe.most_expanded, [], None
        blank = group.device.allocator()
        if recipe.exact:
            found = group.count(
                {**recipe.shape, "Tokens": tokens}, tables, {"IDs": ids}, {"Stream": stream, "SMs": sms}
            )
            size, views = (found.rows, found.arrivals, found.relayed, found.most_tokens), recipe.views(found.arrivals)
            counts = [round_up(count, recipe.align) for count in found.expert_counts]
            expanded, sizes = sum(counts), blank((size[0], 0, *size[1:]), _FLAT[:5], int32)
        attributes = {
            "do_expand": recipe.expand,
            "num_experts": recipe.experts,
            "expert_alignment": recipe.align,
            "num_max_tokens_per_rank": recipe.cap,
            "num_sms": sms,
            "topk_idx": kept,
            "num_recv_tokens": size[1],
            "num_expanded_tokens": expanded,
            "num_recv_tokens_per_expert_list": counts,
            "token_metadata_at_forward": blank((self._mark | tokens, 0, *recipe.key), _FLAT, int32),
            "channel_linked_list": sizes,
        }
        return new_handle(tables, views, attributes), tables, size

    def _rows(self, detour: Detour | None, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        """Allocates rows in the way that suits large outputs."""
        if detour is None:
            return self.group.device.empty((rows, hidden), dtype)
        return detour.empty(rows, hidden, dtype=dtype)

    def _fold(self, recipe: Recipe, tables: Tensor) -> None:
        """Turns the running sums by source into those by the source's position in its node."""
        domain = self._style.domain
        ends = tables.as_strided((self.group.size // domain, domain), (domain, 1), recipe.source_ends_at // 4)
        folded = tables.as_strided((domain,), (1,), recipe.folded_at // 4)
        torch.sub(ends.sum(0, dtype=int32), ends[:-1, -1].sum(dtype=int32), out=folded)

    def _combine(
        self,
        detour: Detour | None,
        stream: int,
        empty: Allocator,
        split: bool,
        x: Tensor,
        handle: Any,
        weights: Tensor | None,
        bias: Any,
        sms: int,
    ) -> Prepared:
        where = self.group.where
        recipe, tables, tokens, size = self._plan_of(handle)
        rows, hidden = _matrix("x", x, where, bfloat16)
        if rows < size[0]:
            raise ShunterError(f"x has {rows} rows, but the handle's dispatch returned {size[0]}")
        if sms := sms or handle.num_sms or 0:
            sms = _checks.count("num_sms", sms, 0)
        with_weights, with_biases, out_weights = (0, 0, 0, 0, 0), [0, 0, 0, 0], None
        if weights is not None:
            shape = (rows,) if recipe.expand else (rows, recipe.topk)
            if not fits(weights, where, float32, shape):
                _checks.tensor("topk_weights", weights, where, float32, *shape)
            out_weights = empty((tokens, recipe.topk), (recipe.topk, 1), float32)
            with_weights = 1, weights.data_ptr(), weights.nbytes, out_weights.data_ptr(), out_weights.nbytes
        biases = () if bias is None else _checks.biases(bias, where, tokens, hidden)
        if recipe.exact:
            out = self._rows(detour, tokens, hidden, bfloat16)
        else:
            out = empty((tokens, hidden), (hidden, 1), bfloat16)
        written, addends, then = out, 0, None
        if split and any(term is not None for term in biases):
            addends = recipe.addends
            written = empty((addends, tokens, hidden), (tokens * hidden, hidden, 1), bfloat16)
            then = LateBias(out, biases, written)
        else:
            for index, term in enumerate(biases):
                if term is not None:
                    with_biases[2 * index : 2 * index + 2] = term.data_ptr(), term.nbytes
        if detour is not None:
            detour.uses(x, weights, tables, *biases)
        home = tables.data_ptr()
        block = recipe.pack_combine(
            *(stream, sms, tokens, home, home + recipe.away_at, *size),
            *(x.data_ptr(), 2 * rows * hidden, written.data_ptr(), written.nbytes, hidden, 1 if split else 0, addends),
            *with_weights,
            *with_biases,
        )
        return block, (out, out_weights), then


def _matrix(name: str, value: Tensor, where: torch.device, dtype: torch.dtype | None) -> torch.Size:
    """Is a quick form of _checks.tensor for two dimensions of any sizes."""
    try:
        shape = value.shape
        if len(shape) == 2 and dtype in (None, value.dtype) and value.device == where and value.is_contiguous():
            return shape
    except AttributeError:
        pass
    return _checks.tensor(name, value, where, dtype, None, None)


def _check_repeat(recipe: Recipe, ids: Any, experts: Any, cap: Any, align: Any, sync: Any, expand: Any) -> None:
    """Checks that a dispatch with a handle asks for nothing else than the first did."""
    if ids is not None or sync:
        raise ShunterError("a dispatch with a handle takes neither topk_idx nor do_cpu_sync")
    for name, given, first in (
        ("num_experts", experts, recipe.experts),
        ("num_max_tokens_per_rank", cap, recipe.cap),
        ("expert_alignment", align, recipe.align),
        ("do_expand", bool(expand), recipe.expand),
    ):
        if given is not None and given != first:
            raise ShunterError(f"{name} is {given}, but the handle was made with {first}")


def _carry_scales(empty: Allocator, scales: Tensor, rows: int, column_major: bool) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the tensor for the scales that arrive, and the words that describe both to the engine."""
    (tokens, words), (across, along) = scales.shape, scales.stride()
    if across == along == 0 and tokens * words > 1:
        # To the engine, these strides mean a dense matrix.
        raise ShunterError("the scales of x are a single value that has been expanded; make them contiguous")
    strides = (1, round_up(rows, 4)) if column_major else (words, 1)
    out = empty((rows, words), strides, scales.dtype)
    # PyTorch has made sure that each storage reaches the last element.
    sent = scales.data_ptr(), 4 * max((tokens - 1) * across + (words - 1) * along + 1, 0), across, along
    return out, (words, element_of(scales.dtype), *sent, out.data_ptr(), 4 * words * max(rows, strides[1]), *strides)
