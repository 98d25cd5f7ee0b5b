"""Runs one of DeepEP v1.2.1's own tests on Shunter, from a checkout that it leaves unchanged.

    python run_deep_ep.py CHECKOUT intranode|internode|low_latency [THE TEST'S OWN ARGUMENTS]

All ranks share the first GPU, or run on the CPU if there is none. Only the tests' set-up and timing helpers are
replaced. The internode test gets two nodes on this host, between which rows take the network.
"""

import argparse
import contextlib
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import adapt
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

# The timing helpers make each call once, so that every Config still runs, and report this.
SECONDS = 1e-3


def bench(function: Callable[[], Any], *arguments: Any, **keywords: Any) -> tuple[float, float, float]:
    function()
    return SECONDS, SECONDS, SECONDS


def bench_kineto(
    function: Callable[[], Any], kernel_names: Any, *arguments: Any, num_kernels_per_period: int = 1, **keywords: Any
) -> Any:
    function()
    each = SECONDS if num_kernels_per_period == 1 else [SECONDS] * num_kernels_per_period
    return each if isinstance(kernel_names, str) else [each] * len(kernel_names)


def run_rank(rank: int, script: Path, nodes: int, port: int, per_node: int, arguments: argparse.Namespace) -> None:
    adapt.require_shunter()
    import deep_ep

    device, size, sent = adapt.choose_device(), nodes * per_node, []
    os.environ.update(RANK=str(rank // per_node), SHUNTER_RANKS_PER_NODE=str(per_node))

    def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, Any]:
        adapt.join_gloo(rank, size, port)
        torch.set_default_dtype(torch.bfloat16)
        if device == "cuda":
            torch.set_default_device(device)
        return rank, size, dist.new_group(list(range(size)))

    def destroy(buffer: deep_ep.Buffer, original: Callable[[deep_ep.Buffer], None] = deep_ep.Buffer.destroy) -> None:
        assert buffer.runtime is not None
        if device == "cuda":
            torch.cuda.synchronize()
        # The tuning sweeps do not look at their results.
        buffer.runtime.check()
        sent.append(buffer.runtime.network_bytes())
        original(buffer)

    sys.path.insert(0, str(script.parent))
    vars(importlib.import_module("utils")).update(init_dist=init_dist, bench=bench, bench_kineto=bench_kineto)
    adapt.stage_collectives()
    remapped = adapt.OnCPU() if device == "cpu" else contextlib.nullcontext()
    with remapped, mock.patch.object(deep_ep.Buffer, "destroy", destroy):
        importlib.import_module(script.stem).test_loop(rank % per_node, per_node, arguments)
    if nodes > 1:
        assert sum(sent) > 0, "no bytes took the network"
        print(f"rank {rank} sent {sum(sent)} bytes over the network\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("test", choices=["intranode", "internode", "low_latency"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    script = (options.checkout / "tests" / f"test_{options.test}.py").resolve()
    if not script.is_file():
        parser.error(f"{script} does not exist; give a checkout of DeepEP at the tag v1.2.1")
    nodes = 2 if options.test == "internode" else 1
    os.environ.update(WORLD_SIZE=str(nodes), PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True

    # The script parses its own arguments. Its ranks are started from here, so that they get the adaptations.
    with (
        mock.patch("torch.multiprocessing.spawn") as launch,
        mock.patch("sys.argv", [str(script), *options.arguments]),
        mock.patch("sys.path", [str(script.parent), *sys.path]),
    ):
        runpy.run_path(str(script), run_name="__main__")
    per_node, arguments = launch.call_args.kwargs["args"]
    spawn(run_rank, (script, nodes, adapt.free_port(), per_node, arguments), nprocs=nodes * per_node)
    print(f"{script.name} passed on {nodes} x {per_node} ranks, on {adapt.choose_device()}; its timings mean nothing")


if __name__ == "__main__":
    main()
