"""Placement tables, and the kernel that turns experts' ids into seats. See docs/placement.md.

A seat is room for one expert's weights. Every rank has `seats_per_rank` seats, and seat i of rank r has the number
r * seats_per_rank + i. A dispatch treats the seats as its experts: it gets `Placer.place(ids)` as its ids, and
`Placer.seats` as its number of experts.
"""

import base64
import contextlib
import json
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shunter import _checks, _library
from shunter._abi import Arguments, Operation
from shunter._errors import ShunterError, reason_of
from shunter._group import Group, expert_ranges, host_text

_VERSION = 1
# These are the numbers of each group's placers that have been collected. Freeing memory may wait for the whole GPU,
# which a collector must not, so that is left to the group's next change of a table.
_dropped: weakref.WeakKeyDictionary[Group, list[int]] = weakref.WeakKeyDictionary()


def _lists(name: str, lists: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(lists, Iterable):
        raise ShunterError(f"{name} must have a sequence for each rank, not {lists!r}")
    return tuple(_checks.integers(f"{name}[{rank}]", values) for rank, values in enumerate(lists))


def _path(path: str | os.PathLike[str]) -> str:
    return base64.b64encode(os.fsencode(path)).decode()


@dataclass(frozen=True, init=False)
class Placement:
    """A table that puts each expert on one or more ranks. It is checked when it is made.

    `ranks` lists the experts of each rank, in the order of its seats. A seat is room for one expert's weights. `shares`
    has the same shape as `ranks`, and the copies of an expert get its tokens in proportion to their shares. Without
    `shares`, all copies get equally many.
    """

    experts: int
    ranks: tuple[tuple[int, ...], ...]
    shares: tuple[tuple[int, ...], ...] | None

    def __init__(
        self, experts: int, ranks: Sequence[Sequence[int]], shares: Sequence[Sequence[int]] | None = None
    ) -> None:
        object.__setattr__(self, "experts", _checks.count("experts", experts, 1))
        object.__setattr__(self, "ranks", _lists("ranks", ranks))
        object.__setattr__(self, "shares", None if shares is None else _lists("shares", shares))
        _library.control("table", Table={"Text": self._text()})

    @classmethod
    def default(cls, experts: int, ranks: int) -> "Placement":
        """Returns the placement of a dispatch without a table, which deals out the experts in order."""
        experts, ranks = _checks.count("experts", experts, 1), _checks.count("ranks", ranks, 1)
        return cls(experts, expert_ranges(experts, ranks))

    @classmethod
    def plan(
        cls, counts: Sequence[int] | torch.Tensor, ranks: int, replicas: int = 0, nodes: Sequence[int] | None = None
    ) -> "Placement":
        """Returns a table that evens out the load, given each expert's count and the number of extra copies in all.

        `nodes`, the node of each rank, spreads an expert's copies over the nodes. The same arguments give the same
        table on every machine. A rank gets at most ceil((experts + replicas) / ranks) experts.
        """
        request = {
            "Counts": _checks.integers("counts", counts),
            "Ranks": _checks.count("ranks", ranks, 1),
            "Replicas": _checks.count("replicas", replicas, 0),
            "Nodes": None if nodes is None else _checks.integers("nodes", nodes),
        }
        return cls._ask({"Plan": request})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Placement":
        """Reads a file that has one table. For a file of several layers, use `shunter.eplb.load_placements`."""
        return cls._ask({"From": _path(path)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the table to a file. If that fails, any old file stays as it was."""
        _library.control("table", Table={"Text": self._text(), "To": _path(path)})

    @property
    def seats_per_rank(self) -> int:
        """The most experts that a rank holds."""
        return max(map(len, self.ranks))

    @classmethod
    def _ask(cls, request: dict[str, Any]) -> "Placement":
        return cls._parse(_library.control("table", Table=request)["Table"])

    @classmethod
    def _parse(cls, text: str) -> "Placement":
        table = json.loads(text)
        return cls(table["experts"], table["ranks"], table.get("shares"))

    def _text(self) -> str:
        return json.dumps({"version": _VERSION, "experts": self.experts, "ranks": self.ranks, "shares": self.shares})


class Placer:
    """A table at a fixed address on the group's device. A group can have many, such as one per layer.

    Making one is collective. `seats_per_rank` leaves room for later tables; 0 is just enough for this one. The table
    lasts as long as the Placer, or as the group if a graph has captured it.

    `swap` and `step` are commits of the engine, which take effect on all survivors or on none. What the caller has
    staged is applied with them, at once or by the `catch_up` that follows a recovery.
    """

    def __init__(self, group: Group, placement: Placement, seats_per_rank: int = 0) -> None:
        self._group = group
        # The number is the same on all ranks.
        self.number = self._install(0, placement, seats_per_rank)
        self.placement, self._outdated = placement, False
        self.seats_per_rank = operator.index(seats_per_rank) or placement.seats_per_rank
        self.seats = self.seats_per_rank * group.size
        # These follow the engine's Progress.
        self.steps, self._applied, self.completed = 0, 0, False
        self._staged: Callable[[], None] | None = None
        # A swap has left the seats of these experts zero, and has yet to tell its caller.
        self.unfilled: list[int] = []
        # This is the table of the commit in progress or in doubt, or None for a step.
        self._next: Placement | None = None
        self._finalizer = weakref.finalize(self, _dropped.setdefault(group, []).append, self.number)

    @staticmethod
    def unclaimed(group: Group) -> Placement | None:
        """Returns the table of a placer that a recovery has made for a call which failed. Repeating it claims that."""
        text = _library.control("placer", Number=group.number).get("Table")
        return Placement._parse(text) if text else None

    def stage(self, apply: Callable[[], None]) -> None:
        """Sets a function for the next commit to call. It must not fail, and is called again if it is interrupted."""
        self._staged = apply

    def swap(self, placement: Placement) -> None:
        """Waits for the device, and replaces the table for later calls and replays of graphs. It is collective.

        If any rank's table does not fit, or the ranks' tables differ, all raise RefusedError and keep the old one.
        """
        self._commit(placement, lambda: self._install(self.number, placement, 0))

    def step(self) -> None:
        """Counts a step of training. It is collective."""
        step = Arguments(install_placer=self.number)
        self._commit(None, lambda: self._group.call_and_wait(Operation.COUNT_STEP, step))

    def _commit(self, placement: Placement | None, call: Callable[[], object]) -> None:
        with self._group.lock:
            self._next = placement
            try:
                call()
                self._apply()
            except BaseException:
                # An interrupt may have come after the engine's commit. A closed group has nothing to tell.
                with contextlib.suppress(ShunterError):
                    self.catch_up()
                raise

    def _apply(self) -> None:
        if self._staged is not None:
            self._staged()
        placement, steps = self._next or self.placement, self.steps + (self._next is None)
        self.placement, self.steps, self._applied, self.completed = placement, steps, self._applied + 1, False
        self._staged = None

    def catch_up(self) -> None:
        """Applies or drops what is staged, as the engine has, and takes note of the commits that this rank missed."""
        with self._group.lock:
            state = _library.control("placer", Number=self._group.number, Placer=self.number)
            table, progress = Placement._parse(state["Table"]), state["Progress"]
            if progress["Applied"] > self._applied:
                self._apply()
            elif not progress["InDoubt"]:
                self._staged = None
            rank = self._group.rank
            held, wanted = self.placement.ranks[rank], table.ranks[rank]
            others = {expert for other, experts in enumerate(table.ranks) if other != rank for expert in experts}
            untrained = progress["Steps"] != self.steps and not others.isdisjoint(wanted)
            self._outdated = self._outdated or held[: len(wanted)] != wanted or untrained
            self.placement, self.steps, self.completed = table, progress["Steps"], progress["Completed"]

    def check(self) -> None:
        """Raises an error if this rank's seats do not hold what the other ranks take them to."""
        if self._outdated:
            raise ShunterError(
                "it missed a swap or a step that changed its experts; make the seating anew on all ranks, and load them"
            )

    def place(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the seat of each id of a contiguous int64 tensor [tokens, top-k], on the current stream.

        It is not collective, and a graph can capture it. -1 stays, and an id out of range gives a seat out of range.
        """
        self.check()
        if self.unfilled:
            raise ShunterError(f"a recovery finished a swap that lacked the experts {self.unfilled}; repeat that swap")
        group = self._group
        tokens, top_k = _checks.tensor("ids", ids, group.where, torch.int64, None, None)
        seats = torch.empty_like(ids)
        if group.device.is_capturing():
            self._finalizer.detach()  # Nothing tells when the graph has gone.
        call = Arguments()
        call.operation, call.group, call.queue_stream = Operation.PLACE, group.number, group.device.raw_stream()
        call.placing_placer, call.placing_tokens, call.placing_top_k = self.number, tokens, top_k
        call.placing_ids, call.placing_out = ids, seats
        _library.call(call)
        return seats

    def _install(self, number: int, placement: Placement, seats_per_rank: int) -> int:
        group, text, reason = self._group, "", ""
        # A rank that cannot make the call still takes part, to tell the others.
        try:
            if not isinstance(placement, Placement):
                raise ShunterError(f"it must be a Placement, not {type(placement).__name__}")
            if group.device.is_capturing():
                raise ShunterError("a graph cannot capture a change of table")
            seats_per_rank, text = _checks.count("seats_per_rank", seats_per_rank, 0), placement._text()
            group.device.synchronize()
            dropped = _dropped.get(group, [])
            while dropped:
                group.call(Operation.FREE_PLACER, Arguments(placing_placer=dropped.pop()))
        except ShunterError as error:
            seats_per_rank, reason = 0, reason_of(error)
        table, why = host_text(text), host_text(reason)
        call = Arguments(install_placer=number, install_table=table, install_seats_per_rank=seats_per_rank, reason=why)
        with group.lock:
            return group.call_and_wait(Operation.INSTALL, call)
