"""The shortest expert-parallel layer, on GPUs or on the CPU. It checks its result against an unsplit layer.

torchrun --standalone --nproc-per-node 2 examples/python/layer.py
"""

import os

import torch

import shunter

torch.distributed.init_process_group("gloo")
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
group = shunter.ExpertGroup(experts=8)

with group.device:  # The current GPU, or the CPU.
    torch.manual_seed(0)  # Every rank draws the same experts, and keeps its own.
    experts = torch.randn(8, 512, 512, dtype=torch.bfloat16) / 512**0.5
    mine = experts[list(group.local_experts)].requires_grad_()
    torch.manual_seed(1 + group.rank)  # Every rank has other tokens.
    x = torch.randn(64, 512, dtype=torch.bfloat16)
    weights, ids = torch.randn(64, 8).softmax(dim=1).topk(2)

routed = group.dispatch(x, ids, weights)  # Sends each token to the ranks of its experts.
rows = torch.nn.functional.grouped_mm(routed.rows, mine, offs=routed.ends)
y = group.combine(rows, routed)  # Returns the weighted sum of each token's rows.
y.sum().backward()

unsplit = sum((weights * (ids == e)).sum(dim=1, keepdim=True) * (x @ experts[e]) for e in range(8))
torch.testing.assert_close(y.float(), unsplit, atol=0.02, rtol=0.02)
print(f"rank {group.rank} on {group.device}: all {len(y)} tokens match the unsplit layer\n", end="")
