"""Lets Transformers' Trainer, and those derived from it, save and resume a model that Shunter has split."""

import functools
import gc
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from shunter._errors import ShunterError
from shunter.models import _saving
from shunter.models._families import extend
from shunter.models._methods import SplitModel
from shunter.models._parts import parts_of

_OPTIMIZER, _SCHEDULER, _STATE = "optimizer", "scheduler.pt", "trainer_state.json"


@functools.cache
def install() -> None:
    """Waits for the first model that a Trainer could train, since importing it takes seconds."""
    start = transformers.Trainer.__init__

    @functools.wraps(start)
    def __init__(self: Any, model: Any = None, args: Any = None, *arguments: Any, **options: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not any("_shunter" in vars(each) for each in model.modules()):
            return start(self, model, args, *arguments, **options)  # type: ignore[no-any-return]
        extend(self, _Resumable)
        args = args or transformers.TrainingArguments("tmp_trainer")
        # Trainer refuses to save the optimizer of a sharded model, since by itself it cannot.
        wanted, args.save_only_model = args.save_only_model, True
        try:
            start(self, model, args, *arguments, **options)
        finally:
            args.save_only_model = wanted

    transformers.Trainer.__init__ = __init__


def _is_whole(checkpoint: Path) -> bool:
    """Goes by the file that Trainer writes last."""
    try:
        json.loads((checkpoint / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


class _Resumable:
    """Comes before a trainer's own class."""

    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:
            found = Path(self.args.output_dir).glob("checkpoint-*")
            whole = {int(path.name[11:]): path for path in found if path.name[11:].isdecimal() and _is_whole(path)}
            if not whole:
                raise ShunterError(f"{self.args.output_dir} has no whole checkpoint from which to resume")
            resume_from_checkpoint = os.fspath(whole[max(whole)])
        base: Any = super()
        return base.train(resume_from_checkpoint, *arguments, **options)

    def _mixed_mesh_grad_norm(self: Any, model: Any, max_norm: float) -> Any:
        """Clips the true gradients in FP16, where Trainer would clip the scaled ones."""
        self.accelerator.unscale_gradients()
        base: Any = super()
        return base._mixed_mesh_grad_norm(model, max_norm)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        folder, parts = Path(output_dir), parts_of(self.model)
        _saving.save_checkpoint(parts, folder / _OPTIMIZER, self.model, self.optimizer.optimizer, None, weights=False)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), folder / _SCHEDULER)

    def _save_rng_state(self, output_dir: str) -> None:
        base: Any = super()
        base._save_rng_state(output_dir)
        dist.barrier()

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        # With save_only_model there is none.
        if checkpoint is not None and (folder := Path(checkpoint)).joinpath(_SCHEDULER).exists():
            optimizer, parts = self.optimizer.optimizer, parts_of(self.model)
            _saving.load_checkpoint(parts, folder / _OPTIMIZER, self.model, optimizer, weights=False)
            self.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        _saving.reshard(split := parts_of(self.model).model)
        if not (Path(resume_from_checkpoint) / "config.json").exists():
            # It has only adapters, which are whole on every rank.
            base: Any = super()
            return base._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[no-any-return]
        # Only Transformers' loader knows the names and the layout in which the weights are stored.
        options = {"distributed_config": split.config.distributed_config, "config": split.config, "dtype": split.dtype}
        own: Any = (kinds := type(split).__mro__)[kinds.index(SplitModel) + 1]
        split.load_state_dict(own.from_pretrained(resume_from_checkpoint, **options).state_dict())
        # That model has cycles, and its weights and its heap would take the room of the optimizer's state.
        gc.collect()

    def _load_best_model(self: Any) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
