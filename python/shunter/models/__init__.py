"""Expert-parallel models from Hugging Face Transformers. Every function here but `group_of` is collective.

Importing this module registers `ep_implementation="shunter"` for Transformers' `DistributedConfig`. `load` splits only
the experts, and so also offers replicas, rebalancing and recovery.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shunter._errors import ShunterError
from shunter._native import ExpertGroup
from shunter._placement import Placement
from shunter._rendezvous import process_group

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface  # noqa: F401
except ImportError as error:
    _unusable: ImportError | None = error
else:
    from shunter.models import _loading, _methods, _parts, _saving, _seats, _training, _wrappers

    _unusable = None
    _loading.install()
    _training.install()
    _wrappers.install()

__all__ = ["average_gradients", "group_of", "join", "load", "load_checkpoint", "rebalance", "save_checkpoint"]


def load(
    name: str | os.PathLike[str],
    group: dist.ProcessGroup | None = None,
    *,
    replicas: int | None = None,
    placements: Mapping[int, Placement] | None = None,
    data_parallel: dist.ProcessGroup | Literal[False] | None = None,
    **options: Any,
) -> Any:
    """Returns a language model from a folder or the hub, with whole dense layers and this rank's experts.

    `replicas`, even if 0, allows `rebalance`, and is the number of extra copies of experts in each layer. `placements`
    has tables by the number of the decoder layer. Where several groups train one model, `data_parallel` has the ranks
    that hold the same experts as this one; False says that this group trains it alone. `options` go to
    `from_pretrained`. Every forward and backward pass is collective, as are `generate` and `save_pretrained`.
    """
    _require_transformers()
    ranks: tuple[dist.ProcessGroup, ...] = (process_group(group),)
    if data_parallel is not None and data_parallel is not False:
        ranks += (process_group(data_parallel),)
        if set.intersection(*(set(dist.get_process_group_ranks(each)) for each in ranks)) != {dist.get_rank()}:
            raise ShunterError("data_parallel must have one rank of each expert group, so only this one of its own")
    parts = _loading.Loader(ranks, replicas, dict(placements or {})).load(name, options)
    parts.complete = data_parallel is not None or ranks[0].size() == dist.get_world_size()
    return parts.model


def group_of(model: nn.Module) -> ExpertGroup:
    """Returns the group that a model's layers use."""
    return _parts_of(model).group


def average_gradients(model: nn.Module, max_norm: float | None = None) -> Tensor:
    """Averages the gradients over the ranks, unless FSDP has, and clips their norm to `max_norm`.

    Call it before each step of the optimizer. It returns the norm of the whole model's gradient before the clipping.
    PyTorch's own clipping cannot take the experts and the dense layers together.
    """
    return _training.average_gradients(_parts_of(model), model, max_norm)


def rebalance(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> dict[int, Placement]:
    """Plans each layer from its load since the last call, and moves the experts and their optimizer state.

    Returns the tables, as `load` takes them. An expert whose every copy was lost is read from the checkpoint again.
    """
    return _seats.rebalance(_parts_of(model), optimizer)


def join(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Returns a context within which the ranks may run different numbers of forward passes, and no backward pass.

    At its end, a rank serves its experts until all have finished.
    """
    return _methods.join(_parts_of(model))


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
) -> None:
    """Saves the weights, the optimizer's state and `extra`, which JSON must take, into a folder that all ranks see.

    Any checkpoint in the folder stays whole until the new one is.
    """
    _saving.save_checkpoint(_parts_of(model), Path(folder), model, optimizer, extra, weights=True)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Restores what `save_checkpoint` saved, on any number of ranks and with any tables, and returns its `extra`."""
    return _saving.load_checkpoint(_parts_of(model), Path(folder), model, optimizer, weights=True)


def _require_transformers() -> None:
    if _unusable is not None:
        raise ShunterError("shunter.models needs Transformers 5.27: pip install 'transformers>=5.27'") from _unusable


def _parts_of(model: nn.Module) -> "_parts.Parts":
    _require_transformers()
    return _parts.parts_of(model)
