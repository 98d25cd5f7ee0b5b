"""The engine's calls behind the native API, on plain tensors. Nothing here knows of autograd or of the compiler."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, int32, int64, uint8

from shunter import _checks, _maps
from shunter._abi import Arguments, Kind
from shunter._builder import Builder, Plan, Queue, Sizes, add_scales, cast_scales
from shunter._errors import ShunterError
from shunter._group import Group
from shunter._placement import Placer
from shunter._shared import SharedBuffers
from shunter._streams import CommScope

_SUMMED = (bfloat16, float16, float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# A caller may change max_tokens in every call, so only the builders of the latest shapes are kept.
_MOST_BUILDERS = 64


class Options(NamedTuple):
    """The options of a dispatch that decide the shape of its plan."""

    # With a placement table, the seats of all ranks take the place of the experts.
    experts: int
    # This is the most tokens on any rank, or 0 for exact sizing.
    cap: int
    align: int
    # With late weights, a token's source rank applies them. It must do so to read the experts' rows in place.
    late: bool
    # With a cap, the output may be given this many rows, and then drops any others. It is -1 for the worst case.
    max_rows: int


class Saved(NamedTuple):
    """The tensors that later calls need of a dispatch."""

    # With late weights this is [tokens, top-k, 1]. Otherwise it is an empty [tokens, top-k, 0].
    weights: Tensor
    row_weights: Tensor
    send_table: Tensor
    recv_table: Tensor
    # Under exact sizing this is on the CPU, and has the size that the count found. Otherwise it is empty.
    counted: Tensor

    def plan(self, options: Options) -> Plan:
        size = None if options.cap else tuple(self.counted.tolist())
        return self.weights.shape[0], size, self.send_table, self.recv_table


class Launch:
    """One call. If it is asynchronous, it takes the communication stream, and on a CPU it defers its receive half."""

    def __init__(self, group: Group, scope: CommScope | None) -> None:
        self._group, self._scope = group, scope
        self.queue: Queue = (
            (group.device.raw_stream(), 0, False) if scope is None else (group.streams.raw_comm, 0, True)
        )
        self._receive: Callable[[], None] | None = None

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return (self._scope or self._group.device).empty(shape, dtype)

    def run(self, call: Arguments, *inputs: Tensor | None) -> None:
        split = self._scope is not None and self._group.where.type == "cpu"
        call.dispatch_split = call.combine_split = split
        if self._scope is not None:
            self._scope.uses(*inputs)
        serial = self._group.run(call)
        if split:
            self._receive = self._group.defer(call, serial, self._scope)

    def finish(self) -> None:
        """Makes the outputs valid on the current stream."""
        if self._receive is not None:
            with self._group.lock:
                self._receive()
        if self._scope is not None and self._scope.done is not None:
            self._group.streams.wait(self._scope.done)


def _new_builder(group: Group, topk: int, options: Options) -> tuple[Builder, Sizes]:
    """Returns the builder of a shape, and its sizes in the worst case. Those mean nothing under exact sizing."""
    fixed = Arguments(
        shape_top_k=topk,
        shape_experts=options.experts,
        shape_by_expert=True,
        shape_align=options.align,
        shape_tree_ranks=not options.late,
        shape_tree_nodes=group.nodes > 1,
        shape_capacity=options.cap > 0,
        shape_cap=options.cap,
        shape_max_rows=max(options.max_rows, 0),
        shape_truncates=options.max_rows >= 0,
        dense=options.cap == 0,
        dispatch_zero_padding=options.align > 1,
    )
    builder = Builder(group, fixed)
    return builder, builder.measure(group, options.cap)


class Calls:
    """The native calls of one group. Each but read_map is collective, even if it only refuses."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.placers: weakref.WeakValueDictionary[int, Placer] = weakref.WeakValueDictionary()
        self.shared = SharedBuffers(group)
        self.builder_for = functools.lru_cache(_MOST_BUILDERS)(functools.partial(_new_builder, group))

    @contextlib.contextmanager
    def collective(self, kind: Kind) -> Iterator[None]:
        """Surrounds a call, and tells the other ranks if it fails before it reaches the engine."""
        with self.group.lock:
            try:
                yield
            except Exception as error:
                self.group.refuse(kind, error)

    @contextlib.contextmanager
    def _launch(self, asynchronous: bool) -> Iterator[Launch]:
        with CommScope(self.group.streams, None, True, False) if asynchronous else contextlib.nullcontext() as scope:
            yield Launch(self.group, scope)

    def dense(self, name: str, value: Tensor, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
        _checks.strided(name, value, self.group.where, dtype, *shape)
        return value.contiguous()

    def _rows(self, name: str, value: Tensor, count: int | None, dtypes: tuple[torch.dtype, ...] = _SUMMED) -> Tensor:
        value = self.dense(name, value, None, count, None)
        if value.dtype not in dtypes:
            raise ShunterError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
        return value

    def _tokens(self, x: Tensor, scales: Tensor | None, cast: int) -> tuple[Tensor, Tensor | None]:
        if scales is None:
            return self._rows("x, for a cast,", x, None, (bfloat16,)) if cast else self._rows("x", x, None), None
        if cast:
            raise ShunterError("x comes with scales, so it cannot be cast; give one or the other")
        x = self._rows("x, which has scales,", x, None, _FP8)
        return x, self._rows("scales", scales, x.shape[0], (float32, int32))

    def read_map(self, routing_map: Tensor, topk: int, probs: Tensor | None = None) -> _maps.Choices:
        """Turns a routing map [tokens, experts], and weights of that shape, into those of a dispatch."""
        routing_map = self.dense("the routing map", routing_map, torch.bool, None, None)
        probs = None if probs is None else self.dense("probs", probs, float32, *routing_map.shape)
        return _maps.read_map(self.group, routing_map, topk, probs)

    def dispatch(
        self,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor,
        placer: Tensor | None,
        layer: int,
        cast: int,
        options: Options,
        asynchronous: bool = False,
    ) -> tuple[tuple[Tensor, ...], Launch]:
        """Makes a plan and sends `x`. The outputs are the rows, each expert's unaligned end, and the fields of a Saved.

        With FP8, a placeholder takes the rows' position, and the rows and their scales come last. `placer` holds a key
        of `placers`; as a plain number it would make the compiler treat each layer apart. `layer` is -1 if the caller
        has named none. With `max_rows`, the flag for overflow follows the experts' ends.
        """
        group = self.group
        with self.collective(Kind.DISPATCH):
            x, scales = self._tokens(x, scales, cast)
            tokens, hidden = x.shape
            ids = self.dense("ids", ids, int64, tokens, None)
            weights = self.dense("weights", weights, float32, *ids.shape)
            if 0 < options.cap < tokens:
                raise ShunterError(f"x has {tokens} tokens, but max_tokens is {options.cap}; raise it on all ranks")
            (builder, sizes), table = self.builder_for(ids.shape[1], options), 0
            if placer is not None:
                seats = self.placers[int(placer)]
                ids, table = seats.place(ids), seats.number
            # The caller may reuse its weights before the combine.
            kept = weights.unsqueeze(2).clone() if options.late else weights.new_empty(*ids.shape, 0)
            with self._launch(asynchronous) as launch:
                if options.cap:
                    send_table = launch.empty(sizes.send_table_bytes, dtype=uint8)
                    counted = x.new_empty(0, dtype=int64)
                else:
                    send_table = launch.empty(builder.measure(group, tokens).send_table_bytes, dtype=uint8)
                    sizes = builder.count(group, launch.queue, tokens, send_table, ids, placer=table)
                    counted = torch.tensor(sizes.size, device="cpu")
                recv_table, count = launch.empty(sizes.recv_table_bytes, dtype=uint8), sizes.size[0]
                saved = Saved(kept, launch.empty(count, dtype=float32), send_table, recv_table, counted)
                local = len(group.local_experts(options.experts))
                ends = launch.empty(local + (options.max_rows >= 0), dtype=int32)
                if scales is None and not cast:
                    rows, arrived = launch.empty(count, hidden, dtype=x.dtype), None
                    outputs: tuple[Tensor, ...] = rows, ends, *saved
                else:
                    placeholder, rows, arrived = quantized_outputs(launch.empty, count, x, scales, cast)
                    outputs = placeholder, ends, *saved, rows, arrived

                call = builder.dispatch(launch.queue, (tokens, sizes.size, send_table, recv_table), x, rows, hidden)
                call.shape_placer, call.dispatch_route, call.dispatch_routing_ids = table, options.cap > 0, ids
                call.dispatch_weighted, call.dispatch_weights = True, weights
                call.dispatch_out_weights, call.dispatch_expert_ends = saved.row_weights, ends
                call.dispatch_named, call.dispatch_layer = layer >= 0, layer
                if options.max_rows >= 0:
                    call.dispatch_overflow = ends[local:]
                if scales is not None and arrived is not None:
                    add_scales(call, scales, arrived)
                else:
                    call.dispatch_cast, call.dispatch_out_scales_span = cast, arrived
                launch.run(call, x, scales, ids, weights)
            return outputs, launch

    def repeat(self, x: Tensor, saved: Saved, options: Options, asynchronous: bool = False) -> tuple[Tensor, Launch]:
        """Sends other rows along the plan of an earlier dispatch. This is the backward pass of a combine."""
        with self.collective(Kind.DISPATCH):
            tokens, topk, _ = saved.weights.shape
            builder, _ = self.builder_for(topk, options)
            x = self._rows("the gradient", x, tokens)
            with self._launch(asynchronous) as launch:
                rows = launch.empty(saved.row_weights.shape[0], x.shape[1], dtype=x.dtype)
                call = builder.dispatch(launch.queue, saved.plan(options), x, rows, x.shape[1])
                launch.run(call, x, saved.send_table, saved.recv_table)
            return rows, launch

    def combine(
        self, rows: Tensor, saved: Saved, weighted: bool, options: Options, asynchronous: bool = False
    ) -> tuple[Tensor, Launch]:
        """Returns the sum of each token's rows."""
        with self.collective(Kind.COMBINE):
            tokens, topk, _ = saved.weights.shape
            builder, _ = self.builder_for(topk, options)
            rows = self._rows("the experts' rows", rows, saved.row_weights.shape[0])
            weights = (saved.weights if options.late else saved.row_weights).contiguous() if weighted else None
            with self._launch(asynchronous) as launch:
                y = launch.empty(tokens, rows.shape[1], dtype=rows.dtype)
                call = builder.combine(launch.queue, saved.plan(options), rows, y, rows.shape[1])
                call.combine_weighted = weighted
                if options.late:
                    call.combine_weights, call.shared_addr = weights, self.shared.holding(rows)
                else:
                    call.combine_row_weights = weights
                launch.run(call, rows, weights, saved.send_table, saved.recv_table)
            return y, launch

    def add(
        self, rows: Tensor, values: Tensor, saved: Saved, options: Options, asynchronous: bool = False
    ) -> tuple[tuple[Tensor, Tensor], Launch]:
        """Returns each token's plain sum, and the value of each choice's row. This is a dispatch's backward pass."""
        with self.collective(Kind.COMBINE):
            tokens, topk, _ = saved.weights.shape
            builder, _ = self.builder_for(topk, options)
            rows = self._rows("the rows' gradient", rows, saved.row_weights.shape[0])
            values = self.dense("the weights' gradient", values, float32, rows.shape[0])
            with self._launch(asynchronous) as launch:
                y = launch.empty(tokens, rows.shape[1], dtype=rows.dtype)
                by_choice = launch.empty(tokens, topk, dtype=float32)
                call = builder.combine(launch.queue, saved.plan(options), rows, y, rows.shape[1])
                call.combine_sums_weights, call.combine_weights_in, call.combine_weights_out = True, values, by_choice
                launch.run(call, rows, values, saved.send_table, saved.recv_table)
            return (y, by_choice), launch


def quantized_outputs(
    empty: Callable[..., Tensor], rows: int, x: Tensor, scales: Tensor | None, cast: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a placeholder, a tensor for that many rows of FP8, and one for their scales.

    Rows that came as FP8 have no gradient. Their placeholder has one column, because the backward pass then only has
    to return the weights' gradient.
    """
    hidden = x.shape[1]
    placeholder = x.new_zeros(1, 1, dtype=bfloat16).expand(rows, hidden if cast else 1)
    if scales is not None:
        return placeholder, empty(rows, hidden, dtype=x.dtype), empty(rows, scales.shape[1], dtype=scales.dtype)
    words, dtype = cast_scales(cast, hidden)
    return placeholder, empty(rows, hidden, dtype=torch.float8_e4m3fn), empty(rows, words, dtype=dtype)
