"""The engine calls behind the native API, on plain tensors. Nothing here knows of autograd or of the compiler."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, int32, int64

from shunter import _checks
from shunter._errors import ShunterError
from shunter._group import Cast, Fields, Group, Kind, element_of
from shunter._placement import Placer
from shunter._routed import SCALE_BLOCK
from shunter._shared import SharedBuffers
from shunter._streams import Detour


def _spans(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}.{part}" for name in names for part in ("Addr", "Bytes"))


def _words(*tensors: Tensor | None) -> list[int]:
    """Returns the values of the fields that _spans names."""
    return [word for tensor in tensors for word in ((0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes))]


_PLAN_FIELDS = (
    *("Queue.Stream", "Shape.Tokens", "Size.Rows", "Size.Arrivals", "Size.Relayed", "Size.MostTokens"),
    *_spans("SendTable", "RecvTable"),
)
_DISPATCH_FIELDS = (
    *(*_PLAN_FIELDS, "Dispatch.Split", "Dispatch.RowBytes", "Dispatch.Element"),
    *_spans("Dispatch.In", "Dispatch.Out"),
)
_ROUTING_FIELDS = (
    *_spans("Dispatch.Routing.IDs", "Dispatch.Weights", "Dispatch.OutWeights", "Dispatch.ExpertEnds"),
    *("Shape.Placer", "Dispatch.Named", "Dispatch.Layer"),
)
_SCALE_FIELDS = (
    *("Dispatch.Cast", "Dispatch.ScaleWords", "Dispatch.ScaleElement"),
    *_spans("Dispatch.InScales.Span", "Dispatch.OutScales.Span"),
)
_COMBINE_FIELDS = (
    *(*_PLAN_FIELDS, "Combine.Split", "Combine.Hidden", "Combine.Element"),
    *_spans("Combine.In", "Combine.Out"),
)
_SUMMED = (bfloat16, float16, float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# A caller may change max_tokens in every call, so only the latest recipes are kept.
_RECIPES = 64
# Plans for similar numbers of tokens get the same room, so that few need to be measured.
_TOKEN_UNIT = 256


class Style(NamedTuple):
    """What a dispatch has chosen for its plan."""

    # With a placement table, the seats of all ranks stand for the experts.
    experts: int
    # This is the most tokens on any rank, or 0 for exact sizing.
    cap: int
    align: int
    # The token's own rank applies the weights, as it must if it reads the experts' rows where they lie.
    late: bool


class Plan(NamedTuple):
    """All that a later call needs of a dispatch."""

    # This is [tokens, top-k, 1] if the token's own rank applies the weights, and otherwise an empty [tokens, top-k, 0].
    weights: Tensor
    row_weights: Tensor
    home: Tensor
    away: Tensor
    # Under exact sizing the host reads from this what the count found. Otherwise it is empty.
    counted: Tensor


class Recipe:
    """A plan's shape, and the functions that pack its calls."""

    def __init__(self, group: Group, topk: int, style: Style) -> None:
        self._group, self._cap = group, style.cap
        tree = {"Ranks": not style.late, "Nodes": not style.late and group.nodes > 1}
        self.shape: Fields = {
            "TopK": topk,
            "Experts": style.experts,
            "ByExpert": True,
            "Align": style.align,
            "Tree": tree,
            "Capacity": style.cap > 0,
            "Cap": style.cap,
        }
        # Under exact sizing this only shows that the shape is usable.
        self.worst = group.measure({**self.shape, "Tokens": style.cap}, {"Stream": group.device.raw_stream()})
        self._home_bytes: dict[int, int] = {}

        plan = {"Shape": self.shape, "Dense": style.cap == 0}
        again = {"ZeroPadding": style.align > 1}
        first = {**again, "Route": style.cap > 0, "Weighted": True}
        fields = *_DISPATCH_FIELDS, *_ROUTING_FIELDS, *_SCALE_FIELDS
        self.pack_dispatch = group.prepare("dispatch", {**plan, "Dispatch": first}, *fields)
        self.pack_repeat = group.prepare("dispatch", {**plan, "Dispatch": again}, *_DISPATCH_FIELDS)
        weights = _spans("Combine.Weights" if style.late else "Combine.RowWeights")
        rest = "Combine.Weighted", "Shared.Addr"
        self.pack_combine = group.prepare("combine", plan, *_COMBINE_FIELDS, *weights, *rest)
        sides = _spans("Combine.WeightsIn", "Combine.WeightsOut")
        self.pack_add = group.prepare("combine", {**plan, "Combine": {"SumsWeights": True}}, *_COMBINE_FIELDS, *sides)

    def home_bytes(self, tokens: int) -> int:
        if self._cap:
            return self.worst.home_bytes
        room = tokens + -tokens % _TOKEN_UNIT
        if room not in self._home_bytes:
            queue = {"Stream": self._group.device.raw_stream()}
            self._home_bytes[room] = self._group.measure({**self.shape, "Tokens": room}, queue).home_bytes
        return self._home_bytes[room]

    def describe(self, plan: Plan) -> list[int]:
        """Returns the values of the plan's fields, after the stream."""
        size = (0, 0, 0, 0) if self._cap else plan.counted.tolist()
        return [plan.weights.shape[0], *size, *_words(plan.home, plan.away)]


class Flight:
    """One call. An asynchronous one takes the side stream on a GPU, and on the CPU defers its receive half."""

    def __init__(self, group: Group, detour: Detour | None) -> None:
        self._group, self._detour = group, detour
        self.stream = group.device.raw_stream() if detour is None else group.streams.raw_side
        self.split = detour is not None and group.where.type == "cpu"
        self._receive: Callable[[], None] | None = None

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self._detour is None:
            return self._group.device.empty(shape, dtype)
        return self._detour.empty(*shape, dtype=dtype)

    def run(self, block: bytes, *inputs: Tensor | None) -> None:
        if self._detour is not None:
            self._detour.uses(*inputs)
        serial = self._group.run(block)
        if self._detour is not None and self.split:
            self._receive = self._group.defer(serial, self.stream, self._detour.tensors)

    def finish(self) -> None:
        """Makes the outputs valid on the current stream."""
        if self._receive is not None:
            with self._group.turn:
                self._receive()
        if self._detour is not None and self._detour.done is not None:
            self._group.streams.wait(self._detour.done)


class Calls:
    """The calls of one group. Each is collective, also where it only refuses."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.placers: weakref.WeakValueDictionary[int, Placer] = weakref.WeakValueDictionary()
        self.shared = SharedBuffers(group)
        self.recipe: Callable[[int, Style], Recipe] = functools.lru_cache(_RECIPES)(functools.partial(Recipe, group))

    @contextlib.contextmanager
    def turn(self, kind: Kind) -> Iterator[None]:
        """Surrounds a call, and tells the other ranks if it fails on the way to the engine."""
        with self.group.turn:
            try:
                yield
            except Exception as error:
                self.group.refuse(kind, error)

    @contextlib.contextmanager
    def _flight(self, asynchronous: bool) -> Iterator[Flight]:
        with self.group.streams.detour(None, True, False) if asynchronous else contextlib.nullcontext() as detour:
            yield Flight(self.group, detour)

    def _dense(self, name: str, value: Tensor, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
        _checks.strided(name, value, self.group.where, dtype, *shape)
        return value.contiguous()

    def _rows(self, name: str, value: Tensor, count: int | None, dtypes: tuple[torch.dtype, ...] = _SUMMED) -> Tensor:
        value = self._dense(name, value, None, count, None)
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

    def dispatch(
        self,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor,
        placer: Tensor | None,
        layer: int,
        cast: int,
        style: Style,
        asynchronous: bool = False,
    ) -> tuple[tuple[Tensor, ...], Flight]:
        """Makes a plan. Returns the rows, the row after each expert's last, which is yet to be aligned, and the plan.

        With FP8 a placeholder comes first, and the rows and their scales last. `placer` holds a key of `placers`. Were
        it a number, each layer would be compiled apart. `layer` is -1 if the caller has named none.
        """
        with self.turn(Kind.DISPATCH):
            x, scales = self._tokens(x, scales, cast)
            tokens, hidden = x.shape
            ids = self._dense("ids", ids, int64, tokens, None)
            weights = self._dense("weights", weights, float32, *ids.shape)
            if 0 < style.cap < tokens:
                raise ShunterError(f"x has {tokens} tokens, but max_tokens is {style.cap}; raise it on all ranks")
            recipe, table = self.recipe(ids.shape[1], style), 0
            if placer is not None:
                seats = self.placers[int(placer)]
                ids, table = seats.place(ids), seats.number
            # The caller may reuse its weights before the combine.
            kept = weights.unsqueeze(2).clone() if style.late else weights.new_empty(*ids.shape, 0)
            with self._flight(asynchronous) as flight:
                home = flight.empty(recipe.home_bytes(tokens), dtype=torch.uint8)
                if style.cap:
                    size, counted = recipe.worst, flight.empty(0, dtype=int64)
                else:
                    shape = {**recipe.shape, "Tokens": tokens, "Placer": table}
                    size = self.group.count(shape, home, {"IDs": ids}, {"Stream": flight.stream})
                    counted = torch.tensor((size.rows, size.arrivals, size.relayed, size.most_tokens), device="cpu")
                away = flight.empty(size.away_bytes, dtype=torch.uint8)
                plan = Plan(kept, flight.empty(size.rows, dtype=float32), home, away, counted)
                ends = flight.empty(self.group.local_experts(style.experts), dtype=int32)
                if scales is None and not cast:
                    rows = flight.empty(size.rows, hidden, dtype=x.dtype)
                    outputs, scaling = (rows, ends, *plan), [0] * len(_SCALE_FIELDS)
                else:
                    placeholder, rows, arrived = quantized_outputs(flight.empty, size.rows, x, scales, cast)
                    outputs = placeholder, ends, *plan, rows, arrived
                    given = (0, 0) if scales is None else (scales.shape[1], element_of(scales.dtype))
                    scaling = [cast, *given, *_words(scales, arrived)]
                routing = *_words(ids, weights, plan.row_weights, ends), table, layer >= 0, layer
                words = *_row_words(x, rows), *routing, *scaling
                block = recipe.pack_dispatch(flight.stream, *recipe.describe(plan), flight.split, *words)
                flight.run(block, x, scales, ids, weights)
            return outputs, flight

    def repeat(self, x: Tensor, plan: Plan, style: Style, asynchronous: bool = False) -> tuple[Tensor, Flight]:
        """Sends other rows the way that a plan's first went."""
        with self.turn(Kind.DISPATCH):
            recipe = self.recipe(plan.weights.shape[1], style)
            x = self._rows("the gradient", x, plan.weights.shape[0])
            with self._flight(asynchronous) as flight:
                rows = flight.empty(plan.row_weights.shape[0], x.shape[1], dtype=x.dtype)
                block = recipe.pack_repeat(flight.stream, *recipe.describe(plan), flight.split, *_row_words(x, rows))
                flight.run(block, x, plan.home, plan.away)
            return rows, flight

    def combine(
        self, rows: Tensor, plan: Plan, weighted: bool, style: Style, asynchronous: bool = False
    ) -> tuple[Tensor, Flight]:
        """Returns each token's sum."""
        with self.turn(Kind.COMBINE):
            tokens, topk, _ = plan.weights.shape
            recipe = self.recipe(topk, style)
            rows = self._rows("the experts' rows", rows, plan.row_weights.shape[0])
            weights = (plan.weights if style.late else plan.row_weights).contiguous() if weighted else None
            shared = self.shared.holding(rows) if style.late else 0
            with self._flight(asynchronous) as flight:
                y = flight.empty(tokens, rows.shape[1], dtype=rows.dtype)
                words = y.shape[1], element_of(y.dtype), *_words(rows, y, weights), weighted, shared
                block = recipe.pack_combine(flight.stream, *recipe.describe(plan), flight.split, *words)
                flight.run(block, rows, weights, plan.home, plan.away)
            return y, flight

    def add(
        self, rows: Tensor, values: Tensor, plan: Plan, style: Style, asynchronous: bool = False
    ) -> tuple[tuple[Tensor, Tensor], Flight]:
        """Returns each token's plain sum, and for each of its choices the value that came with that row."""
        with self.turn(Kind.COMBINE):
            tokens, topk, _ = plan.weights.shape
            recipe = self.recipe(topk, style)
            rows = self._rows("the rows' gradient", rows, plan.row_weights.shape[0])
            values = self._dense("the weights' gradient", values, float32, rows.shape[0])
            with self._flight(asynchronous) as flight:
                y = flight.empty(tokens, rows.shape[1], dtype=rows.dtype)
                sides = flight.empty(tokens, topk, dtype=float32)
                words = y.shape[1], element_of(y.dtype), *_words(rows, y, values, sides)
                block = recipe.pack_add(flight.stream, *recipe.describe(plan), flight.split, *words)
                flight.run(block, rows, values, plan.home, plan.away)
            return (y, sides), flight


def _row_words(x: Tensor, rows: Tensor) -> tuple[int, ...]:
    """Returns the values of a dispatch's fields after Split."""
    return x.shape[1] * x.element_size(), element_of(x.dtype), *_words(x, rows)


def quantized_outputs(
    empty: Callable[..., Tensor], rows: int, x: Tensor, scales: Tensor | None, cast: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a placeholder, and room for that many rows of FP8 and for their scales.

    Rows that came as FP8 have no gradient. Their placeholder is narrow, as it only takes the weights' gradient home.
    """
    hidden = x.shape[1]
    placeholder = x.new_zeros(1, 1, dtype=bfloat16).expand(rows, hidden if cast else 1)
    if scales is not None:
        return placeholder, empty(rows, hidden, dtype=x.dtype), empty(rows, scales.shape[1], dtype=scales.dtype)
    blocks = -(-hidden // SCALE_BLOCK)
    words, dtype = (-(-blocks // 4), int32) if cast == Cast.UE8M0 else (blocks, float32)
    return placeholder, empty(rows, hidden, dtype=torch.float8_e4m3fn), empty(rows, words, dtype=dtype)
