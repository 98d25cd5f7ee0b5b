"""Times what HybridEPBuffer adds to the engine's calls on a GPU.

`shunter bench` times the engine against a link. The native API adds no kernel to that, whereas HybridEPBuffer converts
ids, weights and counts. Here one rank replays graphs of both, so the difference is the time of those conversions.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
import shunter

TOKENS, HIDDEN, TOPK, EXPERTS, REPLAYS = 4096, 7168, 8, 32, 41


def microseconds(call: Callable[[], object]) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]  # type: ignore[no-untyped-call, unused-ignore]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * float(marks[i].elapsed_time(marks[i + 1])) for i in range(REPLAYS))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined, unused-ignore]
    x, probs = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16(), torch.rand(TOKENS, EXPERTS, device="cuda")
    weights, ids = probs.topk(TOPK)
    short, rows = ids.short(), TOKENS * TOPK
    hybrid, native = deep_ep.HybridEPBuffer(dist.group.WORLD, HIDDEN, TOKENS, EXPERTS), shunter.ExpertGroup(EXPERTS)

    def hybrid_dispatch() -> tuple[Any, ...]:
        return hybrid.dispatch_with_permute(
            hidden=x, topk_idx=short, probs=probs, non_blocking=True, num_of_experts=EXPERTS, num_permuted_tokens=rows
        )

    def native_dispatch() -> shunter.Routed:
        return native.dispatch(x, ids, weights, max_tokens=TOKENS)

    (delivered, *_, handle), routed = hybrid_dispatch(), native_dispatch()
    print(f"on {torch.cuda.get_device_name()}, in us: HybridEPBuffer, and the native API")
    print(f"dispatch {microseconds(hybrid_dispatch):7.1f} {microseconds(native_dispatch):7.1f}")
    print(
        f"combine  {microseconds(lambda: hybrid.combine_with_unpermute(hidden=delivered, handle=handle)):7.1f} "
        f"{microseconds(lambda: native.combine(routed.rows, routed, weighted=False)):7.1f}"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
