"""Generates with a Transformers MoE model, or fine-tunes it with Trainer, with its experts spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/python/model.py MODEL generate "The capital of France is"
torchrun --standalone --nproc-per-node 2 examples/python/model.py MODEL train book.txt --save tuned --stop 10
torchrun --standalone --nproc-per-node 2 examples/python/model.py MODEL train book.txt --save tuned --resume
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
from transformers.distributed import DistributedConfig

import shunter
from shunter import models


def generate(options: argparse.Namespace) -> None:
    placements = options.placements and read_placements(options.placements)
    model = models.load(options.model, replicas=options.replicas, placements=placements, dtype=options.dtype)
    tokenizer, group = transformers.AutoTokenizer.from_pretrained(options.model), models.group_of(model)
    routing = record_routing(model) if options.routing else {}
    # A rank that has no more prompts serves its experts until the others are done.
    with models.join(model):
        for text in options.prompts[group.rank :: group.size]:
            prompt = tokenizer(text, return_tensors="pt").input_ids.to(group.device)
            tokens = model.generate(prompt, max_new_tokens=options.tokens)
            print(f"rank {group.rank}: {tokenizer.decode(tokens[0], skip_special_tokens=True)}\n", end="", flush=True)
        chosen = {layer: list(ids) for layer, ids in routing.items()}
    save_routing(chosen, options.routing)


class Stop(transformers.TrainerCallback):  # type: ignore[misc]
    """Saves a checkpoint and stops after a step, as a job does whose time is up."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(options: argparse.Namespace) -> None:
    tokenizer, ranks = transformers.AutoTokenizer.from_pretrained(options.model), dist.get_world_size()
    tokens = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids
    if len(tokens) < options.length:
        raise ValueError(f"{options.text} has {len(tokens)} tokens, which is less than --length")
    windows = torch.tensor(tokens).unfold(0, options.length, options.length)

    split = DistributedConfig(fsdp_size=ranks, ep_size=options.ep or ranks, ep_implementation="shunter")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, distributed_config=split
    )
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=options.lora, target_modules="all-linear"))
    settings = transformers.TrainingArguments(
        options.save,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.rate,
        logging_steps=1,
        save_total_limit=1,
        disable_tqdm=True,
        use_cpu=models.group_of(model).device.type == "cpu",
    )
    data = [{"input_ids": window, "labels": window} for window in windows]
    stop = Stop(options.stop)
    trainer = transformers.Trainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[stop])
    trainer.train(resume_from_checkpoint=options.resume)
    if trainer.state.global_step == options.steps:
        trainer.save_model()


def record_routing(model: Any) -> dict[str, list[torch.Tensor]]:
    """Returns a list for each layer, to which every forward pass adds the ids that its router chose."""
    routing: dict[str, list[torch.Tensor]] = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            ids = routing[[part for part in name.split(".") if part.isdecimal()][-1]] = []
            module.register_forward_pre_hook(lambda _, arguments, ids=ids: ids.append(arguments[1].int().cpu()))
    return routing


def save_routing(routing: dict[str, list[torch.Tensor]], folder: Path) -> None:
    for layer, ids in routing.items():
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, [part.numpy() for part in ids])
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            numpy.save(folder / f"layer{layer}.npy", numpy.concatenate([part for one in everyone for part in one]))


def read_placements(folder: Path) -> dict[int, shunter.Placement]:
    paths = {int(path.stem[5:]): path for path in folder.glob("layer*.json") if path.stem[5:].isdecimal()}
    if not paths:
        raise ValueError(f"{folder} has no table with a name like layer0.json")
    return {layer: shunter.Placement.load(path) for layer, path in paths.items()}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the weights")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the hub, or a folder")
    tasks = parser.add_subparsers(required=True)

    task = tasks.add_parser("generate", parents=[common])
    task.set_defaults(task=generate)
    task.add_argument("prompts", nargs="+", help="the ranks take them in turn")
    task.add_argument("--tokens", type=positive, default=32, help="the most to add to a prompt")
    task.add_argument("--replicas", type=int, help="extra copies of experts in each layer")
    task.add_argument("--routing", type=Path, metavar="DIR", help="write each layer's ids to DIR/layerN.npy")
    task.add_argument("--placements", type=Path, metavar="DIR", help="place experts by the tables DIR/layerN.json")

    task = tasks.add_parser("train", parents=[common])
    task.set_defaults(task=train)
    task.add_argument("text", type=Path, help="a file of UTF-8")
    task.add_argument("--save", default="tuned", metavar="DIR", help="for checkpoints and the trained model")
    task.add_argument("--steps", type=positive, default=20)
    task.add_argument("--stop", type=positive, metavar="STEP", help="save a checkpoint and stop after this step")
    task.add_argument("--resume", action="store_true", help="go on from the last checkpoint, on any number of ranks")
    task.add_argument("--batch", type=positive, default=2, help="sequences per rank")
    task.add_argument("--length", type=positive, default=128, help="tokens per sequence")
    task.add_argument("--rate", type=float, default=1e-4, help="AdamW's learning rate")
    task.add_argument("--ep", type=positive, metavar="RANKS", help="in each expert group, by default all")
    task.add_argument("--lora", type=positive, metavar="RANK", help="train only adapters, on the experts too")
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
        options.task(options)
    except (shunter.ShunterError, OSError, ValueError) as error:
        sys.exit(str(error))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
