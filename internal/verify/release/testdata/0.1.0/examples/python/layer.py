# torchrun --standalone --nproc-per-node 2 examples/python/layer.py
import torch

import shunter

torch.distributed.init_process_group("gloo")
group = shunter.ExpertGroup(experts=8)
with group.device:
    mine = torch.randn(len(group.local_experts), 512, 512, dtype=torch.bfloat16, requires_grad=True)
    x = torch.randn(64, 512, dtype=torch.bfloat16)
    weights, ids = torch.randn(64, 8).softmax(dim=1).topk(2)

routed = group.dispatch(x, ids, weights)  # this rank's rows, grouped by expert
y = group.combine(torch.nn.functional.grouped_mm(routed.rows, mine, offs=routed.ends), routed)
y.sum().backward()
