"""Times layout, dispatch and combine on the CPU against the usual PyTorch code over gloo.

Both send a token once to each of its ranks, with its ids and weights, and allocate their outputs in every round. They
take two turns each of several rounds, and a round lasts until its slower rank ends.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import deep_ep


def with_pytorch(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> torch.Tensor:
    ranks = dist.get_world_size()
    goes = torch.zeros(ranks, len(x), dtype=torch.bool).scatter_(0, ids.T // (experts // ranks), True)
    order, outgoing = goes.nonzero()[:, 1], goes.sum(dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    sent, received = outgoing.tolist(), incoming.tolist()

    def exchange(rows: torch.Tensor, to: list[int], back: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(back), rows.shape[1])
        dist.all_to_all_single(arrived, rows, back, to)
        return arrived

    rows, _, _ = (exchange(part.index_select(0, order), sent, received) for part in (x, ids, weights))
    return torch.zeros_like(x).index_add_(0, order, exchange(rows, received, sent))


def with_shunter(
    buffer: deep_ep.Buffer, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int
) -> torch.Tensor:
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    rows, _, _, _, handle, _ = buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, ids, weights)
    assert isinstance(rows, torch.Tensor) and handle is not None
    return buffer.combine(rows, handle)[0]


def run_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    os.environ["SHUNTER_DEVICE"] = "cpu"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=options.ranks)
    buffer = deep_ep.Buffer(dist.group.WORLD, 64 << 20)
    torch.manual_seed(rank)
    x = torch.randn(options.tokens, options.hidden).bfloat16()
    weights, ids = torch.rand(options.tokens, options.experts).topk(options.topk)
    ways: dict[str, Callable[[], torch.Tensor]] = {
        "PyTorch": lambda: with_pytorch(x, ids, weights, options.experts),
        "Shunter": lambda: with_shunter(buffer, x, ids, weights, options.experts),
    }
    torch.testing.assert_close(ways["Shunter"](), ways["PyTorch"]())

    times: dict[str, list[list[float]]] = {name: [] for name in ways}
    for name, way in 2 * list(ways.items()):
        way()
        for _ in range(options.rounds):
            dist.barrier()
            start, busy = time.perf_counter(), time.process_time()
            way()
            elapsed = torch.tensor([time.perf_counter() - start, time.process_time() - busy])
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            times[name].append((1e3 * elapsed).tolist())
    if rank == 0:
        medians = {}
        for name, taken in times.items():
            wall, processor = zip(*taken, strict=True)
            medians[name] = statistics.median(wall)
            print(
                f"{name}: median {medians[name]:.1f} ms ({min(wall):.1f} to {max(wall):.1f}), "
                f"processor time {statistics.median(processor):.1f} ms"
            )
        print(f"speed-up: {medians['PyTorch'] / medians['Shunter']:.1f}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 2, "tokens": 4096, "hidden": 7168, "topk": 8, "experts": 256, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.experts % options.ranks != 0:
        parser.error("--experts must be a multiple of --ranks")
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (f"{folder}/store", options), nprocs=options.ranks)


if __name__ == "__main__":
    main()
