"""One rank of the engine. Every API of this package is an adapter on it."""

import array
import atexit
import contextlib
import functools
import itertools
import os
import socket
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from shunter import _checks, _device, _library
from shunter._abi import Arguments, Kind, Operation
from shunter._errors import BrokenError, RefusedError, ShunterError, reason_of
from shunter._streams import Streams

AllGather = Callable[[Any], list[Any]]


class HostArray(array.array[int] if TYPE_CHECKING else array.array):  # type: ignore[misc]
    """Host memory that can take the place of a tensor in a call's arguments. Keep it until the call has returned."""

    def data_ptr(self) -> int:
        return int(self.buffer_info()[0])

    @property
    def nbytes(self) -> int:
        return int(len(self) * self.itemsize)


def host_text(text: str) -> HostArray:
    return HostArray("B", text.encode(errors="replace"))


@functools.lru_cache(maxsize=256)
def expert_ranges(experts: int, ranks: int) -> tuple[range, ...]:
    """Asks the engine which experts each rank owns when there is no placement table."""
    bounds = _library.control("experts", Experts=experts, Size=ranks)["Bounds"]
    return tuple(itertools.starmap(range, itertools.pairwise(bounds)))


@dataclass(frozen=True)
class _JoinOptions:
    """The options with which a rank joins. A group on a second device gets the same, even if variables have changed."""

    rank: int
    size: int
    heap: int
    environment: dict[str, str]
    # This is a checksum of the ranks' hosts and processes.
    processes: int
    shrink: bool
    # This is set if combines will not sum at each node, and so need another division of the heap.
    forwards: bool


class Group:
    """This rank's part of a group, on one device. It closes when it is collected, or at exit."""

    def __init__(self, number: int, info: Mapping[str, Any], where: torch.device, options: _JoinOptions) -> None:
        self.number, self.where, self.rank, self.size = number, where, options.rank, options.size
        self.node_of: list[int] = info["Nodes"]
        self.nodes = max(self.node_of) + 1
        # Groups with the same fingerprint can use each other's plans.
        self.fingerprint = zlib.crc32(repr((self.rank, info["Nodes"])).encode(), options.processes)
        self.device = _device.open_device(where)
        self.streams = Streams(self.device)
        # A thread holds this lock during a collective call, so that no other thread's call comes between its rounds.
        self.lock = _library.fork_safe(threading.RLock())
        # This function makes a call whose fields are all set. On a GPU a call only queues work, and a lone rank has
        # nobody to wait for, so neither needs to be interruptible.
        self.run = _library.call if where.type == "cuda" or self.size == 1 else _library.call_and_wait
        self._options = options
        self._unreceived: list[object] = [None, None]
        self._finalizer = weakref.finalize(self, _release, number, self.device)
        self._finalizer.atexit = False  # type: ignore[misc, unused-ignore]

    def call(self, operation: Operation, arguments: Arguments) -> int:
        """Makes a call on this group."""
        arguments.operation, arguments.group = operation, self.number
        return self.run(arguments)

    def call_and_wait(self, operation: Operation, arguments: Arguments) -> int:
        """Makes a call that waits for other ranks on a GPU too."""
        arguments.operation, arguments.group = operation, self.number
        return _library.call_and_wait(arguments)

    def local_experts(self, experts: int) -> range:
        """Returns the ids that this rank owns among that many experts."""
        return expert_ranges(experts, self.size)[self.rank]

    def defer(self, call: Arguments, serial: int, tensors: object) -> Callable[[], None]:
        """Takes a split call that has been sent, and returns the function that starts its receive half.

        `tensors` is anything that keeps the call's tensors alive.
        """
        call.operation, call.serial = Operation.RECEIVE, serial
        # If the function is dropped, a later call starts the receive half, so the group holds the tensors too.
        self._unreceived[serial & 1] = tensors
        return functools.partial(self._receive, call, serial, tensors)

    def _receive(self, call: Arguments, serial: int, tensors: object) -> None:
        self.run(call)
        if self._unreceived[serial & 1] is tensors:
            self._unreceived[serial & 1] = None

    def refuse(self, kind: Kind, error: Exception) -> NoReturn:
        """Takes the place of a call that failed before it reached the engine, so that no rank waits for it."""
        if isinstance(error, RefusedError | BrokenError):
            raise error  # The engine has told the other ranks.
        reason = host_text(reason_of(error))
        try:
            with self.lock:
                self.call(Operation.REFUSE, Arguments(kind=kind, reason=reason, queue_stream=self.device.raw_stream()))
        except ShunterError as refusal:
            # Frameworks catch running out of memory by its type, so that error is raised unchanged.
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                raise refusal from (None if isinstance(error, ShunterError) else error)
        raise error

    def check(self) -> None:
        """Raises the failure of a round that has ended, without waiting."""
        self.call(Operation.CHECK, Arguments())

    def wait(self) -> None:
        """Waits for the calls on the current stream and on the communication stream, and raises their failure."""
        for stream in (self.device.raw_stream(), self.streams.raw_comm):
            self.call_and_wait(Operation.SYNC, Arguments(queue_stream=stream))

    def busy(self) -> bool:
        """Reports whether another thread is in a collective call."""
        if free := self.lock.acquire(blocking=False):
            self.lock.release()
        return not free

    def info(self) -> Mapping[str, Any]:
        info: Mapping[str, Any] = _library.control("info", Number=self.number)["Info"]
        return info

    def recover(self, survivors: Iterable[int] | None = None) -> list[int]:
        """Recovers the group and returns the lost ranks. It is collective among the ranks that go on."""
        named = HostArray("q", () if survivors is None else _checks.integers("survivors", survivors))
        if survivors is not None and not named:
            raise ShunterError("no survivors are named; name them, or leave them out to have the ranks agree")
        with self.lock:
            # The engine cannot see the replays of graphs. If the CUDA context has failed, the engine reports it.
            with contextlib.suppress(RuntimeError):
                self.device.synchronize()
            self.call_and_wait(Operation.RECOVER, Arguments(membership_ranks=named))
        return self.lost()

    def lost(self) -> list[int]:
        """Returns the ranks that the group goes on without."""
        return self.info()["Lost"] or []

    def lacking(self, ids: torch.Tensor, experts: int) -> torch.Tensor:
        """Returns, for each token, whether it chose an expert of a lost rank."""
        ids, experts = _checks.expert_ids(ids), _checks.count("the number of experts", experts, 1)
        lacking, owned = torch.zeros_like(ids, dtype=torch.bool), expert_ranges(experts, self.size)
        for rank in self.lost():
            lacking |= (ids >= owned[rank].start) & (ids < owned[rank].stop)
        return lacking.any(-1)

    def invitation(self) -> str:
        """Returns the SHUNTER_INVITATION of a process that is to take a lost rank's place."""
        invitation: str = _library.control("invitation", Number=self.number)["Invitation"]
        return invitation

    def host_mask(self) -> torch.Tensor:
        """Returns an int32 for each rank. The engine sets it to 1 before any call ends without that rank's rows."""
        if self.number not in _host_masks:
            with torch.inference_mode(False):
                mask = torch.zeros(self.size, dtype=torch.int32, device="cpu", pin_memory=self.where.type == "cuda")
            _host_masks[self.number] = mask
            self.call(Operation.MIRROR, Arguments(membership_ranks=mask))
        return _host_masks[self.number]

    def on_device(self, where: torch.device) -> "Group":
        """Returns a group of the same ranks on another device. It is collective."""
        return _join(where, self._options, self.number)

    def close(self) -> None:
        """Lets queued calls end, and releases the group. It is not collective, and does nothing the second time.

        A call that another thread is making is cut short.
        """
        if self.busy() and self._finalizer.detach():
            _release(self.number, None)
        self._finalizer()
        self.device.recycler.clear()


_open: set[int] = set()
# The engine writes to these tensors until their groups are closed.
_host_masks: dict[int, torch.Tensor] = {}
# These groups were dropped during the capture of a graph. Closing them then would have invalidated the capture.
_deferred_closes: list[tuple[int, _device.Device]] = []


def _release(number: int, device: _device.Device | None) -> None:
    if number not in _open or not _library.is_running():
        return
    # Closing would cut short a call that waits for a slow rank. A context that has failed holds no such call.
    if device is not None:
        with contextlib.suppress(RuntimeError):
            if device.is_capturing():
                _deferred_closes.append((number, device))
                return
            device.synchronize()
    _open.discard(number)
    try:
        _library.control("close", Number=number)
    finally:
        _host_masks.pop(number, None)


@atexit.register
def _release_all() -> None:
    for number in tuple(_open):
        # Nobody is left to act on an error, and the system frees what remains.
        with contextlib.suppress(ShunterError):
            _release(number, None)


def invited() -> bool:
    """Reports whether this process is to take a lost rank's place."""
    return bool(os.environ.get("SHUNTER_INVITATION"))


def join(
    rank: int,
    size: int,
    all_gather: AllGather,
    heap: int,
    shrink: bool = False,
    forwards: bool = False,
    **defaults: str,
) -> Group:
    """Makes a group on the current GPU, or on the CPU if there is none or SHUNTER_DEVICE says so. It is collective.

    `defaults` has values for the variables that are not set.
    """
    if invited():
        # The other ranks are not joining, so there is nobody to gather from.
        return _join(
            _default_device(),
            _JoinOptions(rank, size, heap, {**defaults, **os.environ}, 0, shrink, forwards),
            all_gather,
        )
    for _ in range(len(_deferred_closes)):
        _release(*_deferred_closes.pop(0))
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
    options = _JoinOptions(rank, size, max(min(heaps), 1), {**defaults, **os.environ}, processes, shrink, forwards)
    return _join(where, options, all_gather)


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


def _join(where: torch.device, options: _JoinOptions, through: AllGather | int) -> Group:
    """Finds the other ranks through an all-gather, or through the control plane of the group with that number."""
    number = _library.control(
        "join",
        Environment=options.environment,
        Rank=options.rank,
        Size=options.size,
        Device=where.type,
        GPU=where.index,
        Heap=options.heap,
        Shrink=options.shrink,
        Forwards=options.forwards,
        Through=through if isinstance(through, int) else 0,
    )["Number"]
    _open.add(number)
    try:
        progress: Mapping[str, Any] = {}
        while "Info" not in progress:
            gathered = through(progress["Gather"]) if "Gather" in progress and not isinstance(through, int) else None
            progress = _library.control("advance", Number=number, Gathered=gathered)
        group = Group(number, progress["Info"], where, options)
        if options.shrink:
            group.host_mask()  # Its first use may be in a graph, which cannot allocate it.
        return group
    except BaseException:
        _release(number, None)
        raise
