"""Events, by which a caller overlaps its own work with a call."""

import functools
from collections.abc import Callable
from typing import Any

from shunter import _device
from shunter._errors import MisuseError
from shunter._streams import Streams

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """A point on a stream. A new one follows the work that is on the current stream."""

    __slots__ = ("_event", "_streams")

    def __init__(self) -> None:
        self._event = _device.record_current()
        self._streams: Streams | None = None

    def current_stream_wait(self) -> None:
        """Makes later work on the current stream wait for this point. The host does not wait."""
        if self._streams is not None:
            self._streams.wait(self._event)
        elif self._event is not None:
            self._event.wait()


class EventOverlap:
    """A call's event, and the tensors that must live until it has passed. `event` is None if no wait is needed."""

    event: EventHandle | None = None
    extra_tensors: tuple[Any, ...] | None = None
    hook_after_wait: Callable[[], Any] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait, and drops the event if asked to. Returns the result of the hook, if any."""
        if self.event is None:
            raise MisuseError("there is no event to wait for: only an asynchronous call has one")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        try:
            result = None if hook is None else hook()
        except BaseException:
            # A failed call fails at every wait, and one whose wait raised another's failure still has its results.
            self.hook_after_wait = hook
            raise
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        """Calls `current_stream_wait`. After a call with `defer_epilogue`, it returns that call's results."""
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """Sets a function for the next wait to call."""
        if self.hook_after_wait is not None:
            raise MisuseError("this event has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        """Chooses whether leaving the next `with` block also drops the event."""
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)


# This returns what EventOverlap() does, in half the time.
no_event: Callable[[], EventOverlap] = functools.partial(object.__new__, EventOverlap)


def handle_for(streams: Streams, event: _device.Event | None) -> EventHandle | None:
    """Wraps an event of a group's communication stream."""
    if event is None:
        return None
    handle = EventHandle.__new__(EventHandle)
    handle._event, handle._streams = event, streams
    return handle


def event_to_follow(streams: Streams, previous: EventOverlap | EventHandle | None) -> _device.Event | None:
    """Returns the event for the communication stream to wait for, or None if it is to follow the caller's stream."""
    handle = previous.event if isinstance(previous, EventOverlap) else previous
    if handle is None:
        return None
    if not isinstance(handle, EventHandle):
        raise MisuseError(f"previous_event must come from Buffer.capture or a call, but is a {type(handle).__name__}")
    if handle._streams is not None and handle._streams.device.where.type != streams.device.where.type:
        return None
    return handle._event
