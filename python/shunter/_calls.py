"""The engine calls behind the native API, on plain tensors. Nothing here knows of autograd or of the compiler."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float32, int32, int64

from shunter import _checks
from shunter._errors import ShunterError
from shunter._group import Fields, Group, Kind
from shunter._placement import Placer
from shunter._shared import SharedBuffers
from shunter._streams import Detour


def _spans(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}.{part}" for name in names for part in ("Addr", "Bytes"))


def _words(*tensors: Tensor | None) -> list[int]:
    """Returns the values of the fields that _spans names."""
    return [word for tensor in tensors for word in ((0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes))]


_PLAN_FIELDS = (
    *("Queue.Stream", "Shape.Tokens", "Size.Rows", "Size.Arrivals", "Size.Relayed", "Size.MostTokens"),
    *_spans("Home", "Away"),
)
_DISPATCH_FIELDS = (*_PLAN_FIELDS, "Dispatch.Split", "Dispatch.RowBytes", *_spans("Dispatch.In", "Dispatch.Out"))
_ROUTING_FIELDS = _spans("Dispatch.Routing.IDs", "Dispatch.Weights", "Dispatch.OutWeights", "Dispatch.ExpertEnds")
_COMBINE_FIELDS = (*_PLAN_FIELDS, "Combine.Split", "Combine.Hidden", *_spans("Combine.In", "Combine.Out"))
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

    # These have a value for each token and choice, and for each row that arrived.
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
        self.pack_dispatch = group.prepare("dispatch", {**plan, "Dispatch": first}, *_DISPATCH_FIELDS, *_ROUTING_FIELDS)
        self.pack_repeat = group.prepare("dispatch", {**plan, "Dispatch": again}, *_DISPATCH_FIELDS)
        weights = _spans("Combine.Weights" if style.late else "Combine.RowWeights")
        self.pack_combine = group.prepare("combine", plan, *_COMBINE_FIELDS, *weights, "Shared.Addr")
        sides = _spans("Combine.InSide", "Combine.OutSide")
        self.pack_add = group.prepare("combine", {**plan, "Combine": {"Sided": True}}, *_COMBINE_FIELDS, *sides)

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

    def run(self, block: bytes, *inputs: Tensor) -> None:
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
        self.placers: list[Placer] = []
        self.shared = SharedBuffers(group)
        self._recipes: dict[tuple[int, Style], Recipe] = {}

    def recipe(self, topk: int, style: Style) -> Recipe:
        if (topk, style) not in self._recipes:
            self._recipes[topk, style] = Recipe(self.group, topk, style)
        return self._recipes[topk, style]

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

    def _dense(self, name: str, value: Tensor, dtype: torch.dtype, *shape: int | None) -> Tensor:
        _checks.strided(name, value, self.group.where, dtype, *shape)
        return value.contiguous()

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, placer: Tensor | None, style: Style, asynchronous: bool = False
    ) -> tuple[Tensor, Tensor, Plan, Flight]:
        """Makes a plan. Returns the rows, and the row after each expert's last, which is yet to be aligned.

        `placer` holds an index into `placers`. Were it a number, each layer would be compiled apart.
        """
        with self.turn(Kind.DISPATCH):
            x = self._dense("x", x, bfloat16, None, None)
            tokens, hidden = x.shape
            ids = self._dense("ids", ids, int64, tokens, None)
            weights = self._dense("weights", weights, float32, *ids.shape)
            if 0 < style.cap < tokens:
                raise ShunterError(f"x has {tokens} tokens, but max_tokens is {style.cap}; raise it on all ranks")
            recipe = self.recipe(ids.shape[1], style)
            if placer is not None:
                ids = self.placers[int(placer)].place(ids)
            with self._flight(asynchronous) as flight:
                home = flight.empty(recipe.home_bytes(tokens), dtype=torch.uint8)
                if style.cap:
                    size, counted = recipe.worst, flight.empty(0, dtype=int64)
                else:
                    shape = {**recipe.shape, "Tokens": tokens}
                    size = self.group.count(shape, home, {"IDs": ids}, {"Stream": flight.stream})
                    counted = torch.tensor((size.rows, size.arrivals, size.relayed, size.most_tokens), device="cpu")
                away = flight.empty(size.away_bytes, dtype=torch.uint8)
                plan = Plan(weights, flight.empty(size.rows, dtype=float32), home, away, counted)
                rows = flight.empty(size.rows, hidden, dtype=bfloat16)
                ends = flight.empty(self.group.local_experts(style.experts), dtype=int32)
                words = _words(x, rows, ids, weights, plan.row_weights, ends)
                block = recipe.pack_dispatch(flight.stream, *recipe.describe(plan), flight.split, 2 * hidden, *words)
                flight.run(block, x, ids, weights)
            return rows, ends, plan, flight

    def repeat(self, x: Tensor, plan: Plan, style: Style) -> Tensor:
        """Sends other rows the way that a plan's first went."""
        with self.turn(Kind.DISPATCH), self._flight(False) as flight:
            recipe = self.recipe(plan.weights.shape[1], style)
            x = self._dense("the gradient", x, bfloat16, plan.weights.shape[0], None)
            rows = flight.empty(plan.row_weights.shape[0], x.shape[1], dtype=bfloat16)
            words = _words(x, rows)
            flight.run(recipe.pack_repeat(flight.stream, *recipe.describe(plan), False, 2 * x.shape[1], *words))
            return rows

    def combine(self, rows: Tensor, plan: Plan, style: Style, asynchronous: bool = False) -> tuple[Tensor, Flight]:
        """Returns each token's weighted sum."""
        with self.turn(Kind.COMBINE):
            tokens, topk = plan.weights.shape
            recipe = self.recipe(topk, style)
            rows = self._dense("the experts' rows", rows, bfloat16, plan.row_weights.shape[0], None)
            weights = plan.weights.contiguous() if style.late else plan.row_weights
            shared = self.shared.holding(rows) if style.late else 0
            with self._flight(asynchronous) as flight:
                y = flight.empty(tokens, rows.shape[1], dtype=bfloat16)
                words = *_words(rows, y, weights), shared
                block = recipe.pack_combine(flight.stream, *recipe.describe(plan), flight.split, y.shape[1], *words)
                flight.run(block, rows, weights, plan.home, plan.away)
            return y, flight

    def add(self, rows: Tensor, values: Tensor, plan: Plan, style: Style) -> tuple[Tensor, Tensor]:
        """Returns each token's plain sum, and for each of its choices the value that came with that row."""
        with self.turn(Kind.COMBINE), self._flight(False) as flight:
            tokens, topk = plan.weights.shape
            recipe = self.recipe(topk, style)
            rows = self._dense("the rows' gradient", rows, bfloat16, plan.row_weights.shape[0], None)
            values = self._dense("the weights' gradient", values, float32, rows.shape[0])
            y, sides = flight.empty(tokens, rows.shape[1], dtype=bfloat16), flight.empty(tokens, topk, dtype=float32)
            words = _words(rows, y, values, sides)
            flight.run(recipe.pack_add(flight.stream, *recipe.describe(plan), False, y.shape[1], *words))
            return y, sides
