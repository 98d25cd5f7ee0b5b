"""Runs one of DeepEP v1.2.1's own tests on Shunter, from a checkout that it leaves unchanged.

    python run_deep_ep.py CHECKOUT intranode|internode|low_latency [THE TEST'S OWN ARGUMENTS]

All ranks share the first GPU, or run on the CPU if there is none. Only the tests' set-up and timing helpers are
replaced. The internode test gets two nodes on this host, between which rows take the network.
"""

import argparse
import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import adapt
from torch.multiprocessing.spawn import spawn


def run_rank(rank: int, script: Path, nodes: int, port: int, per_node: int, arguments: argparse.Namespace) -> None:
    adapt.require_shunter()
    import deep_ep

    size = nodes * per_node
    os.environ.update(RANK=str(rank // per_node), SHUNTER_RANKS_PER_NODE=str(per_node))

    def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, Any]:
        return rank, size, adapt.join_like_deep_ep(rank, size, port)

    sys.path.insert(0, str(script.parent))
    vars(importlib.import_module("utils")).update(
        init_dist=init_dist, bench=adapt.bench, bench_kineto=adapt.bench_kineto
    )
    adapt.stage_collectives()
    remapped = adapt.OnCPU() if adapt.choose_device() == "cpu" else contextlib.nullcontext()
    with remapped, adapt.audit(deep_ep.Buffer, rank, nodes):
        importlib.import_module(script.stem).test_loop(rank % per_node, per_node, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, help="the default is 2 for internode, and otherwise 1")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("test", choices=["intranode", "internode", "low_latency"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    script = (options.checkout / "tests" / f"test_{options.test}.py").resolve()
    if not script.is_file():
        parser.error(f"{script} does not exist; give a checkout of DeepEP at the tag v1.2.1")
    nodes = options.nodes or (2 if options.test == "internode" else 1)
    os.environ["WORLD_SIZE"] = str(nodes)
    adapt.write_no_bytecode()
    per_node, arguments = adapt.arguments_of(script, options.arguments)
    with adapt.reserved_port() as port:
        spawn(run_rank, (script, nodes, port, per_node, arguments), nprocs=nodes * per_node)
    print(f"{script.name} passed on {nodes} x {per_node} ranks, on {adapt.choose_device()}; its timings mean nothing")


if __name__ == "__main__":
    main()
