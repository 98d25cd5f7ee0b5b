"""Times a training step of a Transformers model with Shunter and with the stock all_to_all, side by side.

torchrun --standalone --nproc-per-node 2 bench/torch/model_step.py [--width 768]

The model is one Qwen3-MoE decoder layer in BF16, loaded with FSDP, on one machine. Its attention and its vocabulary are
small. A step is a forward pass, a backward pass and AdamW, and the two take their steps in turn.

Without AVX-512, PyTorch's BF16 products are so slow on a CPU that they hide all else. Use --dtype float32 there.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import shunter.models  # noqa: F401


def write_model(folder: str, options: argparse.Namespace) -> None:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=1,
        hidden_size=options.hidden,
        num_experts=options.experts,
        num_experts_per_tok=options.topk,
        moe_intermediate_size=options.width,
        num_attention_heads=options.heads,
        num_key_value_heads=options.heads,
        head_dim=64,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=options.dtype).save_pretrained(folder)


def prepare(folder: str, name: str, options: argparse.Namespace) -> Callable[[], torch.Tensor]:
    """Returns a function that takes a step, and returns the logits."""
    ranks = dist.get_world_size()
    split = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation=name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=split).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    random = torch.Generator().manual_seed(dist.get_rank())
    batch = torch.randint(256, (options.tokens // options.length, options.length), generator=random).to(model.device)

    def step() -> torch.Tensor:
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        logits: torch.Tensor = output.logits.detach()
        return logits

    return step


def settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"hidden": 2048, "experts": 64, "topk": 8, "width": 32, "heads": 2, "tokens": 2048, "length": 128}
    for name, default in {**sizes, "steps": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="default bfloat16")
    options = parser.parse_args()
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as mine:
        folder: list[Any] = [mine]
        if dist.get_rank() == 0:
            write_model(mine, options)
        dist.broadcast_object_list(folder)
        steps = {name: prepare(folder[0], name, options) for name in ("all_to_all", "shunter")}
        settle()
    theirs, ours = (step().float() for step in steps.values())
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.02:
        raise SystemExit(f"the logits differ by {error:.1%}")
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _ in range(options.steps):
        for name, step in steps.items():
            settle()
            wall, busy = time.perf_counter(), time.process_time()
            step()
            settle()
            times[name].append((time.perf_counter() - wall, time.process_time() - busy))
    if dist.get_rank() == 0:
        medians = {name: [statistics.median(one) for one in zip(*pairs, strict=True)] for name, pairs in times.items()}
        for name, (wall, busy) in medians.items():
            print(f"{name:10} {1e3 * wall:8.1f} ms a step, {1e3 * busy:8.1f} ms of CPU time on rank 0")
        print(f"Shunter is {medians['all_to_all'][0] / medians['shunter'][0]:.2f} times as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
