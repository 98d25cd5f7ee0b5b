"""Orders a group's own stream with those of its callers."""

import contextlib

import torch

from shunter._device import Device, Event, Stream

_HERE = contextlib.nullcontext()


class Streams:
    """A group's side stream, on which calls overlap with the caller's work."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.side = device.new_stream()
        self.raw_side: int = self.side.cuda_stream
        # PyTorch takes microseconds to make either object, so each caller's stream keeps its own.
        self._callers: dict[int, tuple[Stream, Event]] = {}

    def _caller(self) -> tuple[Stream, Event]:
        raw = self.device.raw_stream()
        known = self._callers.get(raw)
        if known is None:
            known = self._callers[raw] = self.device.current_stream(), self.device.new_event()
        return known

    def current(self) -> Stream:
        return self._caller()[0]

    def fork(self, after: Event | None = None) -> None:
        """Makes the side stream wait for an event, or else for the current stream."""
        if after is None:
            stream, after = self._caller()
            after.record(stream)
        self.side.wait_event(after)

    def mark(self) -> Event:
        """Returns an event behind the work on the side stream."""
        event = self.device.new_event()
        event.record(self.side)
        return event

    def wait(self, event: Event) -> None:
        """Makes the current stream wait for an event."""
        self._caller()[0].wait_event(event)

    def join(self) -> None:
        """Makes the current stream wait for the side stream."""
        self.wait(self.mark())

    def detour(self, after: Event | None, asynchronous: bool, allocate_on_side: bool) -> "Detour":
        """Returns the context for a call on the side stream, which follows an event or else the current stream."""
        # In its deterministic mode PyTorch fills new tensors, which on the caller's stream would race with the call.
        return Detour(self, after, asynchronous, allocate_on_side or torch.are_deterministic_algorithms_enabled())


class Detour:
    """One call on the side stream: the tensors that it uses and, if it is asynchronous, its event.

    Unless it is asynchronous and succeeds, the caller's stream waits for it at the end.
    """

    def __init__(self, streams: Streams, after: Event | None, asynchronous: bool, allocate_on_side: bool) -> None:
        self._streams, self._device, self._side = streams, streams.device, streams.side
        self._after, self._asynchronous, self._allocate_on_side = after, asynchronous, allocate_on_side
        self.tensors: list[torch.Tensor] = []
        self.done: Event | None = None

    def __enter__(self) -> "Detour":
        self._streams.fork(self._after)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        event, lend = self._streams.mark(), self._device.lend
        # The allocator follows only the stream that a tensor was made on, and the call does not know which
        # that was for an input. A caller that waits covers the side stream's use with its own.
        if self._asynchronous and failure is None:
            self.done = event
            for tensor in self.tensors:
                lend(tensor, self._side)
        else:
            self._streams.wait(event)
        if self._allocate_on_side:
            caller = self._streams.current()
            for tensor in self.tensors:
                lend(tensor, caller)

    def uses(self, *tensors: torch.Tensor | None) -> None:
        self.tensors += [tensor for tensor in tensors if tensor is not None]

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor for the caller to keep."""
        with self.aside() if self._allocate_on_side else _HERE:
            tensor = self._device.empty(shape, dtype)
        self.tensors.append(tensor)
        return tensor

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Is like empty, with the arguments of the device's allocator."""
        with self.aside() if self._allocate_on_side else _HERE:
            tensor = self._device.allocator()(shape, strides, dtype)
        self.tensors.append(tensor)
        return tensor

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which PyTorch works on the side stream. What is made there must stay there."""
        return self._device.switch(self._side)
