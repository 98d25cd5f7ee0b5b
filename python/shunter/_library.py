"""The engine's C interface, which cmd/libshunter describes.

The library is loaded for the first group. The Go runtime does not survive a fork, so any request before that, such as
reading a placement table, is answered by another process, and leaves this one free to fork its ranks.

ctypes releases the GIL for every call.
"""

import ctypes
import errno
import functools
import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, TypeVar

import shunter
from shunter._errors import BrokenError, MixedRoutingError, RefusedError, ShunterError

_Lock = TypeVar("_Lock")

_PATH = Path(__file__).with_name("libshunter.so")
# These requests lead to a group. Those about an existing one have its Number.
_FOR_GROUPS = ("settings", "join", "form")
_HELPER = """
import ctypes, sys
control = ctypes.CDLL(sys.argv[1]).shunterControl
control.restype = ctypes.c_char_p
for line in sys.stdin.buffer:
    sys.stdout.buffer.write(control(line) + b"\\n")
"""
_PENDING = -1
_ERRORS = {"refused": RefusedError, "broken": BrokenError, "mixed": MixedRoutingError}


class _Unloaded:
    """Stands in for the library until it is needed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_load(), name)


_library: Any = _Unloaded()
_signal_thread = threading.main_thread().ident
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def _load() -> ctypes.CDLL:
    global _library
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise _unloadable(str(error)) from error
    for function, result, arguments in (
        (library.shunterCall, ctypes.c_int64, [ctypes.c_char_p]),
        (library.shunterBegin, ctypes.c_int64, [ctypes.c_char_p]),
        (library.shunterResume, ctypes.c_int64, []),
        (library.shunterAbandon, None, []),
        (library.shunterControl, ctypes.c_void_p, [ctypes.c_char_p]),
        (library.shunterFree, None, [ctypes.c_void_p]),
    ):
        function.restype, function.argtypes = result, arguments
    _check_version(_ask(library, {"Verb": "about"}))
    _library = library
    return library


def _unloadable(reason: str) -> ShunterError:
    cure = "install Shunter with pip"
    if os.strerror(errno.EMFILE) in reason:
        cure = f"the process may have {os.sysconf('SC_OPEN_MAX')} file descriptors; raise the limit with `ulimit -n`"
    return ShunterError(f"cannot load the engine ({reason}); {cure}")


def _check_version(about: dict[str, Any]) -> None:
    if (version := about["Version"]) != shunter.__version__:
        raise ShunterError(f"{_PATH} is version {version}, but the package is {shunter.__version__}; reinstall it")


def fork_safe(lock: _Lock) -> _Lock:
    """Has a lock released in a forked child, where the thread that held it does not exist."""
    _locks.add(lock)
    return lock


def _after_fork() -> None:
    global _signal_thread
    _signal_thread = threading.get_ident()
    for lock in _locks:
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_after_fork)


def is_running() -> bool:
    """Reports whether the engine is loaded and alive in this process."""
    return isinstance(_library, ctypes.CDLL) and not _library.shunterForked()


def _ask(library: Any, request: dict[str, Any]) -> dict[str, Any]:
    text = library.shunterControl(json.dumps(request).encode())
    try:
        return _decode(ctypes.string_at(text))
    finally:
        library.shunterFree(text)


def _ask_elsewhere(request: dict[str, Any]) -> dict[str, Any]:
    """Has a short-lived process load the library and answer."""
    command = [sys.executable, "-I", "-S", "-c", _HELPER, str(_PATH)]
    lines = f"{json.dumps({'Verb': 'about'})}\n{json.dumps(request)}\n".encode()
    try:
        helper = subprocess.run(command, input=lines, capture_output=True, check=False)
    except OSError as error:
        raise _unloadable(f"starting {sys.executable!r}: {error}") from error
    answers = helper.stdout.splitlines()
    if len(answers) != 2:
        reason = helper.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {helper.returncode}"
        raise _unloadable(reason)
    _check_version(_decode(answers[0]))
    return _decode(answers[1])


def _decode(text: bytes) -> dict[str, Any]:
    response: dict[str, Any] = json.loads(text)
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
    request = {"Verb": verb, **arguments}
    if verb in _FOR_GROUPS or "Number" in arguments or is_running():
        return _ask(_library, request)
    return _ask_elsewhere(request)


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
