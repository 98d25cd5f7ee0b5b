"""The engine's C interface, which cmd/libshunter describes. The library is loaded on first use.

ctypes releases the GIL for every call.
"""

import ctypes
import functools
import json
import os
import threading
from pathlib import Path
from typing import Any, NoReturn

import shunter
from shunter._errors import BrokenError, MixedRoutingError, RefusedError, ShunterError

_PENDING = -1
_ERRORS = {"refused": RefusedError, "broken": BrokenError, "mixed": MixedRoutingError}


class _Unloaded:
    """Stands in for the library until it is needed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_load(), name)


class _Forked:
    """Stands in for the library in a forked child, which has none of the Go runtime's threads."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ShunterError(
            "this process was forked from one that had already made a Buffer, and cannot use Shunter; "
            "fork before making one, or use the 'spawn' start method"
        )


_library: Any = _Unloaded()
_signal_thread = threading.main_thread().ident


def _load() -> ctypes.CDLL:
    global _library
    path = Path(__file__).with_name("libshunter.so")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ShunterError(f"cannot load the engine ({error}); install Shunter with pip") from error
    for function, result, arguments in (
        (library.shunterCall, ctypes.c_int64, [ctypes.c_char_p]),
        (library.shunterBegin, ctypes.c_int64, [ctypes.c_char_p]),
        (library.shunterResume, ctypes.c_int64, []),
        (library.shunterAbandon, None, []),
        (library.shunterControl, ctypes.c_void_p, [ctypes.c_char_p]),
        (library.shunterFree, None, [ctypes.c_void_p]),
    ):
        function.restype, function.argtypes = result, arguments
    version = _ask(library, {"Verb": "about"})["Version"]
    if version != shunter.__version__:
        raise ShunterError(f"{path} is version {version}, but the package is {shunter.__version__}; reinstall it")
    _library = library
    return library


def _after_fork() -> None:
    global _library, _signal_thread
    _signal_thread = threading.get_ident()
    if not isinstance(_library, _Unloaded):
        _library = _Forked()


os.register_at_fork(after_in_child=_after_fork)


def is_running() -> bool:
    """Reports whether the engine is loaded and alive in this process."""
    return isinstance(_library, ctypes.CDLL)


def _ask(library: Any, request: dict[str, Any]) -> dict[str, Any]:
    text = library.shunterControl(json.dumps(request).encode())
    try:
        response: dict[str, Any] = json.loads(ctypes.string_at(text))
    finally:
        library.shunterFree(text)
    if failure := response.get("Failure"):
        raise _ERRORS.get(failure["Kind"], ShunterError)(
            failure["Message"],
            failure.get("Ranks", ()),
            cause=failure.get("Cause", ""),
            round=failure.get("Round", 0),
            step=failure.get("Step", ""),
        )
    return response


def control(verb: str, **arguments: Any) -> dict[str, Any]:
    """Makes a request that moves no rows."""
    return _ask(_library, {"Verb": verb, **arguments})


@functools.cache
def form(operation: str, fields: tuple[str, ...]) -> int:
    """Returns the first word of the blocks that set these fields for an operation."""
    return int(control("form", Operation=operation, Fields=fields)["Number"])


def call(block: bytes) -> int:
    """Makes a call that only queues work."""
    status: int = _library.shunterCall(block)
    if status < 0:
        control("failure", Number=status)
    return status


def call_and_wait(block: bytes) -> int:
    """Makes a call that may wait for other ranks. Signal handlers run meanwhile, and one that raises ends it."""
    if threading.get_ident() != _signal_thread:
        return call(block)
    begin = _library.shunterBegin
    try:
        status: int = begin(block)
        while status == _PENDING:
            status = _library.shunterResume()
    except BaseException:
        _library.shunterAbandon()
        raise
    if status < 0:
        control("failure", Number=status)
    return status
