"""One expert-parallel layer through DeepEP's API, on GPUs or on the CPU.

torchrun --standalone --nproc-per-node 2 examples/python/moe.py
"""

import os

import torch
import torch.distributed as dist

import deep_ep

TOKENS, HIDDEN, TOPK, EXPERTS_PER_RANK = 64, 512, 2, 4


def expert(number: int, rows: torch.Tensor) -> torch.Tensor:
    return torch.tanh(rows.float() + number)


def main() -> None:
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), EXPERTS_PER_RANK * dist.get_world_size()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    buffer = deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes=64 << 20)

    torch.manual_seed(rank)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    weights, ids = torch.randn(TOKENS, experts, device=device).softmax(dim=1).topk(TOPK)

    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    rows, local_ids, local_weights, _, handle, _ = buffer.dispatch(
        x,
        topk_idx=ids,
        topk_weights=weights,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        num_tokens_per_expert=per_expert,
        is_token_in_rank=in_rank,
    )
    assert isinstance(rows, torch.Tensor) and local_ids is not None and local_weights is not None and handle

    results = torch.zeros_like(rows, dtype=torch.float32)
    for local in range(EXPERTS_PER_RANK):
        row, slot = torch.where(local_ids == local)
        results[row] += local_weights[row, slot, None] * expert(rank * EXPERTS_PER_RANK + local, rows[row])
    y, _, _ = buffer.combine(results.bfloat16(), handle)

    unsplit = sum((weights * (ids == e)).sum(dim=1, keepdim=True) * expert(e, x) for e in range(experts))
    torch.testing.assert_close(y.float(), unsplit, atol=0.01, rtol=0.02)
    print(f"rank {rank}: deep_ep {deep_ep.__version__} on {device} matches the unsplit layer\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
