"""Takes a layer forward and backward through torchtitan's unchanged deepep.py, and compares with plain PyTorch.

It then does the same for the forward pass of inference, which on a GPU is replayed from a graph.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import adapt
import torch
import torch.distributed as dist

WRAPPER = "torchtitan/distributed/deepep/deepep.py"
HIDDEN, TOPK, EXPERTS_PER_RANK, MOST_TOKENS = 1024, 4, 4, 100


def load(path: Path, device: str) -> Any:
    spec = importlib.util.spec_from_file_location("titan_deepep", path)
    assert spec is not None and spec.loader is not None
    wrapper = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(wrapper)
    if device == "cpu":
        # The wrapper registers its operators for CUDA alone.
        wrapper._lib.impl("dispatch", lambda *arguments: wrapper._dispatch_op_impl(*arguments), "CPU")
        wrapper._lib.impl("combine", lambda *arguments: wrapper._combine_op_impl(*arguments), "CPU")
    return wrapper


def plain_layer(x: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    return (scores[:, :, None] * torch.tanh(x.float()[:, None] * gains[ids])).sum(dim=1)


def titan_layer(
    wrapper: Any, x: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor, gains: torch.Tensor
) -> torch.Tensor:
    experts = len(gains) * dist.get_world_size()
    rows, counts, state = wrapper.dispatch_tokens(
        x, ids, scores, len(gains), experts, num_tokens_per_rank=len(x), cudagraphable=True
    )
    # In inference the rows go on beyond the last expert's, and what becomes of those does not matter.
    owners = torch.bucketize(torch.arange(len(rows), device=x.device), counts.cumsum(0)[:-1], right=True)
    out: torch.Tensor = wrapper.combine_tokens(torch.tanh(rows.float() * gains[owners]).bfloat16(), state)
    wrapper.sync_combine()
    return out


def assert_near(got: torch.Tensor | None, want: torch.Tensor) -> None:
    """Allows for the wrapper's BF16, but not for one wrong row."""
    assert got is not None
    errors = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1).mean()
    assert errors.max() < 0.03, f"row {errors.argmax()} is off by {errors.max():.1%}"


def run_rank(rank: int, size: int, path: Path) -> None:
    device, experts = adapt.choose_device(), size * EXPERTS_PER_RANK
    wrapper = load(path, device)
    buffer = wrapper.get_buffer(dist.group.WORLD, hidden=HIDDEN, num_max_tokens_per_rank=MOST_TOKENS, num_topk=TOPK)
    mine = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)

    for count in (MOST_TOKENS, 37):
        torch.manual_seed(count)
        tokens = slice(count * rank, count * (rank + 1))
        x, slope = (torch.randn(count * size, HIDDEN).bfloat16().to(device) for _ in range(2))
        scores, ids = torch.randn(count * size, experts).to(device).softmax(dim=1).topk(TOPK)
        gains = torch.randn(experts, HIDDEN).to(device)
        whole = [tensor.requires_grad_() for tensor in (x, scores, gains)]
        parts = [tensor.detach().clone().requires_grad_() for tensor in (x[tokens], scores[tokens], gains[mine])]
        want = plain_layer(x, ids, scores, gains)
        want.backward(slope.float())

        inputs = wrapper, parts[0], ids[tokens], parts[1], parts[2]
        got = titan_layer(*inputs)
        got.backward(slope[tokens])
        assert_near(got, want[tokens])
        for part, tensor, share in zip(parts, whole, (tokens, tokens, mine), strict=True):
            assert tensor.grad is not None
            assert_near(part.grad, tensor.grad[share])

        with torch.no_grad():
            assert_near(titan_layer(*inputs), want[tokens])
            if device == "cuda":
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    replayed = titan_layer(*inputs)
                graph.replay()
                assert_near(replayed, want[tokens])
    buffer.runtime.check()


if __name__ == "__main__":
    adapt.check_wrapper(__doc__, "torchtitan", WRAPPER, run_rank)
