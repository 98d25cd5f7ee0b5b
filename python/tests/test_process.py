"""Signals, forks, threads, the watchdog and exit. Each scenario runs in a process of its own."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import local_buffers, on_threads
from reference import Batch, dispatch, round_trip

import deep_ep
import shunter


def run(scenario):
    command = [sys.executable, __file__, scenario.__name__]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def wait_for_a_peer(buffer):
    dispatch(buffer, *Batch((4, 4)).inputs(buffer.rank, "cpu"), 16)


def signal_soon(number):
    # The timer's thread can run only if the wait has released the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


def signals():
    faulthandler.enable()
    first, second = local_buffers(2, SHUNTER_TIMEOUT=300)
    late = threading.Thread(target=wait_for_a_peer, args=(second,))
    signal.signal(signal.SIGTERM, lambda *_: late.start())
    signal_soon(signal.SIGTERM)
    wait_for_a_peer(first)
    late.join()
    print("a handler that returns leaves the call alone")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_soon(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        wait_for_a_peer(first)
    with pytest.raises(shunter.BrokenError, match="interrupted"):
        wait_for_a_peer(first)
    print("interrupted")

    stuck = local_buffers(2, SHUNTER_TIMEOUT=300)

    def wait_until_exit():
        with pytest.raises(shunter.ShunterError):
            wait_for_a_peer(stuck[0])

    threading.Thread(target=wait_until_exit, daemon=True).start()
    time.sleep(0.2)


def test_handlers_run_during_a_wait_and_ctrl_c_and_exit_end_it():
    result = run(signals)
    assert (result.returncode, result.stdout.split("\n")[1:]) == (0, ["interrupted", ""]), result.stderr


def in_a_child(function):
    pid = os.fork()
    if pid == 0:
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0


def forks():
    def work(buffers):
        on_threads(lambda buffer: round_trip(buffer, Batch((4, 4)), "cpu"), buffers)

    def be_refused():
        for attempt in (lambda: wait_for_a_peer(buffers[0]), lambda: local_buffers(1)):
            with pytest.raises(RuntimeError, match="forked"):
                attempt()
        buffers.clear()

    torch.set_num_threads(1)
    in_a_child(lambda: work(local_buffers(2)))
    buffers = local_buffers(2)
    in_a_child(be_refused)
    work(buffers)


@pytest.mark.tier("full")
def test_forks_before_and_after_the_first_buffer():
    result = run(forks)
    assert result.returncode == 0, result.stderr


def uncollected():
    (buffer,) = local_buffers(1, SHUNTER_DEVICE="cuda", SHUNTER_TIMEOUT=3)
    x, ids, _ = Batch((4,)).inputs(0, "cuda")
    buffer.low_latency_dispatch(x, ids, 4, 16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.low_latency_dispatch(x, ids, 4, 16)
    ids[1, 0] = 99
    graph.replay()
    time.sleep(60)


@pytest.mark.gpu_only
def test_a_failure_that_nobody_collects_ends_the_process(device):
    result = run(uncollected)
    assert result.returncode == 1 and "id 99" in result.stderr and "the process ends" in result.stderr, result.stderr


def over_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    buffer = deep_ep.Buffer(dist.new_group([0]), 4 << 20)
    for device in ("cuda", "cpu"):
        round_trip(buffer, Batch((9,)), device)
    dist.destroy_process_group()


@pytest.mark.gpu_only
def test_an_nccl_group_serves_both_devices(device):
    result = run(over_nccl)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_buffers_leak_no_descriptor():
    def descriptors_after_a_group():
        on_threads(lambda buffer: round_trip(buffer, Batch((4, 4)), "cpu"), local_buffers(2))
        return len(os.listdir("/proc/self/fd"))

    gc.collect()
    gc.disable()
    try:
        first = descriptors_after_a_group()
        assert min(descriptors_after_a_group() for _ in range(3)) <= first
    finally:
        gc.enable()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
