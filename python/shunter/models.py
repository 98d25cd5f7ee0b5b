"""Expert-parallel models from Hugging Face Transformers. Every function here but `group_of` is collective.

Each rank has the dense layers and its own batch, and a share of each layer's experts.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from shunter._errors import ShunterError
from shunter._meeting import process_group
from shunter._native import ExpertGroup
from shunter._placement import Placement

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from shunter._loading import Parts

__all__ = ["average_gradients", "group_of", "load", "rebalance"]

_BUCKET_VALUES = 16 << 20


def load(
    name: str | os.PathLike[str],
    group: dist.ProcessGroup | None = None,
    *,
    replicas: int | None = None,
    placements: Mapping[int, Placement] | None = None,
    **options: Any,
) -> "PreTrainedModel":
    """Returns a causal language model from a folder or the hub, with only this rank's experts, on the group's device.

    `replicas`, even if 0, allows `rebalance`, and is the number of extra copies of experts in each layer. `placements`
    has tables by the number of the decoder layer. `options` go to `from_pretrained`. The model's `generate` and
    `save_pretrained(folder)` are collective, as is every forward and backward pass.
    """
    try:
        from shunter import _loading
    except ModuleNotFoundError as error:
        raise ShunterError(f"shunter.models needs {error.name}: pip install 'transformers>=5.17'") from error
    return _loading.load(name, process_group(group), replicas, dict(placements or {}), options)


def group_of(model: "PreTrainedModel") -> ExpertGroup:
    """Returns the group that a model's layers use."""
    return _parts(model).group


@torch.no_grad()
def average_gradients(model: "PreTrainedModel", max_norm: float | None = None) -> Tensor:
    """Makes the gradients those of the mean of the ranks' losses. Call it once before each step.

    Returns the norm of the whole model's gradient, and scales it down to `max_norm`. PyTorch's own clipping would see
    only this rank's experts, and so drive the ranks' dense layers apart.
    """
    parts = _parts(model)
    group, own = parts.group, {matrix for layer in parts.layers.values() for matrix in layer.matrices}
    dense = [
        _gradient(parameter) for parameter in model.parameters() if parameter.requires_grad and parameter not in own
    ]
    squares = torch.zeros((), device=group.device)
    for layer in parts.layers.values():
        gradients = [_gradient(matrix) for matrix in layer.matrices if matrix.requires_grad]
        if layer.seating is not None:
            layer.seating.sum_gradients(layer.matrices)
        seats = [seat for rank, seat, _ in layer.first_copies() if rank == group.rank]
        for gradient in gradients:
            gradient /= group.size
            squares += torch.linalg.vector_norm(gradient, dim=(1, 2), dtype=torch.float32)[seats].square().sum()
    dist.all_reduce(squares, group=parts.ranks)
    for bucket in _buckets(dense):
        mean = torch.cat([gradient.flatten().float() for gradient in bucket])
        dist.all_reduce(mean, group=parts.ranks)
        mean /= group.size
        squares += mean.square().sum()
        for gradient, part in zip(bucket, mean.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))
    norm = squares.sqrt()
    if max_norm is not None:
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def rebalance(model: "PreTrainedModel", optimizer: torch.optim.Optimizer | None = None) -> dict[int, Placement]:
    """Plans each layer from its load since the last call, and moves the experts and their optimizer state.

    Returns the tables, as `load` takes them. An expert whose every copy was lost is read from the checkpoint again.
    """
    parts, tables = _parts(model), {}
    for number, layer in parts.layers.items():
        if (seating := layer.seating) is None:
            continue
        copies = min(sum(map(len, seating.placement.ranks)), len(seating._living()) * seating.seats)
        tables[number] = seating.plan(layer.counts, max(copies - layer.experts, 0))
        if missing := seating.swap(tables[number], layer.matrices, optimizer):
            logging.getLogger("shunter").warning("shunter: reading %s %s from the checkpoint", layer.name, missing)
            parts.source().fill(layer, missing)
        layer.counts.zero_()
    if not tables:
        raise ShunterError("the model's experts cannot move; load it with replicas=0 or more, or with placements")
    return tables


def _parts(model: Any) -> "Parts":
    parts: Parts | None = getattr(model, "_shunter", None)
    if parts is None:
        raise ShunterError(f"this {type(model).__name__} is not from shunter.models.load")
    return parts


def _gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, values = [], 0
    for gradient in gradients:
        bucket.append(gradient)
        values += gradient.numel()
        if values >= _BUCKET_VALUES or gradient is gradients[-1]:
            yield bucket
            bucket, values = [], 0
