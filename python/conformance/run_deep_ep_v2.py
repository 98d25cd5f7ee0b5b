"""Runs DeepEP 2.1's own tests/elastic/test_ep.py on Shunter, from a checkout that it leaves unchanged.

    python run_deep_ep_v2.py [--nodes N] [--low-latency] CHECKOUT [THE TEST'S OWN ARGUMENTS]

All ranks share the first GPU, or run on the CPU if there is none. The references come from the checkout, and only the
set-up and timing helpers are replaced. --num-processes counts the ranks of one node. Between nodes, which all lie on
this host, rows take the network. --low-latency runs that release's test of the first API instead, which has
--shrink-test.
"""

import argparse
import contextlib
import importlib
import os
import random
import runpy
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import adapt
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

SCRIPT, LOW_LATENCY_SCRIPT = "tests/elastic/test_ep.py", "tests/legacy/test_low_latency.py"


def provide_helpers(checkout: Path, rank: int = 0, size: int = 1, port: int = 0) -> None:
    """Makes the modules of deep_ep.utils importable that serve only tests, which Shunter does not ship."""
    seeds = []

    def init_seed(seed: int) -> None:
        seeds.append(seed)
        torch.manual_seed(seed + rank)
        random.seed(seed + rank)

    def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, Any]:
        group = adapt.join_like_deep_ep(rank, size, port)
        init_seed(seed)
        return rank, size, group

    def dist_print(text: str = "", once_in_node: bool = False) -> None:
        if rank == 0 or not once_in_node:
            print(text, flush=True)

    envs = {"init_dist": init_dist, "init_seed": init_seed, "dist_print": dist_print}
    stand_ins: dict[str, dict[str, Any]] = {
        "envs": {**envs, "get_global_seed": lambda: seeds[-1]},
        "testing": {"bench": adapt.bench, "bench_kineto": adapt.bench_kineto},
    }
    for name, contents in stand_ins.items():
        module = sys.modules[f"deep_ep.utils.{name}"] = types.ModuleType(f"deep_ep.utils.{name}")
        vars(module).update(contents)
    importlib.import_module("deep_ep.utils").__path__.append(str(checkout / "deep_ep/utils"))
    # Every rank would compile the reference's casts, which takes longer than the whole test.
    with mock.patch("torch.compile", lambda **options: lambda function: function):
        importlib.import_module("deep_ep.utils.math")


def run_rank(
    rank: int, checkout: Path, script: str, nodes: int, port: int, per_node: int, arguments: argparse.Namespace
) -> None:
    import deep_ep

    os.environ["SHUNTER_RANKS_PER_NODE"] = str(per_node)
    provide_helpers(checkout, rank, nodes * per_node, port)
    adapt.stage_collectives()
    with (
        adapt.audit(deep_ep.ElasticBuffer if script == SCRIPT else deep_ep.Buffer, rank, nodes),
        contextlib.ExitStack() as stack,
    ):
        if adapt.choose_device() == "cpu":
            stack.enter_context(adapt.OnCPU())
            stack.enter_context(mock.patch("torch.cuda.synchronize", lambda: None))
        runpy.run_path(str(checkout / script))["test_loop"](rank % per_node, per_node, arguments)
    assert not dist.is_initialized(), "the test did not reach its end"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--low-latency", action="store_true")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    checkout, nodes = options.checkout.resolve(), options.nodes
    script = LOW_LATENCY_SCRIPT if options.low_latency else SCRIPT
    if not (checkout / script).is_file():
        parser.error(f"{checkout / script} does not exist; give a checkout of DeepEP at the commit dd758ca")
    adapt.require_shunter()
    adapt.write_no_bytecode()
    provide_helpers(checkout)
    per_node, arguments = adapt.arguments_of(checkout / script, options.arguments)
    with adapt.reserved_port() as port:
        spawn(run_rank, (checkout, script, nodes, port, per_node, arguments), nprocs=nodes * per_node)
    print(f"{script} passed on {nodes} x {per_node} ranks, on {adapt.choose_device()}; its timings mean nothing")


if __name__ == "__main__":
    main()
