"""The native API. The compiler traces what is here, down to the operators."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shunter import _checks, _group, _ops
from shunter._calls import Calls, Plan, Style
from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._group import Kind
from shunter._meeting import gather_through, process_group
from shunter._placement import Placement
from shunter._seating import Seating

T = TypeVar("T")

# These are the name of a group, and the fields of a Style.
_Terms = tuple[str, int, int, int, bool]
_HEAP = 1 << 30


@dataclass(frozen=True, eq=False)
class Routed:
    """What a dispatch brought to this rank. It serves any number of combines.

    `rows` is BF16 [rows, hidden], ordered by local expert, source rank and token. `ends` is int32 [local experts], and
    has the row after each expert's last, as `offs` of `torch.nn.functional.grouped_mm` wants it.
    """

    rows: Tensor
    ends: Tensor
    _plan: tuple[Tensor, ...] = field(repr=False)
    _terms: _Terms = field(repr=False)


class Pending(Generic[T]):
    """A call that has been started."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Returns the call's result. On a GPU it is the current stream that waits, not the host."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class ExpertGroup:
    """This rank's part of an expert-parallel group. One serves all the layers of a model.

    The constructor and the calls that move rows are collective: all ranks make them, in the same order. The ranks meet
    through `group`, by default the world, which is not used afterwards.
    """

    def __init__(self, experts: int, group: dist.ProcessGroup | None = None) -> None:
        group = process_group(group)
        all_gather = gather_through(group)
        # A process that takes a lost rank's place has nobody to gather from.
        self._experts = _checks.count("experts", experts, 1) if _group.invited() else _agree(experts, all_gather)
        self._group = _group.join(group.rank(), group.size(), all_gather, _HEAP)
        self._calls = Calls(self._group)
        self._name, self._one_node = _ops.register(self._calls), self._group.nodes == 1

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def device(self) -> torch.device:
        """Is where all tensors must be: the GPU that was current when the group was made, or else the CPU."""
        return self._group.where

    @property
    def local_experts(self) -> range:
        """Has the ids of this rank's experts, unless a dispatch is given a seating."""
        return range(self.rank * self._experts // self.size, (self.rank + 1) * self._experts // self.size)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        seating: Seating | None = None,
        max_tokens: int | None = None,
        align: int = 1,
        shared: bool = False,
    ) -> Routed:
        """Sends each token to its experts. It is differentiable in `x` and `weights`.

        `x` is BF16 [tokens, hidden]. `ids` and `weights` are [tokens, top-k], and the id -1 is no expert. With a
        `seating`, this rank's seats take the place of its experts.

        `max_tokens` bounds the tokens of every rank. The host then waits for nothing and shapes are fixed, as a CUDA
        graph needs: `rows` has room for the worst case, and is undefined from `ends[-1]` on. `align` pads each expert's
        rows with zeros to a multiple of it. `shared` says that the experts will write into a `shared_buffer`.
        """
        ids, weights, placer, terms = self._prepare(x, ids, weights, seating, max_tokens, align, shared)
        return _routed(_ops.dispatch(x, ids, weights, placer, *terms), weights, terms)

    def combine(self, rows: Tensor, routed: Routed) -> Tensor:
        """Returns the weighted sum of each token's rows, as BF16 [tokens, width]. It is differentiable.

        `rows` has the experts' outputs: BF16, with a row of any width for each of `routed.rows`.
        """
        self._admit(rows, routed)
        y: Tensor = _ops.combine(rows, *routed._plan, *routed._terms)
        return y

    def start_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        seating: Seating | None = None,
        max_tokens: int | None = None,
        align: int = 1,
        shared: bool = False,
    ) -> Pending[Routed]:
        """Is `dispatch`, but lets other work overlap with it. The arguments must stay unchanged until the wait."""
        if torch.compiler.is_compiling():
            routed = self.dispatch(x, ids, weights, seating=seating, max_tokens=max_tokens, align=align, shared=shared)
            return Pending(lambda: routed)
        ids, weights, placer, terms = self._prepare(x, ids, weights, seating, max_tokens, align, shared)
        with torch.no_grad():
            rows, ends, plan, flight = self._calls.dispatch(
                x, ids, weights, placer, Style(*terms[1:]), asynchronous=True
            )

        def finish(differentiable: bool) -> Routed:
            flight.finish()
            with torch.set_grad_enabled(differentiable):
                return _routed(
                    _ops.dispatched(x, ids, weights, placer, *terms, (rows, ends, *plan[1:])), weights, terms
                )

        return Pending(functools.partial(finish, torch.is_grad_enabled()))

    def start_combine(self, rows: Tensor, routed: Routed) -> Pending[Tensor]:
        """Is to `combine` what `start_dispatch` is to `dispatch`."""
        if torch.compiler.is_compiling():
            y = self.combine(rows, routed)
            return Pending(lambda: y)
        self._admit(rows, routed)
        with torch.no_grad():
            y, flight = self._calls.combine(rows, Plan(*routed._plan), Style(*routed._terms[1:]), asynchronous=True)

        def finish(differentiable: bool) -> Tensor:
            flight.finish()
            with torch.set_grad_enabled(differentiable):
                return _ops.combined(rows, *routed._plan, *routed._terms, (y,))

        return Pending(functools.partial(finish, torch.is_grad_enabled()))

    def shared_buffer(self, rows: int, width: int) -> Tensor:
        """Is collective, and returns BF16 [rows, width] for the experts' outputs. It lasts as long as the group.

        After a dispatch with `shared`, a combine of its leading rows reads them where they lie.
        """
        try:
            size = 2 * _checks.count("rows", rows, 1) * _checks.count("width", width, 1)
        except ShunterError as error:
            self._calls.shared.refuse(error)
        return self._calls.shared.make(size).view(torch.bfloat16).view(rows, width)

    def seat(self, placement: Placement, seats: int | None = None) -> Seating:
        """Is collective, and puts a placement table on the device, for the dispatches of one layer or of several.

        `seats` is the number of experts for which each rank has room, by default the most that the table gives one.
        """
        return Seating(self._calls, self._name, self._experts, placement, seats)

    def check(self) -> None:
        """Raises the failure of a call that has ended on the GPU. It does not wait, and is not collective."""
        self._group.call("check", {})

    def recover(self, survivors: Iterable[int] | None = None) -> list[int]:
        """Makes the group work again, with all ranks that come or just those named, and returns the lost ones.

        It is collective among those that go on. Earlier results of a dispatch can no longer be combined.
        """
        lost = self._group.recover(survivors)
        for placer in self._calls.placers:
            placer.catch_up()
        return lost

    def lost(self) -> list[int]:
        """Returns the ranks that the group goes on without."""
        return self._group.lost()

    def lacking(self, ids: Tensor, *, seating: Seating | None = None) -> Tensor:
        """Returns, for each token, whether a dispatch of `ids` would miss one of its experts. It is not collective."""
        placer, experts = self._placer(seating)
        ids = _checks.expert_ids(ids)
        if placer is not None:
            ids = self._calls.placers[int(placer)].place(ids.contiguous())
        return self._group.lacking(ids, experts)

    def invitation(self) -> str:
        """Returns the SHUNTER_INVITATION of a process that is to take a lost rank's place. Keep it secret."""
        return self._group.invitation()

    def close(self) -> None:
        """Releases the group, as collecting it or exiting does. It is not collective."""
        if self._calls.shared.in_use():
            raise ShunterError("a tensor still lies in a shared buffer, which closing would free; delete it first")
        self._group.close()

    def _prepare(
        self, x: Any, ids: Any, weights: Any, seating: Any, max_tokens: Any, align: Any, shared: Any
    ) -> tuple[Tensor, Tensor, Tensor | None, _Terms]:
        """Checks what the operator's schema would reject on this rank alone, and converts the routing's types."""
        if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
            found = ", ".join(type(value).__name__ for value in (x, ids, weights))
            self._group.refuse(Kind.DISPATCH, ShunterError(f"x, ids and weights must be tensors, not {found}"))
        try:
            placer, experts = self._placer(seating)
            cap = 0 if max_tokens is None else _checks.count("max_tokens", max_tokens, 1)
            terms = self._name, experts, cap, _checks.count("align", align, 1), bool(shared) and self._one_node
        except ShunterError as error:
            self._group.refuse(Kind.DISPATCH, error)
        ids = ids.long() if ids.dtype in (torch.int32, torch.int16) else ids
        return ids, weights.float() if weights.is_floating_point() else weights, placer, terms

    def _placer(self, seating: Any) -> tuple[Tensor | None, int]:
        """Returns the index of a seating's placer, and the number of experts that the engine sees."""
        if seating is None:
            return None, self._experts
        if not (isinstance(seating, Seating) and seating._name == self._name):
            raise ShunterError("seating must be a Seating that this group has made")
        return seating._index, seating._all_seats

    def _admit(self, rows: Any, routed: Any) -> None:
        if not (isinstance(rows, Tensor) and isinstance(routed, Routed)):
            found = f"{type(rows).__name__} and {type(routed).__name__}"
            self._group.refuse(Kind.COMBINE, ShunterError(f"it takes a tensor and a dispatch's result, not {found}"))
        if routed._terms[0] != self._name:
            self._group.refuse(Kind.COMBINE, ShunterError("its rows were dispatched by another group"))


def _routed(outputs: tuple[Tensor, ...], weights: Tensor, terms: _Terms) -> Routed:
    rows, ends, *tables = outputs
    align = terms[3]
    return Routed(
        rows, ends if align == 1 else (ends + (align - 1)) // align * align, (weights.detach(), *tables), terms
    )


def _agree(experts: Any, all_gather: _group.AllGather) -> int:
    try:
        mine: int | str = _checks.count("experts", experts, 1)
    except ShunterError as error:
        mine = reason_of(error)
    theirs = all_gather(mine)
    for rank, found in enumerate(theirs):
        if isinstance(found, str):
            raise RefusedError(f"rank {rank} cannot start: {found}", [rank], cause="refused")
        if found != theirs[0]:
            raise RefusedError(f"rank {rank} has {found} experts, but rank 0 has {theirs[0]}", [rank], cause="mismatch")
    return int(mine)
