"""The low-latency calls, which move a row per token and choice and never make the host wait for a GPU.

The host's time matters here. Whatever follows from a call's shape is worked out once and kept in a recipe, so a call
only compares its tensors with that, allocates its outputs and packs their addresses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import bfloat16, float32, int32, int64

from deep_ep._cache import BoundedCache
from deep_ep._config import round_up
from deep_ep._runtime import reject_keywords, warn_once
from deep_ep._scratch import CombineInput
from deep_ep.utils.event import EventOverlap, handle_for
from shunter import _checks
from shunter._checks import fits, statistics
from shunter._errors import ShunterError
from shunter._group import Cast, Fields, Group, Kind

Hook = Callable[[], None]
Handle = tuple[torch.Tensor, torch.Tensor, int, int, int]

_OVERLAP_KEYWORDS = (
    "overlap",
    "src_signals",
    "src_signal_expect_value",
    "packed_recv_count",
    "comp_signal",
    "block_m",
    "threshold",
    "num_sms",
)
# Every call gives these, after the stream.
_PLAN_FIELDS = ("Queue.Stream", "Shape.Tokens", "SendTable.Addr", "RecvTable.Addr")


class _Cap(int):
    """The cap in a handle. DeepEP's tuple has no place for a plan, so this number carries it.

    That is its recipe, its tables, its number of tokens, and the stream on which the tables were allocated.
    """

    plan: tuple["_Recipe", torch.Tensor, int, int]


class _Recipe:
    """All that follows from the shape of a dispatch."""

    def __init__(self, group: Group, hidden: int, topk: int, cap: int, experts: int, cast: Cast) -> None:
        self.cap, self.experts = cap, experts
        self.hidden, self.topk, self.mark = hidden, topk, group.mark
        local, stride = group.local_experts(experts), group.size * cap
        shape = {"TopK": topk, "Experts": experts, "ByExpert": True, "ExpertStride": stride, "Capacity": True}
        shape["Cap"] = cap
        sizes = group.measure({**shape, "Tokens": cap}, {"Stream": group.device.raw_stream()})
        self.away_at = round_up(sizes.home_bytes, 64)
        self.plan: Fields = {
            "Shape": shape,
            "SendTable": {"Bytes": self.away_at},
            "RecvTable": {"Bytes": sizes.away_bytes},
        }

        # These are the arguments with which each tensor is allocated.
        self.rows_shape = (local, stride, hidden)
        self.rows = self.rows_shape, (stride * hidden, hidden, 1), torch.float8_e4m3fn if cast else bfloat16
        words = 0 if cast == Cast.NONE else -(-hidden // (512 if cast == Cast.UE8M0 else 128))
        self.scales = (local, stride, words), (words * stride, 1, stride), int32 if cast == Cast.UE8M0 else float32
        self.counts = (local,), (1,), int32
        self.origins = (local, stride), (stride, 1), int32
        self.spans = (local, group.size), (group.size, 1), int64
        self.tables = (self.away_at + sizes.away_bytes,), (1,), torch.uint8

        # The inputs' sizes are those of a full batch, since each call checks its own against its tokens.
        dispatch = {
            "Route": True,
            "Routing": {"IDs": {"Bytes": 8 * cap * topk}},
            "In": {"Bytes": 2 * cap * hidden},
            "RowBytes": 2 * hidden,
            "Cast": cast,
            "Out": {"Bytes": local * stride * hidden * (1 if cast else 2)},
            "OutScales": {
                "Span": {"Bytes": 4 * local * stride * words},
                "RowStride": 1,
                "ColumnStride": stride,
                "ExpertStride": words * stride,
            },
            "Counts": {"Bytes": 4 * local},
            "Origins": {"Bytes": 4 * local * stride},
            "Spans": {"Bytes": 8 * local * group.size},
        }
        spans = ("Routing.IDs", "In", "Out", "OutScales.Span", "Counts", "Origins", "Spans", "RunningCounts")
        self.pack_dispatch = group.prepare(
            "dispatch",
            {**self.plan, "Dispatch": dispatch},
            *_PLAN_FIELDS,
            *(f"Dispatch.{name}.Addr" for name in spans),
            "Dispatch.RunningCounts.Bytes",
            "Dispatch.Waited.Addr",
            "Dispatch.Waited.Bytes",
            "Dispatch.Split",
        )
        self.owner = group.number
        self.pack_combine = self.prepare_combine(group)

    def prepare_combine(self, group: Group) -> Callable[..., bytes]:
        names = "In", "IDs", "Weights", "Out", "Waited"
        spans = (f"Combine.{name}.{part}" for name in names for part in ("Addr", "Bytes"))
        fixed = {**self.plan, "Combine": {"Weighted": True}}
        return group.prepare("combine", fixed, *_PLAN_FIELDS, *spans, "Combine.Hidden", "Combine.Split")


class LowLatency:
    """The low-latency calls of one group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._recipes = BoundedCache[_Recipe]()
        # The caller may fill the next while the side stream reads the other.
        self._next_input, self._other_input = CombineInput(group), CombineInput(group)

    def _recipe_for(
        self, hidden: int, topk: int, cap: Any, experts: Any, use_fp8: bool, round_scale: bool, use_ue8m0: bool
    ) -> _Recipe:
        # Only plain values may be keys: a tensor's can change.
        cap = _checks.count("num_max_dispatch_tokens_per_rank", cap, 1)
        shape = hidden, topk, cap, _checks.count("num_experts", experts, 1)
        key = *shape, bool(use_fp8), bool(round_scale), bool(use_ue8m0)
        cast = _cast(use_fp8, round_scale, use_ue8m0)
        return self._recipes.get(key) or self._recipes.keep(key, _Recipe(self.group, *shape, cast))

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
        keywords: dict[str, Any],
    ) -> tuple[Any, torch.Tensor, Handle, EventOverlap, Hook | None]:
        group = self.group
        try:
            try:
                tokens, hidden = x.shape
                routed, topk = ids.shape
                plain = (
                    x.dtype is bfloat16
                    and ids.dtype is int64
                    and routed == tokens
                    and x.device == ids.device == group.where
                    and x.is_contiguous()
                    and ids.is_contiguous()
                )
            except (AttributeError, ValueError):
                plain = False
            if not plain:
                tokens, hidden = _checks.tensor("x", x, group.where, bfloat16, None, None)
                _, topk = _checks.tensor("topk_idx", ids, group.where, int64, tokens, None)
            if keywords or (asynchronous and split):
                _check_options(asynchronous, split, keywords, "use_nvfp4", "x_global_scale")
            key = hidden, topk, cap, experts, use_fp8, round_scale, use_ue8m0
            recipe = self._recipes.get(key) or self._recipe_for(*key)
            where, running_at, running_bytes, waited_at, waited_bytes = group.where, 0, 0, 0, 0
            if running is not None:
                name = "cumulative_local_expert_recv_stats"
                running_at, running_bytes = statistics(name, running, where, int32, recipe.rows_shape[0])
            if waited is not None:
                waited_at, waited_bytes = statistics("dispatch_wait_recv_cost_stats", waited, where, int64, group.size)

            empty = group.device.allocator()
            rows, counts, tables = empty(*recipe.rows), empty(*recipe.counts), empty(*recipe.tables)
            origins, spans = empty(*recipe.origins), empty(*recipe.spans)
            scales = empty(*recipe.scales) if use_fp8 else None
            stream, home = group.device.raw_stream(), tables.data_ptr()
            block = recipe.pack_dispatch(
                group.streams.raw_side if asynchronous else stream,
                tokens,
                home,
                home + recipe.away_at,
                ids.data_ptr(),
                x.data_ptr(),
                rows.data_ptr(),
                0 if scales is None else scales.data_ptr(),
                counts.data_ptr(),
                origins.data_ptr(),
                spans.data_ptr(),
                running_at,
                running_bytes,
                waited_at,
                waited_bytes,
                1 if split else 0,
            )
        except Exception as error:
            group.refuse(Kind.DISPATCH, error)
        used = x, ids, running, waited, rows, scales, counts, origins, spans, tables
        event, hook = self._launch(block, stream, used, asynchronous, split)
        carrier = _Cap(recipe.cap)
        carrier.plan = recipe, tables, tokens, stream
        handle = origins, spans, carrier, hidden, recipe.experts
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
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        group = self.group
        where = group.where
        try:
            recipe, tables, tokens, allocated_on = _plan_of(handle)
            pack = recipe.pack_combine if recipe.owner == group.number else self._adopt(recipe, tables)
            if keywords or (asynchronous and split):
                _check_options(asynchronous, split, keywords, *_OVERLAP_KEYWORDS)
            if use_logfmt:
                warn_once("use_logfmt is ignored: rows come back in BF16, without LogFMT's loss")
            waited_at = waited_bytes = 0
            if waited is not None:
                waited_at, waited_bytes = statistics("combine_wait_recv_cost_stats", waited, where, int64, group.size)
            hidden, choices = recipe.hidden, (tokens, recipe.topk)
            if zero_copy:
                x = self._next_input.take(recipe.rows_shape)
            elif not fits(x, where, bfloat16, recipe.rows_shape):
                _, _, hidden = _checks.tensor("x", x, where, bfloat16, *recipe.rows_shape[:2], None)
            if not fits(weights, where, float32, choices):
                _checks.tensor("topk_weights", weights, where, float32, *choices)
            if not fits(ids, where, int64, choices):
                _checks.tensor("topk_idx", ids, where, int64, *choices)
            if out is None:
                out = group.device.allocator()((tokens, hidden), (hidden, 1), bfloat16)
            elif not fits(out, where, bfloat16, (tokens, hidden)):
                _checks.tensor("out", out, where, bfloat16, tokens, hidden)
            stream, home = group.device.raw_stream(), tables.data_ptr()
            if stream != allocated_on:
                # The caller does not know of the tables, so it cannot do this.
                group.device.lend(tables, group.streams.current())
            block = pack(
                group.streams.raw_side if asynchronous else stream,
                tokens,
                home,
                home + recipe.away_at,
                x.data_ptr(),
                x.nbytes,
                ids.data_ptr(),
                8 * tokens * recipe.topk,
                weights.data_ptr(),
                weights.nbytes,
                out.data_ptr(),
                out.nbytes,
                waited_at,
                waited_bytes,
                hidden,
                1 if split else 0,
            )
        except Exception as error:
            group.refuse(Kind.COMBINE, error)
        if zero_copy and asynchronous:
            self._next_input, self._other_input = self._other_input, self._next_input
        event, hook = self._launch(block, stream, (x, ids, weights, out, waited, tables), asynchronous, split)
        return out, event, hook

    def _launch(
        self, block: bytes, stream: int, used: tuple[Any, ...], asynchronous: bool, split: bool
    ) -> tuple[EventOverlap, Hook | None]:
        """Makes the call. The event or the hook keeps its tensors alive, which unlike lending them suits graphs."""
        group = self.group
        with group.turn:
            if not asynchronous:
                serial = group.run(block)
                return EventOverlap(), group.defer(serial, stream, used) if split else None
            streams = group.streams
            streams.fork()
            try:
                group.run(block)
            except BaseException:
                # The failure may be an earlier call's, and this one queued all the same.
                streams.join()
                raise
            return EventOverlap(handle_for(streams, streams.mark()), used), None

    def _adopt(self, recipe: _Recipe, tables: torch.Tensor) -> Callable[..., bytes]:
        """Lets this group combine with the handle of another Buffer of the same ranks."""
        if recipe.mark != self.group.mark:
            raise ShunterError("the handle belongs to another group")
        _checks.tensor("the handle", tables, self.group.where, None, None)
        return recipe.prepare_combine(self.group)

    def staging(self, handle: Any) -> torch.Tensor:
        """Returns the tensor that the next zero-copy combine reads."""
        return self._next_input.give(_plan_of(handle)[0].rows_shape)


def _check_options(asynchronous: bool, split: bool, keywords: dict[str, Any], *harmless: str) -> None:
    if asynchronous and split:
        raise ShunterError("async_finish and return_recv_hook exclude each other")
    reject_keywords(keywords, *harmless)


def _plan_of(handle: Any) -> tuple[_Recipe, torch.Tensor, int, int]:
    try:
        carrier: _Cap = handle[2]
        return carrier.plan
    except (AttributeError, LookupError, TypeError):
        raise ShunterError("the handle is not one that low_latency_dispatch returned") from None


def _cast(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Cast:
    if not use_fp8:
        return Cast.NONE
    if use_ue8m0 and not round_scale:
        raise ShunterError("use_ue8m0 needs round_scale")
    return Cast.UE8M0 if use_ue8m0 else Cast.POWER_OF_TWO if round_scale else Cast.PLAIN
