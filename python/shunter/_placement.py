"""Placement tables, and the step that turns experts' ids into seats. See docs/placement.md.

Every rank has `seats_per_rank` seats, and seat i of rank r has the number r * seats_per_rank + i. A dispatch takes the
seats for its experts: it gets `Placer.place(ids)` as its ids, and `Placer.seats` as its number of experts.
"""

import array
import base64
import json
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shunter import _checks, _library
from shunter._errors import ShunterError, reason_of
from shunter._group import Group, _host_span

_VERSION = 1


def _lists(name: str, lists: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(lists, Iterable):
        raise ShunterError(f"{name} must have a sequence for each rank, not {lists!r}")
    return tuple(_checks.integers(f"{name}[{rank}]", values) for rank, values in enumerate(lists))


def _path(path: str | os.PathLike[str]) -> str:
    return base64.b64encode(os.fsencode(path)).decode()


@dataclass(frozen=True, init=False)
class Placement:
    """A table that puts each expert on one or more ranks. It is checked when it is made.

    `ranks` lists the experts of each rank, in the order of its seats. `shares` has the same shape, and an expert's
    copies get its tokens in proportion to them. None makes all equal.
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
        return cls(experts, [range(r * experts // ranks, (r + 1) * experts // ranks) for r in range(ranks)])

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
        """Reads a file that `save` or `shunter place` wrote."""
        return cls._ask({"From": _path(path)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole, or not at all."""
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

    Making one is collective. `seats_per_rank` leaves room for later tables; 0 is just enough for this one. It lasts
    until `close`, or as long as the group.
    """

    def __init__(self, group: Group, placement: Placement, seats_per_rank: int = 0) -> None:
        self._group = group
        self._number = self._install(0, placement, seats_per_rank)
        self.placement, self._outdated = placement, False
        self.seats_per_rank = operator.index(seats_per_rank) or placement.seats_per_rank
        self.seats = self.seats_per_rank * group.size
        varying = ("Tokens", "TopK", "IDs.Addr", "IDs.Bytes", "Out.Addr", "Out.Bytes")
        fields = (*(f"Placing.{name}" for name in varying), "Queue.Stream")
        self._place = group.prepare("place", {"Placing": {"Placer": self._number}}, *fields)

    def swap(self, placement: Placement) -> None:
        """Is collective, waits for the device, and replaces the table for later calls and replays of graphs.

        If any rank's table does not fit, or the ranks' tables differ, all raise RefusedError and keep the old one.
        """
        self._install(self._number, placement, 0)
        self.placement = placement

    def catch_up(self) -> None:
        """Takes note of the table that a recovery has left in force, which may be one that this rank missed."""
        table = Placement._parse(_library.control("placer", Number=self._group.number, Placer=self._number)["Table"])
        held, wanted = (placement.ranks[self._group.rank] for placement in (self.placement, table))
        self.placement, self._outdated = table, self._outdated or held[: len(wanted)] != wanted

    def check(self) -> None:
        """Raises an error if the table in force expects other experts in this rank's seats than it has put there."""
        if self._outdated:
            raise ShunterError(
                "it missed a swap that changed its experts; make the seating anew on all ranks, and load them there"
            )

    def place(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the seat of each id of a contiguous int64 tensor [tokens, top-k], on the current stream.

        It is not collective, and a graph can capture it. -1 stays, and an id out of range gives a seat out of range.
        """
        self.check()
        group = self._group
        tokens, top_k = _checks.tensor("ids", ids, group.where, torch.int64, None, None)
        seats, size = torch.empty_like(ids), ids.nbytes
        stream = group.device.raw_stream()
        _library.call(self._place(tokens, top_k, ids.data_ptr(), size, seats.data_ptr(), size, stream))
        return seats

    def close(self) -> None:
        """Waits for the device, and releases the table. No graph that uses it may be replayed afterwards."""
        self._group.device.synchronize()
        self._group.call("unplace", {"Placing": {"Placer": self._number}})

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
        except ShunterError as error:
            seats_per_rank, reason = 0, reason_of(error)
        table, why = array.array("B", text.encode()), array.array("B", reason.encode(errors="replace"))
        install = {"Placer": number, "Table": _host_span(table), "SeatsPerRank": seats_per_rank}
        with group.turn:
            return _library.call_and_wait(group.prepare("install", {"Install": install, "Reason": _host_span(why)})())
