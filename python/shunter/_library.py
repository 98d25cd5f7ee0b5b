"""The engine's C interface, which cmd/libshunter describes.

The library is loaded when the first group is made. The Go runtime does not survive a fork, so another process answers
any earlier request, such as one to read a placement table. This process therefore stays free to fork its ranks.

ctypes releases the GIL for every call.
"""

import ctypes
import errno
import json
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, TypeVar

import shunter
from shunter._abi import STATUS_PENDING, Arguments, Memory
from shunter._errors import BrokenError, MixedRoutingError, RefusedError, ShunterError

_Lock = TypeVar("_Lock")

_PATH = Path(__file__).with_name("libshunter.so")
# These requests lead to a group, so they load the library. So does any that names a group by its Number.
_FOR_GROUPS = ("settings", "join")
_HELPER = """
import ctypes, sys
control = ctypes.CDLL(sys.argv[1]).shunterControl
control.restype = ctypes.c_char_p
for line in sys.stdin.buffer:
    sys.stdout.buffer.write(control(line) + b"\\n")
"""
_ERRORS = {"refused": RefusedError, "broken": BrokenError, "mixed": MixedRoutingError}


class _Unloaded:
    """Stands in for the library until it is needed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_load(), name)


_library: Any = _Unloaded()
_signal_thread = threading.main_thread().ident
_loading = threading.Lock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet([_loading])


def _load() -> Any:
    global _library
    with _loading:
        if isinstance(_library, _Unloaded):
            _library = _open()
    return _library


def _open() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise _unloadable(str(error)) from error
    for function, result, arguments in (
        (library.shunterCall, ctypes.c_int64, [ctypes.POINTER(Arguments)]),
        (library.shunterBegin, ctypes.c_int64, [ctypes.POINTER(Arguments)]),
        (library.shunterResume, ctypes.c_int64, []),
        (library.shunterAbandon, None, []),
        (library.shunterControl, ctypes.c_void_p, [ctypes.c_char_p]),
        (library.shunterFree, None, [ctypes.c_void_p]),
    ):
        function.restype, function.argtypes = result, arguments
    about = _ask(library, {"Verb": "about"})
    _check_version(about)
    Arguments._fields_ = [(name, ctypes.c_int64) for name in about["Fields"]]
    for name in about["Fields"]:
        if name.endswith("_addr"):
            _add_span(name.removesuffix("_addr"))
    return library


def _add_span(name: str) -> None:
    """Gives Arguments a property that sets the address and the bytes of a span from a tensor."""
    set_address, set_bytes = (getattr(Arguments, f"{name}_{part}").__set__ for part in ("addr", "bytes"))

    def set_span(call: Arguments, memory: Memory | None) -> None:
        if memory is not None:
            set_address(call, memory.data_ptr())
            set_bytes(call, memory.nbytes)

    setattr(Arguments, name, property(fset=set_span))


def _unloadable(reason: str) -> ShunterError:
    remedy = "install Shunter with pip"
    if os.strerror(errno.EMFILE) in reason:
        remedy = f"the process may have {os.sysconf('SC_OPEN_MAX')} file descriptors; raise the limit with `ulimit -n`"
    return ShunterError(f"cannot load the engine ({reason}); {remedy}")


def _check_version(about: dict[str, Any]) -> None:
    if (version := about["Version"]) != shunter.__version__:
        raise ShunterError(f"{_PATH} is version {version}, but the package is {shunter.__version__}; reinstall it")


def fork_safe(lock: _Lock) -> _Lock:
    """Makes a forked child release the lock, because the thread that held it does not exist there."""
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
    """Starts a short-lived process that loads the library and answers the request."""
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


def call(arguments: Arguments) -> int:
    """Makes a call that only queues work."""
    status: int = _library.shunterCall(arguments)
    if status < 0:
        control("failure", Number=status)
    return status


def call_and_wait(arguments: Arguments) -> int:
    """Makes a call that may wait for other ranks. Signal handlers run meanwhile, and one that raises ends it."""
    if threading.get_ident() != _signal_thread:
        return call(arguments)
    begin = _library.shunterBegin
    try:
        status: int = begin(arguments)
        while status == STATUS_PENDING:
            status = _library.shunterResume()
    except BaseException:
        _library.shunterAbandon()
        raise
    if status < 0:
        control("failure", Number=status)
    return status
