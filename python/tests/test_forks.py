"""What a forked child keeps, and what may come before a fork. Each scenario runs in a process of its own."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import pytest
import torch
from ranks import full, local_buffers, on_threads
from reference import Batch, dispatch, round_trip

import deep_ep
import shunter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TWO_NODES = {"SHUNTER_RANKS_PER_NODE": 2, "SHUNTER_TRANSPORT": "tcp"}
# This is the C library's fork, which runs none of Python's hooks.
c_fork = ctypes.PyDLL(None).fork


def work(buffers):
    on_threads(lambda buffer: round_trip(buffer, Batch((4,) * len(buffers)), "cpu"), buffers)


def holdings():
    """Returns this process's sockets and shared memory."""
    held = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(f"/proc/self/fd/{fd}"))
    with open("/proc/self/maps") as maps:
        return {name for name in (*held, *maps) if name.startswith("socket:") or "memfd:shunter" in name}


def in_a_child(function, fork=os.fork):
    if (pid := fork()) == 0:
        signal.alarm(60)
        try:
            function()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def a_child_keeps_nothing_whenever_it_is_forked():
    before = holdings()

    def keeps_nothing():
        assert holdings() <= before

    def churn():
        for _ in range(2):
            buffers = local_buffers(4, **TWO_NODES)
            assert len(holdings() - before) > 20
            work(buffers)
            buffers.pop().destroy()
            assert on_threads(lambda buffer: buffer.runtime.recover(), buffers) == [[3]] * 3
            for buffer in buffers:
                buffer.destroy()
        return True

    results = []
    thread = threading.Thread(target=lambda: results.append(churn()))
    thread.start()
    while thread.is_alive():
        in_a_child(keeps_nothing)
    assert results == [True]


def a_child_of_c_code_keeps_nothing_and_may_exit_through_python():
    before = holdings()
    buffers = local_buffers(4, **TWO_NODES)
    if (pid := c_fork()) == 0:
        signal.alarm(60)
        with pytest.raises(shunter.ShunterError, match="forked"):
            buffers[0].runtime.check()
        sys.exit(len(holdings() - before))
    assert os.waitpid(pid, 0)[1] == 0
    work(buffers)


def a_child_gets_an_error_while_another_thread_is_in_a_call():
    first, second = local_buffers(2)

    def call(buffer):
        dispatch(buffer, *Batch((4, 4)).inputs(buffer.rank, "cpu"), 16)

    def be_refused():
        with pytest.raises(shunter.ShunterError, match="forked"):
            call(first)

    waiting = threading.Thread(target=call, args=(first,))
    waiting.start()
    time.sleep(0.3)
    in_a_child(be_refused)
    call(second)
    waiting.join()


def tables_and_hints_may_come_before_a_fork():
    def read():
        assert shunter.Placement.load(path) == table

    table = shunter.Placement.plan([5, 1, 1, 1], ranks=2)
    with tempfile.TemporaryDirectory() as folder:
        table.save(path := f"{folder}/table.json")
        read()
        with pytest.raises(shunter.ShunterError, match="absent"):
            shunter.Placement.load(f"{folder}/absent.json")
        assert deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 256, 2, 4) > 0
        in_a_child(lambda: work(local_buffers(2)))
        # A table needs no group, so a child can read one even after its parent has made a group.
        buffers = local_buffers(2)
        in_a_child(read)
        work(buffers)


@pytest.mark.parametrize(
    "scenario",
    [
        a_child_keeps_nothing_whenever_it_is_forked,
        full(a_child_of_c_code_keeps_nothing_and_may_exit_through_python),
        full(a_child_gets_an_error_while_another_thread_is_in_a_call),
        full(tables_and_hints_may_come_before_a_fork),
    ],
)
def test_forks(scenario):
    command = [sys.executable, __file__, scenario.__name__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
