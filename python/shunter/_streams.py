"""Orders a group's communication stream with the streams of its callers."""

import contextlib

import torch
from torch import Tensor

from shunter._device import Device, Event, Stream

_NO_SWITCH = contextlib.nullcontext()


class Streams:
    """A group's communication stream, on which calls overlap with the caller's work."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.comm = device.new_stream()
        self.raw_comm: int = self.comm.cuda_stream
        # PyTorch takes microseconds to make a stream's object or an event. So each raw stream of a caller keeps its
        # object, one event for fork and one for join.
        self._callers: dict[int, tuple[Stream, Event, Event]] = {}

    def _caller(self) -> tuple[Stream, Event, Event]:
        device = self.device
        raw = device.raw_stream()
        known = self._callers.get(raw)
        if known is None:
            known = self._callers[raw] = device.current_stream(), device.new_event(), device.new_event()
        return known

    def current(self) -> Stream:
        return self._caller()[0]

    def fork(self, after: Event | None = None) -> None:
        """Makes the communication stream wait for an event, or else for the current stream."""
        if after is None:
            stream, after, _ = self._caller()
            after.record(stream)
        after.wait(self.comm)

    def join(self) -> None:
        """Makes the current stream wait for the communication stream."""
        stream, _, event = self._caller()
        event.record(self.comm)
        event.wait(stream)

    def record(self) -> Event:
        """Returns a new event that follows the work on the communication stream."""
        event = self.device.new_event()
        event.record(self.comm)
        return event

    def wait(self, event: Event) -> None:
        """Makes the current stream wait for an event."""
        event.wait(self._caller()[0])


class CommScope:
    """A context for one call on the communication stream, which follows the event `after` or else the current stream.

    It keeps the allocator from reusing the call's tensors too early. If the call is asynchronous and succeeds, `done`
    is its event afterwards. Otherwise the caller's stream waits for the call when the context ends.

    With `allocate_on_comm`, the communication stream is current within the context.
    """

    __slots__ = ("_after", "_asynchronous", "_inputs", "_outputs", "_streams", "_switch", "allocate", "done")

    def __init__(self, streams: Streams, after: Event | None, asynchronous: bool, allocate_on_comm: bool) -> None:
        self._streams, self._after, self._asynchronous = streams, after, asynchronous
        # The context does not keep track of the tensors that this function returns.
        self.allocate = streams.device.allocator()
        self._inputs: list[Tensor | None] = []
        self._outputs: list[Tensor | None] = []
        self.done: Event | None = None
        # In its deterministic mode PyTorch fills new tensors, which on the caller's stream would race with the call.
        switches = allocate_on_comm or torch.are_deterministic_algorithms_enabled()
        self._switch = streams.device.switch(streams.comm) if switches else None

    def __enter__(self) -> "CommScope":
        self._streams.fork(self._after)
        if self._switch is not None:
            self._switch.__enter__()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        streams, switch = self._streams, self._switch
        record_stream = streams.device.record_stream
        if switch is not None:
            switch.__exit__(None, None, None)
        # The allocator follows only the stream on which a tensor was made, and for an input that is unknown. If the
        # caller's stream waits for the call, its own use of a tensor covers that of the communication stream.
        if self._asynchronous and failure is None:
            self.done, comm = streams.record(), streams.comm
            for tensor in self._inputs + self._outputs if switch is None else self._inputs:
                if tensor is not None:
                    record_stream(tensor, comm)
        else:
            streams.join()
        if switch is not None:
            caller = streams.current()
            for tensor in self._inputs + self._outputs:
                if tensor is not None:
                    record_stream(tensor, caller)

    def uses(self, *tensors: Tensor | None) -> None:
        """Names tensors that the call reads or writes, and that were made outside this context."""
        self._inputs += tensors

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor for the call to fill, which the caller may keep."""
        tensor = self._streams.device.empty(shape, dtype)
        self._outputs.append(tensor)
        return tensor

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Does what `empty` does, through the device's faster allocator."""
        tensor = self.allocate(shape, strides, dtype)
        self._outputs.append(tensor)
        return tensor

    def on_comm_stream(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which PyTorch works on the communication stream. Use its new tensors only there."""
        return self._streams.device.switch(self._streams.comm) if self._switch is None else _NO_SWITCH
