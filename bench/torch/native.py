"""Times the native dispatch and combine against a dispatch by rank with PyTorch's permute and unpermute around it.

Both group the rows by expert, hand them straight back, and return each token's weighted sum. The baseline takes its
sizes from the dispatch's counts, so it waits for the GPU no more often. Each rank is a process, and they take the GPUs
in turn. The two ways take two turns each of several rounds, and a round lasts until its slowest rank ends.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import deep_ep
import shunter


def by_rank(buffer: deep_ep.Buffer, x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    arrived, local_ids, local_weights, counts, handle, _ = buffer.dispatch(
        x, None, per_rank, per_node, in_rank, per_expert, ids, weights
    )
    assert isinstance(arrived, Tensor) and local_ids is not None and local_weights is not None and counts and handle
    # The choices of other ranks' experts are -1, and sort first.
    order = local_ids.flatten().argsort(stable=True)[local_ids.numel() - sum(counts) :]
    origins = order // ids.shape[1]
    rows = arrived.index_select(0, origins)
    rows *= local_weights.flatten()[order].bfloat16().unsqueeze(1)
    return buffer.combine(torch.zeros_like(arrived).index_add_(0, origins, rows), handle)[0]


def natively(group: shunter.ExpertGroup, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    routed = group.dispatch(x, ids, weights)
    return group.combine(routed.rows, routed)


def run_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=options.ranks)
    group, buffer = shunter.ExpertGroup(options.experts), deep_ep.Buffer(dist.group.WORLD, 1 << 30)
    torch.manual_seed(rank)
    x = torch.randn(options.tokens, options.hidden, device=group.device).bfloat16()
    scores, ids = torch.rand(options.tokens, options.experts, device=group.device).topk(options.topk)
    weights = scores.softmax(dim=1)
    ways: dict[str, Callable[[], Tensor]] = {
        "by rank and PyTorch": lambda: by_rank(buffer, x, ids, weights, options.experts),
        "native": lambda: natively(group, x, ids, weights),
    }

    def timed(way: Callable[[], Tensor]) -> list[float]:
        dist.barrier()
        start, busy = time.perf_counter(), time.process_time()
        way()
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        elapsed = torch.tensor([time.perf_counter() - start, time.process_time() - busy])
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return (1e3 * elapsed).tolist()

    times: dict[str, list[list[float]]] = {name: [] for name in ways}
    for name, way in 2 * list(ways.items()):
        # A token's weights add up to 1.
        torch.testing.assert_close(way(), x, rtol=options.topk * 2**-7, atol=1e-6)
        times[name] += [timed(way) for _ in range(options.rounds)]
    if rank == 0:
        print(f"{options.ranks} ranks on {group.device.type}")
        medians = []
        for name, taken in times.items():
            wall, processor = zip(*taken, strict=True)
            medians.append(statistics.median(wall))
            print(
                f"{name}: median {medians[-1]:.2f} ms ({min(wall):.2f} to {max(wall):.2f}), "
                f"processor time {statistics.median(processor):.2f} ms"
            )
        print(f"speed-up: {medians[0] / medians[1]:.2f}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 2, "tokens": 4096, "hidden": 7168, "topk": 8, "experts": 256, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(vars(options).values()) < 1 or options.topk > options.experts or options.experts % options.ranks != 0:
        parser.error("every number must be positive, and --experts at least --topk and a multiple of --ranks")
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (f"{folder}/store", options), nprocs=options.ranks)


if __name__ == "__main__":
    main()
