"""The parts that differ between the CPU and a GPU: streams, events and the allocator.

Nothing here decides the order of work. shunter._streams does that, in the same way for every device.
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
# torch.cuda.Event only wraps each method of this class in Python, which takes a microsecond to construct.
_new_event: Any = getattr(torch._C, "_CudaEventBase", torch.cuda.Event)


class _Done:
    """A stream or an event of the CPU, whose work is done by the time that a call returns."""

    cuda_stream = 0

    def record(self, stream: Stream) -> None:
        pass

    def wait(self, stream: Stream) -> None:
        pass


class Device:
    """The CPU."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.recycler = Recycler()
        # This function returns the driver's handle of the current stream. On the CPU that is always 0.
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

    @staticmethod
    def record_stream(tensor: torch.Tensor, stream: Stream, /) -> None:
        """Keeps the allocator from reusing a freed tensor's memory until the stream has caught up."""

    def synchronize(self) -> None:
        """Waits for all streams."""

    def is_capturing(self) -> bool:
        """Reports whether this thread is capturing a graph."""
        return False


class _Switch:
    """A faster torch.cuda.stream for a stream of the current device. It uses PyTorch's private calls."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        stream = self._stream
        self._previous = _get_stream(stream.device_index)
        _set_stream(stream.stream_id, stream.device_index, stream.device_type)

    def __exit__(self, *exception: object) -> None:
        _set_stream(*self._previous)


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
        # The fast allocator uses the current device, which a new thread has yet to set.
        return self._quick_empty if self._current_index() == self._index else self._empty

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.where)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.where, priority=-1)

    def new_event(self) -> Event:
        return _new_event()

    def switch(self, stream: Stream) -> contextlib.AbstractContextManager[Any]:
        quick = _get_stream and _set_stream and self._current_index() == self._index
        return _Switch(stream) if quick else torch.cuda.stream(stream)

    record_stream = staticmethod(torch.Tensor.record_stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def open_device(where: torch.device) -> Device:
    return GPU(where) if where.type == "cuda" else Device(where)


def record_current() -> Event | None:
    """Returns an event that follows the work on the current CUDA stream, or None if CUDA is not in use."""
    if not torch.cuda.is_initialized():
        return None
    event = torch.cuda.Event()
    event.record()
    return event
