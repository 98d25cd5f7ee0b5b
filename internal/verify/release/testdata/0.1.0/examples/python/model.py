"""Generates with a Transformers MoE model, or trains it, with its experts spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/python/model.py MODEL generate "The capital of France is"
torchrun --standalone --nproc-per-node 2 examples/python/model.py MODEL train book.txt --save tuned
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import transformers

import shunter
from shunter import models


def generate(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    group = models.group_of(model)
    for first in range(0, len(options.prompts), group.size):
        # A rank without a prompt of its own must run the model all the same, to serve its experts.
        spare = first + group.rank >= len(options.prompts)
        prompt = tokenizer(options.prompts[first if spare else first + group.rank], return_tensors="pt")
        tokens = model.generate(prompt.input_ids.to(group.device), max_new_tokens=1 if spare else options.tokens)
        if not spare:
            print(f"rank {group.rank}: {tokenizer.decode(tokens[0], skip_special_tokens=True)}\n", end="", flush=True)


def train(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    group = models.group_of(model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < options.length:
        raise ValueError(f"{options.text} has {len(tokens)} tokens, which is less than --length")
    windows, random = tokens.unfold(0, options.length, 1), torch.Generator().manual_seed(group.rank)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=options.rate)
    for step in range(1, options.steps + 1):
        batch = windows[torch.randint(len(windows), (options.batch,), generator=random)].to(group.device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = models.average_gradients(model, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        if options.replicas is not None and step % options.rebalance == 0:
            models.rebalance(model, optimizer)
        dist.all_reduce(mean := loss.detach() / group.size)
        if group.rank == 0:
            print(f"step {step}: loss {mean:.4f}, gradient norm {norm:.3f}", flush=True)
    if options.save:
        model.save_pretrained(options.save)
        if group.rank == 0:
            tokenizer.save_pretrained(options.save)


def record_routing(model: Any) -> dict[str, list[torch.Tensor]]:
    """Returns a list for each layer, to which every forward pass adds the ids that its router chose."""
    routing: dict[str, list[torch.Tensor]] = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            ids = routing[name.split(".")[-3]] = []
            module.register_forward_pre_hook(lambda _, arguments, ids=ids: ids.append(arguments[1].int().cpu()))
    return routing


def save_routing(routing: dict[str, list[torch.Tensor]], folder: Path) -> None:
    for layer, ids in routing.items():
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, torch.cat(ids).numpy())
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            numpy.save(folder / f"layer{layer}.npy", numpy.concatenate(everyone))


def read_placements(folder: Path) -> dict[int, shunter.Placement]:
    paths = {int(path.stem[5:]): path for path in folder.glob("layer*.json") if path.stem[5:].isdecimal()}
    if not paths:
        raise ValueError(f"{folder} has no table with a name like layer0.json")
    return {layer: shunter.Placement.load(path) for layer, path in paths.items()}


def run(options: argparse.Namespace) -> None:
    placements = options.placements and read_placements(options.placements)
    model = models.load(options.model, replicas=options.replicas, placements=placements, dtype=options.dtype)
    routing = record_routing(model) if options.routing else {}
    options.task(model, transformers.AutoTokenizer.from_pretrained(options.model), options)
    save_routing(routing, options.routing)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the weights")
    common.add_argument("--replicas", type=int, help="extra copies of experts in each layer")
    common.add_argument("--routing", type=Path, metavar="DIR", help="write each layer's ids to DIR/layerN.npy")
    common.add_argument("--placements", type=Path, metavar="DIR", help="place experts by the tables DIR/layerN.json")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the hub, or a folder")
    tasks = parser.add_subparsers(required=True)

    task = tasks.add_parser("generate", parents=[common])
    task.set_defaults(task=generate)
    task.add_argument("prompts", nargs="+", help="the ranks take them in turn")
    task.add_argument("--tokens", type=positive, default=32, help="the most to add to a prompt")

    task = tasks.add_parser("train", parents=[common])
    task.set_defaults(task=train)
    task.add_argument("text", type=Path, help="a file of UTF-8")
    task.add_argument("--steps", type=positive, default=20)
    task.add_argument("--batch", type=positive, default=2, help="sequences per rank")
    task.add_argument("--length", type=positive, default=128, help="tokens per sequence")
    task.add_argument("--rate", type=float, default=1e-4, help="AdamW's learning rate")
    task.add_argument("--rebalance", type=positive, default=10, help="steps between plans, given --replicas")
    task.add_argument("--save", type=Path, metavar="DIR", help="write the trained model there")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse(sys.argv[1:])
    if "LOCAL_RANK" not in os.environ:
        sys.exit("start this with torchrun; see --help")
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank.
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        run(options)
    except (shunter.ShunterError, OSError, ValueError) as error:
        sys.exit(str(error))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
