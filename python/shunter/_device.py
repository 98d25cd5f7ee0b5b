"""All that differs between the CPU and a GPU: streams, events and the allocator.

Nothing here decides an order. That is left to shunter._streams, which is the same for every device.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from shunter._recycler import Recycler

Stream = Any
Event = Any
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

_get_stream: Any = getattr(torch._C, "_cuda_getCurrentStream", None)
_set_stream: Any = getattr(torch._C, "_cuda_setStream", None)


class _Done:
    """A stream or an event of the CPU, whose work is done by the time that a call returns."""

    cuda_stream = 0

    def record(self, stream: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass


class Device:
    """The CPU."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.recycler = Recycler()
        # Returns the number by which the driver knows the current stream. An int of nothing is 0.
        self.raw_stream: Callable[[], int] = int
        # Inductor's allocator takes a third of the time of torch.empty, but it is private.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._quick_empty: Allocator = getattr(guards, f"_empty_strided_{where.type}", self._empty)

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.where)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor for a call to fill."""
        return self.recycler.empty(shape, dtype)

    def allocator(self) -> Allocator:
        """Returns the fastest way for this thread to make a tensor from tuples of plain ints."""
        return self._quick_empty

    def current_stream(self) -> Stream:
        return _Done()

    def new_stream(self) -> Stream:
        return _Done()

    def new_event(self) -> Event:
        return _Done()

    def switch(self, stream: Stream) -> contextlib.AbstractContextManager[Any]:
        """Returns a context within which the stream is current."""
        return contextlib.nullcontext()

    def lend(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Keeps the tensor's memory, once it is freed, from reuse until the stream has caught up."""

    def synchronize(self) -> None:
        """Waits for all streams."""

    def is_capturing(self) -> bool:
        """Reports whether this thread is recording a graph."""
        return False


class _Switch:
    """Is a quick form of torch.cuda.stream for a stream of the current device. It uses PyTorch's private calls."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = _get_stream(self._stream.device_index)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *exception: object) -> None:
        number, index, kind = self._previous
        _set_stream(stream_id=number, device_index=index, device_type=kind)


class GPU(Device):
    """A CUDA device."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._index = where.index
        self._current_index: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
        self.raw_stream = functools.partial(raw, where.index)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.where)

    def allocator(self) -> Allocator:
        # The quick one knows only the current device, which a new thread has yet to set.
        return self._quick_empty if self._current_index() == self._index else self._empty

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.where)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.where, priority=-1)

    def new_event(self) -> Event:
        return torch.cuda.Event()

    def switch(self, stream: Stream) -> contextlib.AbstractContextManager[Any]:
        quick = _get_stream and _set_stream and self._current_index() == self._index
        return _Switch(stream) if quick else torch.cuda.stream(stream)

    def lend(self, tensor: torch.Tensor, stream: Stream) -> None:
        tensor.record_stream(stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def open_device(where: torch.device) -> Device:
    return GPU(where) if where.type == "cuda" else Device(where)


def record_current() -> Event | None:
    """Returns an event behind the work on the current CUDA stream, unless there cannot be any."""
    if not torch.cuda.is_initialized():
        return None
    event = torch.cuda.Event()
    event.record()
    return event
