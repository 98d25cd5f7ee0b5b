"""The native API. The compiler traces the code in this module, down to the operators."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shunter import _checks, _group, _ops, _overlap
from shunter._abi import DEFAULT_GPU_HEAP, Cast, Kind
from shunter._calls import Calls, Options, Saved
from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._overlap import Pending
from shunter._placement import Placement
from shunter._rendezvous import gather_through, process_group
from shunter._routed import Routed, Settings, routed_from
from shunter._seating import Seating

_CASTS = {"fp8": int(Cast.PLAIN), "fp8_pow2": int(Cast.POWER_OF_TWO), "fp8_ue8m0": int(Cast.UE8M0)}


class ExpertGroup:
    """This rank's part of an expert-parallel group. One serves all the layers of a model.

    `experts` is the number of experts in a layer, over all ranks. The ranks find each other through the process group
    `group`, which is the world by default, and is not used afterwards.

    The constructor and the calls that move rows are collective: all ranks make them, in the same order. In a `with`
    statement, the group closes at the end.
    """

    def __init__(self, experts: int, group: dist.ProcessGroup | None = None) -> None:
        group = process_group(group)
        all_gather = gather_through(group)
        # A process that takes a lost rank's place has nobody to gather from.
        self._experts = (
            _checks.count("experts", experts, 1) if _group.invited() else _agree_on_experts(experts, all_gather)
        )
        self._group = _group.join(group.rank(), group.size(), all_gather, DEFAULT_GPU_HEAP)
        self._calls, self._local_experts = Calls(self._group), self._group.local_experts(self._experts)
        self._name, self._one_node = _ops.register(self._calls), self._group.nodes == 1

    @property
    def rank(self) -> int:
        """This rank's number in the group, from 0."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks, including any that are lost."""
        return self._group.size

    @property
    def device(self) -> torch.device:
        """The device of all tensors: the GPU that was current when the group was made, or else the CPU."""
        return self._group.where

    @property
    def local_experts(self) -> range:
        """The ids of this rank's experts, unless a dispatch is given a seating."""
        return self._local_experts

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
        scales: Tensor | None = None,
        cast: str | None = None,
        layer: int | None = None,
        topk: int | None = None,
        max_rows: int | None = None,
    ) -> Routed:
        """Sends each token to its experts. It is differentiable in `x` and `weights`.

        `x` is [tokens, hidden] of BF16, FP16 or FP32, and travels in that type. `ids` and `weights` are
        [tokens, top-k], and the id -1 is no expert. With a `seating`, this rank's seats take the place of its experts.

        `ids` may instead be a routing map: bool [tokens, experts], with `weights` of the same shape. `topk` must then
        give the most experts that a token has.

        `max_tokens` bounds the tokens of every rank. The host then waits for nothing and shapes are fixed, as a CUDA
        graph needs: `rows` has room for the worst case, and is undefined from `ends[-1]` on. `align` pads each expert's
        rows with zeros to a multiple of it. `shared` says that the experts will write into a `shared_buffer`.

        `max_rows` needs `max_tokens`, and gives `rows` that size in place of the worst case. Rows beyond it are
        dropped, and add nothing to a combine or to a gradient. The result's `overflow` says whether any were.

        `x` may be FP8 if it comes with `scales`, which are float32 or int32 [tokens, any]. Or else `cast` turns BF16
        into FP8 on the way, with a scale for every 128 values: "fp8", "fp8_pow2" or "fp8_ue8m0".

        `layer` is the number under which traces have the dispatch's loads, for `shunter place` and `shunter report`.
        """
        ids, weights = self._routing(x, ids, weights, topk)
        placer, settings = self._settings(seating, max_tokens, align, shared, max_rows)
        layer = -1 if layer is None else self._layer(layer)
        if scales is None and cast is None:
            return routed_from(_ops.dispatch(x, ids, weights, placer, layer, *settings), settings, 0)
        number = self._cast(x, scales, cast)
        return routed_from(
            _ops.dispatch_fp8(x, scales, ids, weights, placer, layer, number, *settings), settings, number
        )

    def combine(self, rows: Tensor, routed: Routed, *, weighted: bool = True) -> Tensor:
        """Returns the weighted sum of each token's rows, as [tokens, width] in their type. It is differentiable.

        `rows` has the experts' outputs: BF16, FP16 or FP32, with a row of any width for each of `routed.rows`. Experts
        that have applied `routed.weights` themselves ask for the plain sum, with `weighted=False`.
        """
        self._check_combine(rows, routed)
        y: Tensor = _ops.combine(rows, *routed._saved, bool(weighted), *routed._settings)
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
        scales: Tensor | None = None,
        cast: str | None = None,
        layer: int | None = None,
        topk: int | None = None,
        max_rows: int | None = None,
    ) -> Pending[Routed]:
        """Starts a `dispatch`, so that other work can run until you wait for it. The backward pass overlaps too.

        The arguments must stay unchanged until the wait.
        """
        if torch.compiler.is_compiling():
            options: dict[str, Any] = {"max_tokens": max_tokens, "align": align, "shared": shared, "layer": layer}
            options.update(topk=topk, max_rows=max_rows)
            routed = self.dispatch(x, ids, weights, seating=seating, scales=scales, cast=cast, **options)
            return Pending(lambda: routed)
        ids, weights = self._routing(x, ids, weights, topk)
        placer, settings = self._settings(seating, max_tokens, align, shared, max_rows)
        number, chosen = self._cast(x, scales, cast), Options(*settings[1:])
        layer = -1 if layer is None else self._layer(layer)
        wait = _overlap.start_dispatch(self._calls, self._name, chosen, x, scales, ids, weights, placer, layer, number)
        return Pending(lambda: routed_from(wait(), settings, number))

    def start_combine(self, rows: Tensor, routed: Routed, *, weighted: bool = True) -> Pending[Tensor]:
        """Starts a `combine`, so that other work can run until you wait for it. Leave `rows` unchanged until then."""
        if torch.compiler.is_compiling():
            y = self.combine(rows, routed, weighted=weighted)
            return Pending(lambda: y)
        self._check_combine(rows, routed)
        options, saved = Options(*routed._settings[1:]), Saved(*routed._saved)
        return Pending(_overlap.start_combine(self._calls, self._name, options, rows, saved, bool(weighted)))

    def shared_buffer(self, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Returns a tensor [rows, width] for the experts' outputs, which the other ranks of the node can read.

        After a dispatch with `shared=True`, pass its first rows to the combine, which then does not copy them. This
        call is collective, and the tensor lasts as long as the group.
        """
        try:
            if not isinstance(dtype, torch.dtype):
                raise ShunterError(f"dtype must be a torch.dtype, not {dtype!r}")
            size = dtype.itemsize * _checks.count("rows", rows, 1) * _checks.count("width", width, 1)
        except ShunterError as error:
            self._calls.shared.refuse(error)
        return self._calls.shared.make(size).view(dtype).view(rows, width)

    def seat(self, placement: Placement, seats: int | None = None) -> Seating:
        """Puts a placement table in force, for the dispatches of one layer or of several. It is collective.

        `seats` is the number of experts for which each rank has room. The default is the most that the table gives
        any rank. No weights move, so each rank loads the seating's `local_experts` itself.
        """
        return Seating(self._calls, self._name, self._experts, placement, seats)

    def check(self) -> None:
        """Raises the failure of a call that has ended on the GPU. It does not wait, and is not collective."""
        self._group.check()

    def recover(self, survivors: Iterable[int] | None = None) -> list[int]:
        """Makes the group work again, with all ranks that come or just those named, and returns the lost ones.

        It is collective among those that go on. Earlier results of a dispatch can no longer be combined.
        """
        try:
            return self._group.recover(survivors)
        finally:
            # A recovery may finish a swap or a sum of gradients even if it then fails.
            for placer in list(self._calls.placers.values()):
                with contextlib.suppress(ShunterError):
                    placer.catch_up()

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
        """Releases the group, as garbage collection or the end of the process does. It is not collective."""
        if self._calls.shared.in_use():
            raise ShunterError("a tensor still lies in a shared buffer, which closing would free; delete it first")
        self._group.close()

    def __enter__(self) -> "ExpertGroup":
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes the group. If a tensor still lies in a shared buffer, that happens once both are collected."""
        if not self._calls.shared.in_use():
            self._group.close()

    def _routing(self, x: Any, ids: Any, weights: Any, topk: Any) -> tuple[Tensor, Tensor]:
        """Checks what the operator's schema would reject on this rank alone, and returns its ids and weights."""
        if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
            found = ", ".join(type(value).__name__ for value in (x, ids, weights))
            self._group.refuse(Kind.DISPATCH, ShunterError(f"x, ids and weights must be tensors, not {found}"))
        weights = weights.float() if weights.is_floating_point() else weights
        try:
            if (ids.dtype == torch.bool) == (topk is None):
                raise ShunterError(
                    "give either a routing map of bool together with topk, or ids as integers without it"
                )
            if topk is None:
                return _checks.expert_ids(ids), weights
            topk = _checks.count("topk", topk, 1)
            shape = _checks.strided("the routing map", ids, self.device, None, None, self._experts)
            _checks.strided("the weights of a routing map", weights, self.device, None, *shape)
        except ShunterError as error:
            self._group.refuse(Kind.DISPATCH, error)
        ids = _ops.read_map(ids, topk, self._name)
        return ids, weights.gather(1, ids.clamp(0, self._experts - 1))

    def _settings(
        self, seating: Any, max_tokens: Any, align: Any, shared: Any, max_rows: Any
    ) -> tuple[Tensor | None, Settings]:
        """Checks the options as _routing does the tensors, and returns the operator's placer and settings."""
        try:
            placer, experts = self._placer(seating)
            cap = 0 if max_tokens is None else _checks.count("max_tokens", max_tokens, 1)
            if max_rows is not None and max_tokens is None:
                raise ShunterError("max_rows needs max_tokens; without that, the rows are sized exactly")
            rows = -1 if max_rows is None else _checks.count("max_rows", max_rows, 0)
            # A token's rank can read the experts' rows in place only if it knows that they are all there.
            late = bool(shared) and self._one_node and max_rows is None
            return placer, (self._name, experts, cap, _checks.count("align", align, 1), late, rows)
        except ShunterError as error:
            self._group.refuse(Kind.DISPATCH, error)

    def _cast(self, x: Tensor, scales: Any, cast: Any) -> int:
        """Checks the arguments for FP8 as _routing does the others, and returns the engine's number for the cast."""
        if not (cast is None or (isinstance(cast, str) and cast in _CASTS)):
            problem = f"cast must be one of {', '.join(map(repr, _CASTS))}, not {cast!r}"
        elif not (scales is None or isinstance(scales, Tensor)):
            problem = f"scales must be a tensor, not {type(scales).__name__}"
        elif scales is not None and torch.is_grad_enabled() and (x.requires_grad or scales.requires_grad):
            problem = 'rows that come with scales have no gradient; detach them, or give BF16 with cast="fp8"'
        else:
            return 0 if cast is None else _CASTS[cast]
        self._group.refuse(Kind.DISPATCH, ShunterError(problem))

    def _layer(self, layer: Any) -> int:
        try:
            return _checks.count("layer", layer, 0)
        except ShunterError as error:
            self._group.refuse(Kind.DISPATCH, error)

    def _placer(self, seating: Any) -> tuple[Tensor | None, int]:
        """Returns the index of a seating's placer, and the number of experts that the engine sees."""
        if seating is None:
            return None, self._experts
        if not (isinstance(seating, Seating) and seating._name == self._name):
            raise ShunterError("seating must be a Seating that this group has made")
        return seating._index, seating._all_seats

    def _check_combine(self, rows: Any, routed: Any) -> None:
        if not (isinstance(rows, Tensor) and isinstance(routed, Routed)):
            found = f"{type(rows).__name__} and {type(routed).__name__}"
            self._group.refuse(Kind.COMBINE, ShunterError(f"it takes a tensor and a dispatch's result, not {found}"))
        if routed._settings[0] != self._name:
            self._group.refuse(Kind.COMBINE, ShunterError("its rows were dispatched by another group"))


def _agree_on_experts(experts: Any, all_gather: _group.AllGather) -> int:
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
