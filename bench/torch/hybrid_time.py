"""Times HybridEPBuffer's calls against a paced link, by the method of `shunter bench --link-rate`.

Eight ranks take turns on one GPU. Each signal that a rank gives comes back as its peers', whose earlier turns have left
their data. The rank that receives the most is timed with a cold cache, and its results are checked.
"""

import argparse
import functools
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from deep_ep import hybrid_ep_buffer
from shunter import _library

RANKS, TOKENS, HIDDEN, TOPK, EXPERTS, ALIGN, SAMPLES = 8, 4096, 7168, 8, 256, 128, 21
LOCAL, ROOM, DEVICE = EXPERTS // RANKS, TOKENS * TOPK * 5 // 4, "cuda"
Results = list[tuple[Any, ...]]


def join(sms: int) -> list[Any]:
    """Returns the buffers of all ranks, which meet as threads."""
    messages: list[Any] = [None] * RANKS
    barrier = threading.Barrier(RANKS)

    def all_gather(rank: int, mine: Any) -> list[Any]:
        messages[rank] = mine
        barrier.wait()
        everyone = list(messages)
        barrier.wait()
        return everyone

    def buffer(rank: int) -> Any:
        group = SimpleNamespace(rank=lambda: rank, size=lambda: RANKS)
        return hybrid_ep_buffer.HybridEPBuffer(group, HIDDEN, TOKENS, LOCAL, False, sms, sms)

    with (
        mock.patch.object(hybrid_ep_buffer, "gather_through", lambda of: functools.partial(all_gather, of.rank())),
        mock.patch.object(_library, "control", functools.partial(_library.control, InTurn=True)),
        ThreadPoolExecutor(RANKS) as threads,
    ):
        return list(threads.map(buffer, range(RANKS)))


def microseconds(call: Callable[[], object]) -> float:
    """Times a call on the GPU's clock. It is queued behind other work, as far as it can be without waiting."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call, unused-ignore]
    torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    torch.cuda._sleep(4_000_000)  # type: ignore[no-untyped-call, unused-ignore]
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end))


class Layer:
    """The inputs of all ranks, and the turns that those take."""

    def __init__(self, rate: float, sms: int) -> None:
        self.rate, self.buffers = rate, join(sms)
        # Sums of small integers are exact.
        self.x = torch.randint(-8, 9, (RANKS, TOKENS, HIDDEN), dtype=torch.int8, device=DEVICE).bfloat16()
        self.probs = torch.rand(RANKS, TOKENS, EXPERTS, device=DEVICE)
        self.ids = self.probs.topk(TOPK).indices
        self.chosen = torch.zeros_like(self.probs, dtype=torch.bool).scatter_(2, self.ids, True)
        sent = self.chosen.view(RANKS, TOKENS, RANKS, LOCAL).any(3).sum(1)
        received = sent.sum(0) - sent.diagonal()
        self.timed, self.link_rows = int(received.argmax()), int(received.max())

    def request(self, verb: str, rank: int) -> None:
        group = self.buffers[rank]._groups.first
        group.wait()
        _library.control(verb, Number=group.number, LinkRate=self.rate)

    def run(self, name: str, row_bytes: int, call: Callable[[Any, int], Any]) -> Results:
        """Times a call, and returns the results of all ranks. Each finds the data of all others in its second turn."""
        results: Results = [()] * RANKS
        for rank in range(RANKS):
            self.request("pace", rank)

        def turn(rank: int) -> None:
            results[rank] = call(self.buffers[rank], rank)

        def sample(rank: int) -> float:
            self.request("rewind", rank)
            took = microseconds(lambda: turn(rank))
            self.buffers[rank].runtime.check()
            return took

        for rank in 2 * [*range(RANKS)]:
            sample(rank)
        took = statistics.median(sample(self.timed) for _ in range(SAMPLES))
        link = 1e6 * self.link_rows * row_bytes / self.rate
        print(f"{name:44} {took:8.1f} {link:8.1f} {took / link:6.3f}", flush=True)
        return results

    def dispatch(self, name: str, x: Tensor, options: Callable[[int], dict[str, Any]]) -> Results:
        row_bytes = x[0, 0].nbytes + (x.itemsize == 1) * HIDDEN // 32 + 12 * TOPK
        given = [{"hidden": x[rank], "pad_multiple": ALIGN, **options(rank)} for rank in range(RANKS)]
        results = self.run(name, row_bytes, lambda buffer, rank: buffer.dispatch_with_permute(**given[rank]))
        rows, weights, _, counts, _ = results[self.timed]
        first = 0
        for expert, padded in enumerate(counts.tolist(), self.timed * LOCAL):
            chosen = self.chosen[..., expert]
            used = slice(first, first + int(chosen.sum()))
            check(name, rows[used], x[chosen])
            if weights is not None:
                check(name, weights[used], self.probs[..., expert][chosen])
            first += padded
        return results

    def combine(self, name: str, delivered: Results, with_probs: bool) -> None:
        def call(buffer: Any, rank: int) -> Any:
            rows, weights, *_, handle = delivered[rank]
            return buffer.combine_with_unpermute(hidden=rows, probs=weights if with_probs else None, handle=handle)

        y, probs = self.run(name, 2 * HIDDEN, call)[self.timed]
        check(name, y, TOPK * self.x[self.timed])
        if with_probs:
            check(name, probs, (self.probs * self.chosen)[self.timed])


def check(name: str, got: Tensor, wanted: Tensor) -> None:
    if not torch.equal(got, wanted):
        raise SystemExit(f"wrong result: {name}")


def measure(layer: Layer) -> None:
    fixed = {"non_blocking": True, "num_permuted_tokens": ROOM}

    def by_ids(rank: int) -> dict[str, Any]:
        return {"topk_idx": layer.ids[rank].short(), "num_of_experts": EXPERTS, "probs": layer.probs[rank]}

    def by_map(rank: int) -> dict[str, Any]:
        routing_map, _ = hybrid_ep_buffer.indices_to_map(layer.ids[rank], None, TOKENS, EXPERTS)
        return {"routing_map": routing_map, "probs": layer.probs[rank], **fixed}

    def with_scales(rank: int) -> dict[str, Any]:
        return {"scaling_factor": torch.ones(TOKENS, HIDDEN // 128, device=DEVICE), **by_ids(rank), **fixed}

    for name, x, options in (
        ("dispatch, blocking, by ids", layer.x, by_ids),
        ("dispatch of FP8, non-blocking, by ids", layer.x.to(torch.int8).view(torch.uint8), with_scales),
        ("dispatch, non-blocking, by a map", layer.x, by_map),
        ("dispatch, non-blocking, by ids", layer.x, lambda rank: by_ids(rank) | fixed),
    ):
        delivered = layer.dispatch(name, x, options)
    layer.dispatch("dispatch along a handle", layer.x, lambda rank: {"handle": delivered[rank][-1]})
    layer.combine("combine", delivered, False)
    layer.combine("combine with probs", delivered, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link-rate", type=float, default=370, help="the link's rate in GB/s")
    parser.add_argument("--sms", type=int, default=0, help="the limit on SMs, if any")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name():44} {'call, us':>8} {'link, us':>8} {'ratio':>6}")
    measure(Layer(options.link_rate * 1e9, options.sms))


if __name__ == "__main__":
    main()
