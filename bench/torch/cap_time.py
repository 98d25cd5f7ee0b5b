"""Times the second API's dispatch and combine on a GPU without the host's sync, for several caps and token counts.

One rank replays a graph of both calls, so no time of the host's is counted.
"""

import argparse
import statistics

import torch
import torch.distributed as dist

import deep_ep

CAPS, TOKENS, REPLAYS = (128, 4096), (8, 128, 4096), 21


def microseconds(buffer: deep_ep.ElasticBuffer, tokens: int, options: argparse.Namespace) -> float:
    x = torch.randn(tokens, options.hidden, device="cuda").bfloat16()
    weights, ids = torch.rand(tokens, options.experts, device="cuda").topk(options.topk)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dispatched = buffer.dispatch(x, ids, weights, num_experts=options.experts, do_cpu_sync=False)
        combined = buffer.combine(dispatched[0], dispatched[3])[0]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]  # type: ignore[no-untyped-call, unused-ignore]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    assert torch.equal(combined, x)
    return statistics.median(1e3 * float(marks[i].elapsed_time(marks[i + 1])) for i in range(REPLAYS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 7168, "topk": 8, "experts": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined, unused-ignore]
    print(f"dispatch and combine on {torch.cuda.get_device_name()}")
    for cap in CAPS:
        shape = {"num_max_tokens_per_rank": cap, "hidden": options.hidden, "num_topk": options.topk}
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, **shape)
        for tokens in TOKENS:
            if tokens <= cap:
                print(f"cap {cap:5}, {tokens:5} tokens: {microseconds(buffer, tokens, options):7.1f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
