"""The program that docs/tutorial.md builds. A test keeps the two the same."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shunter

EXPERTS, TOP_K, HIDDEN, TOKENS = 8, 2, 64, 32

dist.init_process_group("gloo")
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
group = shunter.ExpertGroup(experts=EXPERTS)


def say(text: str) -> None:
    if group.rank == 0:
        print(text, flush=True)


say(f"rank 0 of {group.size} holds the experts {list(group.local_experts)}")

torch.manual_seed(0)
all_experts = (torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5).to(group.device)
my_experts = nn.Parameter(all_experts[list(group.local_experts)])
router = nn.Linear(HIDDEN, EXPERTS, bias=False).to(group.device)

torch.manual_seed(1 + group.rank)
x = torch.randn(TOKENS, HIDDEN).to(group.device)


def layer(x: Tensor) -> Tensor:
    weights, ids = router(x).softmax(dim=1).topk(TOP_K)
    routed = group.dispatch(x, ids, weights)
    inputs = routed.rows.tensor_split(routed.ends[:-1].tolist())
    outputs = [rows @ matrix for rows, matrix in zip(inputs, my_experts, strict=True)]
    return group.combine(torch.cat(outputs), routed)


weights, ids = router(x).softmax(dim=1).topk(TOP_K)
unsplit = torch.einsum("tk,th,tkhw->tw", weights, x, all_experts[ids])
torch.testing.assert_close(layer(x), unsplit, atol=1e-4, rtol=1e-4)
say("the output matches the unsplit layer")

optimizer = torch.optim.Adam([my_experts, router.weight], lr=0.02)
losses = []
for _ in range(30):
    loss = nn.functional.mse_loss(layer(x), x)
    torch.autograd.backward(loss / group.size)
    dist.all_reduce(router.weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10
say("training cut the loss to less than a tenth")

if group.rank == 1:
    ids[0, 0] = 99
try:
    group.dispatch(x, ids, weights)
except shunter.RefusedError as error:
    say(f"the call was refused because of the ranks {list(error.ranks)}")
assert layer(x).isfinite().all()
say("the group still works")

group.close()
dist.destroy_process_group()
