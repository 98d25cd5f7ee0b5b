"""Lets the ranks find each other through a PyTorch process group."""

from typing import Any

import torch
import torch.distributed as dist

from shunter._errors import ShunterError
from shunter._group import AllGather


def process_group(group: object) -> dist.ProcessGroup:
    """Returns the group that a caller gave, or the world for None."""
    if group is None and not dist.is_initialized():
        raise ShunterError("the ranks meet through PyTorch; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ShunterError(f"group must be a process group of which this rank is a member, not {group!r}")
    return group


def gather_through(group: Any) -> AllGather:
    """Returns an all-gather of objects over a PyTorch process group."""

    def all_gather(mine: Any) -> list[Any]:
        everyone: list[Any] = [None] * group.size()
        # gloo's own threads could not write to tensors that were made in inference mode.
        with torch.inference_mode(False):
            dist.all_gather_object(everyone, mine, group)
        return everyone

    return all_gather
