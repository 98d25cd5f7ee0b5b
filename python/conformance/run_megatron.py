"""Takes a layer forward and backward through Megatron-LM's unchanged fused_a2a.py, and compares with plain PyTorch."""

import runpy
import sys
import types
from pathlib import Path
from typing import Any

import adapt
import torch
import torch.distributed as dist

WRAPPER = "megatron/core/transformer/moe/fused_a2a.py"
HIDDEN, TOPK, EXPERTS_PER_RANK = 1024, 4, 4


def load(path: Path) -> dict[str, Any]:
    """Runs the wrapper without the rest of Megatron-LM, from which it needs one decorator."""
    for name in ("megatron", "megatron.core", "megatron.core.utils"):
        sys.modules[name] = types.ModuleType(name)
    vars(sys.modules["megatron.core.utils"])["internal_api"] = lambda function: function
    return runpy.run_path(str(path))


def apply_experts(x: torch.Tensor, ids: torch.Tensor, probs: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Returns the weighted sum of the experts that have a row in gains."""
    shares = [(probs * (ids == expert)).sum(dim=1, keepdim=True) for expert in range(len(gains))]
    rows = x.float()
    return torch.stack([share * torch.tanh(rows * gain) for share, gain in zip(shares, gains, strict=True)]).sum(dim=0)


def run_rank(rank: int, size: int, path: Path) -> None:
    wrapper, device, experts = load(path), adapt.choose_device(), size * EXPERTS_PER_RANK
    assert wrapper["HAVE_DEEP_EP"]
    wrapper["set_deepep_num_sms"](16)
    group = dist.new_group(list(range(size)))
    mine = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)
    tokens = slice(100 * rank, 100 * (rank + 1))

    for asynchronous, on_comm_stream in ((False, False), (True, False), (True, True)):
        torch.manual_seed(asynchronous + on_comm_stream)
        x, slope = (torch.randn(100 * size, HIDDEN).bfloat16().to(device) for _ in range(2))
        probs, ids = torch.randn(100 * size, experts).to(device).softmax(dim=1).topk(TOPK)
        gains = torch.randn(experts, HIDDEN).to(device)
        whole = [tensor.requires_grad_() for tensor in (x, probs, gains)]
        parts = [tensor.detach().clone().requires_grad_() for tensor in (x[tokens], probs[tokens], gains[mine])]
        want = apply_experts(x, ids, probs, gains)
        want.backward(slope.float())

        options = asynchronous, on_comm_stream
        rows, local_ids, local_probs, counts, handle = wrapper["fused_dispatch"](
            parts[0], ids[tokens], parts[1], experts, group, *options
        )
        results = apply_experts(rows, local_ids, local_probs, parts[2]).bfloat16()
        got, _ = wrapper["fused_combine"](results, group, handle, *options)
        got.backward(slope[tokens])

        assert counts.tolist() == torch.bincount(ids.flatten(), minlength=experts)[mine].tolist()
        torch.testing.assert_close(got.float(), want[tokens], atol=0.005, rtol=0.01)
        for part, tensor, share, slack in zip(parts, whole, (tokens, tokens, mine), (0.02, 1e-3, 1e-3), strict=True):
            assert tensor.grad is not None
            torch.testing.assert_close(part.grad, tensor.grad[share], atol=slack, rtol=slack)


if __name__ == "__main__":
    adapt.check_wrapper(__doc__, "Megatron-LM", WRAPPER, run_rank)
