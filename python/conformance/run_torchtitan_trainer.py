"""Trains torchtitan's debug MoE model by its own trainer, once with its own dispatcher and once with DeepEP's.

It needs a GPU, and the command line of torchtitan 0.2. Both runs start from the same seed, with FSDP and checkpointed
activations, and the losses must follow each other.
"""

import argparse
import importlib
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import frameworks
import torch

WORDS = 64


def write_assets(folder: Path) -> None:
    """Writes a tokenizer, and texts that each count in steps of their own."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = [f"w{number}" for number in range(WORDS)]
    vocabulary = {name: number for number, name in enumerate([*names, "<s>", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "texts"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    chance = random.Random(0)
    with (folder / "texts/data.jsonl").open("w") as file:
        for _ in range(2048):
            start, step = chance.randrange(WORDS), chance.randrange(1, 3)
            print(json.dumps({"text": " ".join(names[(start + step * i) % WORDS] for i in range(20))}), file=file)


def train(options: argparse.Namespace, folder: Path, backend: str) -> torch.Tensor:
    """Returns the loss of each step, as torchtitan logs it."""
    settings = {
        "job.dump_folder": folder / "out",
        "model.name": "deepseek_v3",
        "model.flavor": "debugmodel",
        "model.hf_assets_path": folder / "tokenizer",
        "training.dataset": "c4_test",
        "training.dataset_path": folder / "texts",
        "training.local_batch_size": 2,
        "training.seq_len": 128,
        "training.steps": options.steps,
        "optimizer.lr": 3e-4,
        "lr_scheduler.warmup_steps": 2,
        "metrics.log_freq": 1,
        "debug.seed": 0,
        "parallelism.expert_parallel_degree": options.ranks,
        "parallelism.expert_parallel_comm_backend": backend,
        "activation_checkpoint.mode": "selective",
        "activation_checkpoint.selective_ac_option": "op",
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    config = importlib.import_module("torchtitan.config").ConfigManager().parse_args(arguments)
    trainer = importlib.import_module("torchtitan.train").Trainer(config)
    losses: list[float] = []

    def log(step: int, loss: float, *others: Any, **keywords: Any) -> None:
        losses.append(loss)

    trainer.metrics_processor.log = log
    trainer.train()
    trainer.close()
    return torch.tensor(losses)


def run_rank(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = folder
        write_assets(Path(folder))
        want, got = (train(options, Path(folder), backend) for backend in ("standard", "deepep"))
    frameworks.check_buffer(importlib.import_module("torchtitan.distributed.deepep.deepep")._buffer, options)
    frameworks.compare_losses("deepep", got, want)


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    parser = frameworks.new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=20)
    frameworks.launch(parser, "torchtitan", run_rank, backend=None)
