"""Runs test functions on the ranks of a gloo group, whose processes serve one test after another."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import shunter

SIZE = 4
DEADLINE = 120


def variables(**values):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in values.items()})


def full(*values, **options):
    """Returns a test's parameters, marked to run from the full tier on."""
    return pytest.param(*values, marks=pytest.mark.tier("full"), **options)


class Rank:
    """What a test knows of the rank that runs it."""

    def __init__(self, number):
        self.number, self.size, self.group = number, dist.get_world_size(), dist.group.WORLD
        self.device = None
        self._buffers, self._groups = {}, {}

    def buffer(self, nodes=1, heap=32 << 20):
        """Returns a Buffer that tests share, so they must leave it in working order."""
        if (nodes, heap) not in self._buffers:
            with variables(SHUNTER_RANKS_PER_NODE=SIZE // nodes):
                self._buffers[nodes, heap] = deep_ep.Buffer(self.group, heap, low_latency_mode=True)
        return self._buffers[nodes, heap]

    def unified(self, nodes=1, kind=deep_ep.ElasticBuffer, **options):
        """Is like buffer, for the second API."""
        key = nodes, kind, *options.items()
        if key not in self._buffers:
            with variables(SHUNTER_RANKS_PER_NODE=SIZE // nodes):
                self._buffers[key] = kind(self.group, num_max_tokens_per_rank=32, hidden=256, **options)
        return self._buffers[key]

    def hybrid(self, nodes=1):
        """Is like buffer, for HybridEPBuffer. The ranks give different sizes, as Megatron-LM's may."""
        key = nodes, self.device
        if key not in self._buffers:
            with self.settings(SIZE // nodes):
                self._buffers[key] = deep_ep.HybridEPBuffer(self.group, 256, 29 + self.number, 4)
        return self._buffers[key]

    def native(self, nodes=1, experts=16):
        """Is like buffer, for the native API."""
        key = nodes, experts, self.device
        if key not in self._groups:
            with self.settings(SIZE // nodes):
                self._groups[key] = shunter.ExpertGroup(experts)
        return self._groups[key]

    def settings(self, ranks_per_node):
        """Returns a context within which new groups are on the test's device."""
        return variables(SHUNTER_RANKS_PER_NODE=ranks_per_node, SHUNTER_DEVICE=self.device.type, SHUNTER_HEAP="32MB")

    def settle(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def check(self):
        self.settle()
        for buffer in self._buffers.values():
            buffer.runtime.check()
        for group in self._groups.values():
            group.check()


def serve(number, store, pipe, size=SIZE, backend="gloo"):
    torch.set_num_threads(1)
    # Otherwise each collection, and the exit, would go through all the objects that PyTorch has made.
    gc.freeze()
    os.environ.setdefault("SHUNTER_TIMEOUT", "30")
    dist.init_process_group(backend, init_method=f"file://{store}", rank=number, world_size=size)
    rank = Rank(number)
    with contextlib.suppress(EOFError):
        while True:
            module, name, device, arguments = pipe.recv()
            rank.device = torch.device(device)
            # If the test does not finish, its output then shows where each rank stands.
            faulthandler.dump_traceback_later(DEADLINE - 5)
            try:
                getattr(importlib.import_module(module), name)(rank, **arguments)
                rank.check()
                pipe.send(None)
            except BaseException:
                pipe.send(traceback.format_exc())
            faulthandler.cancel_dump_traceback_later()


class Pool:
    """Starts the ranks on first use, and again after a failure."""

    def __init__(self):
        self._processes, self._pipes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for number in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(number, f"{self._folder.name}/store", theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, device, arguments):
        """Returns what went wrong, or None."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, device, arguments))
        waiting, failures = list(self._pipes), []
        # After one rank's failure, the others may be waiting for it.
        while waiting and (ready := multiprocessing.connection.wait(waiting, 2 if failures else DEADLINE)):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {self._pipes.index(pipe)}: {failure}")
        failures += [f"rank {self._pipes.index(pipe)} did not finish" for pipe in waiting]
        if failures:
            self.stop(0)
        return "\n".join(failures) or None

    def stop(self, patience):
        """Returns the exit codes of the ranks, none of which has destroyed its shared Buffers."""
        processes, pipes, self._processes, self._pipes = self._processes, self._pipes, [], []
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(patience)
            process.kill()
            process.join()
        if processes:
            self._folder.cleanup()
        return [process.exitcode for process in processes]


class Comm:
    """Stands in for an MPI communicator whose ranks are threads."""

    def __init__(self, rank, messages, barrier):
        self._rank, self._messages, self._barrier = rank, messages, barrier

    def Get_rank(self):
        return self._rank

    def Get_size(self):
        return len(self._messages)

    def allgather(self, mine):
        self._messages[self._rank] = mine
        self._barrier.wait()
        everyone = list(self._messages)
        self._barrier.wait()
        return everyone


def on_threads(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def local_buffers(size, heap=4 << 20, shrink=False, **settings):
    """Returns all ranks of a group, on the CPU unless the settings say otherwise."""
    messages, barrier = [None] * size, threading.Barrier(size, timeout=DEADLINE)
    comms = [Comm(rank, messages, barrier) for rank in range(size)]
    with variables(**{"SHUNTER_DEVICE": "cpu", **settings}):
        options = {"explicitly_destroy": True, "enable_shrink": shrink}
        return on_threads(lambda comm: deep_ep.Buffer(None, heap, comm=comm, **options), comms)
