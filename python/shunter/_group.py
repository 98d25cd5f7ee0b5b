"""One rank of the engine, with tensors for arguments. Every API of this package is an adapter on it.

Arguments go by their names in Go, as paths into `arguments` of cmd/libshunter/call.go. A value is a number, a
tensor, which stands for its span of memory, a dict of further names, or None, which leaves the field zero.
"""

import array
import atexit
import contextlib
import enum
import functools
import os
import socket
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from shunter import _checks, _device, _library
from shunter._errors import BrokenError, RefusedError, ShunterError, reason_of
from shunter._streams import Streams

Fields = Mapping[str, Any]
AllGather = Callable[[Any], list[Any]]


class Kind(enum.IntEnum):
    """layout.Kind."""

    COUNT = 1
    DISPATCH = 2
    COMBINE = 3


class Cast(enum.IntEnum):
    """layout.Cast."""

    NONE = 0
    PLAIN = 1
    POWER_OF_TWO = 2
    UE8M0 = 3


# These are in the order of layout.Element, which leaves the numbers of all other types to the caller.
_NAMED = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int32, torch.uint8)
_OTHERS = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - {*_NAMED}, key=str)
# Returns the layout.Element of a dtype.
element_of: Callable[[torch.dtype], int] = {dtype: at for at, dtype in enumerate((*_NAMED, *_OTHERS))}.__getitem__


@dataclass
class Sizes:
    """What a plan needs. Under exact sizing, all but home_bytes is known only after its count."""

    home_bytes: int
    away_bytes: int
    rows: int
    arrivals: int
    relayed: int
    most_tokens: int
    expert_counts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Terms:
    """What a rank joins with. A group on a second device gets the same, whatever the variables are by then."""

    rank: int
    size: int
    heap: int
    environment: dict[str, str]
    # This is a checksum of the ranks' hosts and processes.
    processes: int
    shrink: bool


def _flatten(fields: Fields, prefix: str, flat: dict[str, int]) -> dict[str, int]:
    for name, value in fields.items():
        if isinstance(value, dict):
            _flatten(value, f"{prefix}{name}.", flat)
        elif isinstance(value, torch.Tensor):
            flat[f"{prefix}{name}.Addr"], flat[f"{prefix}{name}.Bytes"] = value.data_ptr(), value.nbytes
        elif value is not None:
            flat[prefix + name] = value
    return flat


def _host_span(memory: "array.array[int]") -> Fields:
    address, items = memory.buffer_info()
    return {"Addr": address, "Bytes": items * memory.itemsize}


def strided_scales(scales: torch.Tensor) -> Fields:
    """Describes a matrix of scales with any strides, as an engine.Scales."""
    room = scales.untyped_storage().nbytes() - 4 * scales.storage_offset()
    rows, columns = scales.stride()
    return {"Span": {"Addr": scales.data_ptr(), "Bytes": room}, "RowStride": rows, "ColumnStride": columns}


class Group:
    """This rank's part of a group, on one device. It closes when it is collected, or at exit."""

    def __init__(self, number: int, facts: Fields, where: torch.device, terms: _Terms) -> None:
        self.number, self.where, self.rank, self.size = number, where, terms.rank, terms.size
        self.node_of: list[int] = facts["Nodes"]
        self.nodes = max(self.node_of) + 1
        self.heap_bytes: int = facts["HeapBytes"]
        # Groups with the same mark can use each other's plans.
        self.mark = zlib.crc32(repr((self.rank, facts["Nodes"])).encode(), terms.processes)
        self.device = _device.open_device(where)
        self.streams = Streams(self.device)
        # Whoever makes a collective call holds this, so that no other thread's comes between its rounds.
        self.turn = _library.fork_safe(threading.RLock())
        # Makes a call from a block. On a GPU that only queues work, and a lone rank has nobody to wait for.
        self.run = _library.call if where.type == "cuda" or self.size == 1 else _library.call_and_wait
        self._terms = terms
        self._receive = self.prepare("receive", {}, "Serial", "Queue.Stream")
        self._unreceived: list[object] = [None, None]
        self._finalizer = weakref.finalize(self, _release, number, self.device)
        self._finalizer.atexit = False  # type: ignore[misc, unused-ignore]

    def prepare(self, operation: str, fixed: Fields, *varying: str) -> Callable[..., bytes]:
        """Returns a function that packs a block for `run` from the values of the varying fields."""
        flat = _flatten(fixed, "", {"Group": self.number})
        head = struct.pack(f"{1 + len(flat)}q", _library.form(operation, (*flat, *varying)), *flat.values())
        return functools.partial(struct.Struct(f"{len(head)}s{len(varying)}q").pack, head)

    def call(self, operation: str, fields: Fields) -> int:
        return self.run(self.prepare(operation, fields)())

    def call_and_wait(self, operation: str, fields: Fields) -> int:
        """Is call for an operation that waits for other ranks on every device."""
        return _library.call_and_wait(self.prepare(operation, fields)())

    def local_experts(self, experts: int) -> int:
        return (self.rank + 1) * experts // self.size - self.rank * experts // self.size

    def measure(self, shape: Fields, queue: Fields) -> Sizes:
        """Sizes a plan that has yet to be routed. If the shape is unusable, it refuses the dispatch."""
        return self._sizes(self.run, "measure", {"Shape": shape, "Queue": queue}, 0)

    def count(self, shape: Fields, home: torch.Tensor, routing: Fields, queue: Fields) -> Sizes:
        """Routes a plan with exact sizing, and waits for the counts of all ranks."""
        fields = {"Shape": shape, "SendTable": home, "Routing": routing, "Queue": queue}
        return self._sizes(_library.call_and_wait, "count", fields, self.local_experts(shape["Experts"]))

    def _sizes(self, run: Callable[[bytes], int], operation: str, fields: Fields, experts: int) -> Sizes:
        words = array.array("q", bytes(8 * (7 + experts)))
        run(self.prepare(operation, {**fields, "Sizes": _host_span(words)})())
        home, away, rows, arrivals, relayed, most, counts = words[:7]
        return Sizes(home, away, rows, arrivals, relayed, most, words[7 : 7 + counts].tolist())

    def defer(self, serial: int, stream: int, tensors: object) -> Callable[[], None]:
        """Returns the function that starts the receive half of a split call, which uses the tensors."""
        # If that function is dropped, a later call starts the receive half, so the group holds on to them too.
        self._unreceived[serial & 1] = tensors
        return functools.partial(self._finish, serial, stream, tensors)

    def _finish(self, serial: int, stream: int, tensors: object) -> None:
        self.run(self._receive(serial, stream))
        if self._unreceived[serial & 1] is tensors:
            self._unreceived[serial & 1] = None

    def refuse(self, kind: Kind, error: Exception) -> NoReturn:
        """Takes the place of a call that failed before it reached the engine, so that no rank waits for it."""
        if isinstance(error, RefusedError | BrokenError):
            raise error  # The engine has told the others.
        reason = array.array("B", reason_of(error).encode(errors="replace"))
        try:
            with self.turn:
                queue = {"Stream": self.device.raw_stream()}
                self.call("refuse", {"Kind": kind, "Reason": _host_span(reason), "Queue": queue})
        except ShunterError as refusal:
            # Frameworks catch this one by its type.
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                raise refusal from (None if isinstance(error, ShunterError) else error)
        raise error

    def wait(self) -> None:
        """Waits for the calls that the current stream and the side stream hold, and raises their failure."""
        for stream in (self.device.raw_stream(), self.streams.raw_side):
            self.call_and_wait("sync", {"Queue": {"Stream": stream}})

    def busy(self) -> bool:
        """Reports whether another thread is in a collective call."""
        if free := self.turn.acquire(blocking=False):
            self.turn.release()
        return not free

    def facts(self) -> Fields:
        facts: Fields = _library.control("facts", Number=self.number)["Facts"]
        return facts

    def recover(self, survivors: Iterable[int] | None = None) -> list[int]:
        """Is collective among the ranks that go on, or just those named. It returns the ranks that are lost."""
        named = array.array("q", () if survivors is None else _checks.integers("survivors", survivors))
        if survivors is not None and not named:
            raise ShunterError("no survivors are named; name them, or leave them out to have the ranks agree")
        with self.turn:
            # The engine cannot see the replays of graphs. A context that has failed is for it to report.
            with contextlib.suppress(RuntimeError):
                self.device.synchronize()
            self.call_and_wait("recover", {"Membership": {"Ranks": _host_span(named)}})
        return self.lost()

    def lost(self) -> list[int]:
        """Returns the ranks that the group goes on without."""
        return self.facts()["Lost"] or []

    def lacking(self, ids: torch.Tensor, experts: int) -> torch.Tensor:
        """Returns, for each token, whether it chose an expert of a lost rank."""
        ids, experts = _checks.expert_ids(ids), _checks.count("the number of experts", experts, 1)
        owners = ((ids + 1) * self.size - 1).div(experts, rounding_mode="floor")
        return (torch.isin(owners, ids.new_tensor(self.lost())) & (ids >= 0)).any(-1)

    def invitation(self) -> str:
        """Returns the SHUNTER_INVITATION of a process that is to take a lost rank's place."""
        invitation: str = _library.control("invitation", Number=self.number)["Invitation"]
        return invitation

    def mirror(self) -> torch.Tensor:
        """Returns an int32 for each rank, which the engine sets before any call ends without that rank's rows."""
        if self.number not in _mirrors:
            with torch.inference_mode(False):
                mirror = torch.zeros(self.size, dtype=torch.int32, device="cpu", pin_memory=self.where.type == "cuda")
            _mirrors[self.number] = mirror
            self.call("mirror", {"Membership": {"Ranks": mirror}})
        return _mirrors[self.number]

    def beside(self, where: torch.device) -> "Group":
        """Is collective, and returns a group of the same ranks on another device."""
        return _join(where, self._terms, self.number)

    def close(self) -> None:
        """Lets queued calls end, and releases the group. It is not collective, and does nothing the second time.

        A call that another thread is making is cut short.
        """
        if self.busy() and self._finalizer.detach():
            _release(self.number, None)
        self._finalizer()
        self.device.recycler.clear()


_open: set[int] = set()
# The engine writes to these until their groups are closed.
_mirrors: dict[int, torch.Tensor] = {}
# These were dropped while a graph was being recorded, which closing them would have spoiled.
_overdue: list[tuple[int, _device.Device]] = []


def _release(number: int, device: _device.Device | None) -> None:
    if number not in _open or not _library.is_running():
        return
    # Closing would cut short a call that waits for a slow rank. A context that has failed holds no such call.
    if device is not None:
        with contextlib.suppress(RuntimeError):
            if device.is_capturing():
                _overdue.append((number, device))
                return
            device.synchronize()
    _open.discard(number)
    try:
        _library.control("close", Number=number)
    finally:
        _mirrors.pop(number, None)


@atexit.register
def _release_all() -> None:
    for number in tuple(_open):
        # Nobody is left to act on an error, and the system frees what remains.
        with contextlib.suppress(ShunterError):
            _release(number, None)


def invited() -> bool:
    """Reports whether this process is to take a lost rank's place."""
    return bool(os.environ.get("SHUNTER_INVITATION"))


def join(rank: int, size: int, all_gather: AllGather, heap: int, shrink: bool = False, **defaults: str) -> Group:
    """Is collective, and makes a group on the current GPU, or on the CPU if there is none or SHUNTER_DEVICE says so.

    The defaults stand in for variables that are not set.
    """
    if invited():
        # The other ranks are not joining, so there is nobody to gather from.
        return _join(_default_device(), _Terms(rank, size, heap, {**defaults, **os.environ}, 0, shrink), all_gather)
    for _ in range(len(_overdue)):
        _release(*_overdue.pop(0))
    where, problem = torch.device("cpu"), None
    try:
        where = _default_device()
    except ShunterError as error:
        problem = reason_of(error)
    # A rank that cannot even start tells the others, who would otherwise wait for it.
    problems, heaps, names = zip(*all_gather((problem, heap, (socket.gethostname(), os.getpid()))), strict=True)
    for culprit, reason in enumerate(problems):
        if reason is not None:
            raise ShunterError(f"rank {culprit} ({names[culprit][0]}) cannot start: {reason}", [culprit])
    processes = zlib.crc32(repr(names).encode())
    terms = _Terms(rank, size, max(min(heaps), 1), {**defaults, **os.environ}, processes, shrink)
    return _join(where, terms, all_gather)


def refuse_to_join(all_gather: AllGather, error: Exception) -> None:
    """Takes the place of join on a rank whose arguments are unusable, so that no rank waits for it."""
    if not invited():
        all_gather((reason_of(error), 0, (socket.gethostname(), os.getpid())))


def _default_device() -> torch.device:
    kind = _library.control("settings", Environment=dict(os.environ))["Device"]
    if kind != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if kind == "cuda":
        raise ShunterError("SHUNTER_DEVICE or SHUNTER_KERNELS asks for a GPU, but PyTorch sees none")
    return torch.device("cpu")


def _join(where: torch.device, terms: _Terms, through: AllGather | int) -> Group:
    """Meets the other ranks through an all-gather, or through the control plane of the group with that number."""
    number = _library.control(
        "join",
        Environment=terms.environment,
        Rank=terms.rank,
        Size=terms.size,
        Device=where.type,
        GPU=where.index,
        Heap=terms.heap,
        Shrink=terms.shrink,
        Beside=through if isinstance(through, int) else 0,
    )["Number"]
    _open.add(number)
    try:
        step: Fields = {}
        while "Facts" not in step:
            gathered = through(step["Gather"]) if "Gather" in step and not isinstance(through, int) else None
            step = _library.control("advance", Number=number, Gathered=gathered)
        group = Group(number, step["Facts"], where, terms)
        if terms.shrink:
            group.mirror()  # Its first use may be in a graph, which cannot allocate it.
        return group
    except BaseException:
        _release(number, None)
        raise
