"""Lets ranks meet through a PyTorch process group."""

from typing import Any

import torch
import torch.distributed as dist

from shunter._group import AllGather


def gather_through(group: Any) -> AllGather:
    """Returns an all-gather of objects over a PyTorch process group."""

    def all_gather(mine: Any) -> list[Any]:
        everyone: list[Any] = [None] * group.size()
        # gloo's own threads could not write to tensors that were made in inference mode.
        with torch.inference_mode(False):
            dist.all_gather_object(everyone, mine, group)
        return everyone

    return all_gather
