"""The methods of a split model that must work across ranks."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shunter import _exchange
from shunter._errors import ShunterError
from shunter.models import _saving
from shunter.models._parts import USE_FSDP, Parts

# A rank that is about to run the model announces its autocast by the index here. One that has finished announces -1.
_AUTOCASTS = None, torch.bfloat16, torch.float16


@contextlib.contextmanager
def join(parts: Parts) -> Iterator[None]:
    if parts.joining:
        yield
        return
    parts.joining = True
    try:
        yield
    finally:
        parts.joining = False
    model, device = parts.model, parts.group.device
    counts = [(layer.counts, layer.counts.clone()) for layer in parts.layers.values() if layer.counts is not None]
    while (wanted := model._announce(False)) >= 0:
        # A whole pass, and not the experts alone, also serves FSDP's gathers.
        with torch.no_grad(), torch.autocast(device.type, _AUTOCASTS[wanted], enabled=wanted > 0):
            model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=False)
    for now, before in counts:
        now.copy_(before)


class SplitModel:
    """Comes before a model's own class."""

    _shunter: Parts

    def _announce(self, running: bool) -> int:
        """Tells all ranks whether this one has another forward pass to run, and returns the greatest announcement."""
        parts, device = self._shunter, self._shunter.group.device
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        mine = _AUTOCASTS.index(autocast) if running else -1
        if parts.replicated:
            # Unlike a process group, this outlasts a rank.
            return int(_exchange.gather(parts.group._calls, torch.tensor(mine, device="cpu")).max())
        with torch.inference_mode(False):
            parts.all_reduce(most := torch.tensor(mine, device=device), dist.ReduceOp.MAX)
        return int(most)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Has a rank that has finished serve its experts until all have."""
        base: Any = super()
        with join(self._shunter):
            return base.generate(*arguments, **{**options, "synced_gpus": False})

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        """Keeps `generate` from capturing CUDA graphs, within which no dispatch could wait for its rows' number."""
        return False

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """Is what Trainer asks first."""
        if self._shunter.replicated:
            raise ShunterError(f"Trainer cannot train a model from models.load; {USE_FSDP}")
        return True

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *arguments: Any, **options: Any
    ) -> None:
        """Is collective, and replaces any checkpoint in the folder whole or not at all."""
        base: Any = super()
        _saving.save_pretrained(
            self._shunter, base.save_pretrained, save_directory, is_main_process, *arguments, **options
        )

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        return is_main_process and not any(ranks.rank() for ranks in self._shunter.ranks)

    def gather_sharded_state_dict_for_save(self, _: Any, state_dict: dict[str, Any], *__: Any, **___: Any) -> Any:
        """Is, like the next, a collective step of Transformers' that `save_pretrained` above has made needless."""
        return state_dict

    def barrier_after_gathered_checkpoint_save(self, _: Any) -> None:
        pass
