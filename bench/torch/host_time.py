"""Times what the host spends in each call that does not wait, Python included.

Those are the low-latency calls, and the second API's without the host's sync.

One rank makes the calls, since their number and their launches do not depend on the ranks of a node. On a GPU that
is the host's time alone. On the CPU the call also moves the rows, so use a tiny shape there.
"""

import argparse
import collections
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import deep_ep

MODES: dict[str, dict[str, Any]] = {"whole": {}, "hook": {"return_recv_hook": True}, "async": {"async_finish": True}}
# Each has a class, the keywords of its dispatch alone, and those of both calls.
V2_MODES: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "v2.1": (deep_ep.ElasticBuffer, {}, {}),
    "v2.5": (deep_ep.EPBuffer, {}, {}),
    "v2.5 expand": (deep_ep.EPBuffer, {"do_expand": True}, {}),
    "v2.5 async": (deep_ep.EPBuffer, {}, {"async_with_compute_stream": True}),
    "v2.5 aside": (deep_ep.EPBuffer, {}, {"async_with_compute_stream": True, "allocate_on_comm_stream": True}),
}
WARM_UP = 50


def measure(buffer: deep_ep.Buffer, device: str, options: argparse.Namespace, mode: str) -> dict[str, list[int]]:
    """Returns the nanoseconds of each call, and of the hook or the wait that follows it."""
    x = torch.randn(options.tokens, options.hidden, device=device).bfloat16()
    weights, ids = torch.rand(options.tokens, options.experts, device=device).topk(options.topk)
    returned = x.new_zeros(options.experts, options.tokens, options.hidden)
    times, now, keywords = collections.defaultdict(list), time.perf_counter_ns, MODES[mode]

    def finish(name: str, elapsed: int, event: deep_ep.EventOverlap, hook: Any) -> None:
        times[name].append(elapsed)
        if mode != "whole":
            start = now()
            (hook or event.current_stream_wait)()
            times[f"  then its {'hook' if hook else 'wait'} ({name})"].append(now() - start)

    for turn in range(WARM_UP + options.iterations):
        # A full launch queue would make the host wait for the GPU.
        if device == "cuda" and turn % 16 == 0:
            torch.cuda.synchronize()
        start = now()
        dispatched = buffer.low_latency_dispatch(x, ids, options.tokens, options.experts, **keywords)
        finish("dispatch", now() - start, *dispatched[3:])
        start = now()
        combined = buffer.low_latency_combine(returned, ids, weights, dispatched[2], **keywords)
        finish("combine", now() - start, *combined[1:])
        del dispatched, combined
    return {name: taken[WARM_UP:] for name, taken in times.items()}


def measure_v2(device: str, options: argparse.Namespace, mode: str) -> dict[str, list[int]]:
    """Returns the nanoseconds of each call of the second API."""
    kind, layout, keywords = V2_MODES[mode]
    buffer = kind(dist.group.WORLD, 256 << 20, num_max_tokens_per_rank=options.tokens)
    x = torch.randn(options.tokens, options.hidden, device=device).bfloat16()
    weights, ids = torch.rand(options.tokens, options.experts, device=device).topk(options.topk)
    times, now = collections.defaultdict(list), time.perf_counter_ns
    routing = {"num_experts": options.experts, "do_cpu_sync": False, **layout, **keywords}
    for turn in range(WARM_UP + options.iterations):
        if device == "cuda" and turn % 16 == 0:
            torch.cuda.synchronize()
        start = now()
        dispatched = buffer.dispatch(x, ids, weights, **routing)
        times["dispatch"].append(now() - start)
        with dispatched[4]:
            pass
        start = now()
        combined = buffer.combine(dispatched[0], dispatched[3], **keywords)
        times["combine"].append(now() - start)
        with combined[2]:
            del dispatched, combined
    return {name: taken[WARM_UP:] for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 128, "hidden": 7168, "topk": 8, "experts": 256, "iterations": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined, unused-ignore]
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, 256 << 20, low_latency_mode=True)
    assert buffer.runtime is not None
    device = "cuda" if buffer.runtime.get_local_device_id() >= 0 else "cpu"
    print(f"host time in microseconds on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"{'mode':11} {'call':28} {'median':>7} {'p99':>7}")
    with torch.inference_mode():
        for mode in (*MODES, *V2_MODES):
            times = measure(buffer, device, options, mode) if mode in MODES else measure_v2(device, options, mode)
            for name, taken in times.items():
                p99 = statistics.quantiles(taken, n=100)[-1]
                print(f"{mode:11} {name:28} {statistics.median(taken) / 1e3:7.1f} {p99 / 1e3:7.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
