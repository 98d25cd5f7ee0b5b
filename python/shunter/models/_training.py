"""Gradients, optimizers and loss scaling for a model whose parameters are not all on one mesh."""

import collections
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import optimizer as optimizers

from shunter._errors import RefusedError, ShunterError
from shunter.models import _seats, _wrappers
from shunter.models._experts import local
from shunter.models._parts import Parts, trained_by

_BUCKET_VALUES = 16 << 20
_stepping: weakref.WeakKeyDictionary[torch.optim.Optimizer, Any] = weakref.WeakKeyDictionary()
_averaged: weakref.WeakKeyDictionary[Parts, list["_Averaged"]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def average_gradients(parts: Parts, model: nn.Module, max_norm: float | None) -> Tensor:
    if not parts.complete:
        raise ShunterError(
            "the model's group is not the whole world, so other ranks may train it too; give models.load "
            "data_parallel=the process group of the ranks that hold the same experts, or data_parallel=False"
        )
    if parts.share_new_parameters(model):
        raise RefusedError(
            "parameters that were added to the model differed between the ranks; they now agree, so clear the "
            "gradients and repeat the step",
            cause="mismatch",
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    squares = torch.zeros((), device=parts.group.device)
    if parts.replicated:
        _fill_gradients(parts, trained)
        for earlier_call in _averaged.pop(parts, ()):
            earlier_call.undo()
        _averaged[parts] = []
        squares += _average_experts(parts)
        for parameter in _wrappers.expert_adapters(model).intersection(trained):
            if parameter.grad is not None:
                parameter.grad /= parts.group.size
                _averaged[parts].append(_Averaged(parameter, [parts.group.size]))
        experts = {parameter for layer in parts.layers.values() for parameter in layer.parameters()}
        trained = [parameter for parameter in trained if parameter not in experts]
        # FSDP has averaged any dense layers that the user has sharded.
        _average_dense(
            parts, [each.grad for each in trained if each.grad is not None and not isinstance(each, DTensor)]
        )
    by_mesh: dict[Any, list[Tensor]] = {}
    for gradient in (parameter.grad for parameter in trained if parameter.grad is not None):
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
        by_mesh.setdefault((norm.device_mesh, norm.placements) if isinstance(norm, DTensor) else None, []).append(norm)
    for norms in by_mesh.values():
        # Stacking DTensors would take a collective for each of them.
        norm = torch.linalg.vector_norm(torch.stack([local(each) for each in norms]))
        if isinstance(first := norms[0], DTensor):
            norm = DTensor.from_local(norm, first.device_mesh, first.placements).full_tensor()
        squares += norm.square()
    norm = squares.sqrt()
    if max_norm is not None:
        torch.nn.utils.clip_grads_with_norm_(_seats.stand_ins(list(model.parameters())), max_norm, norm)
    return norm


def _fill_gradients(parts: Parts, parameters: list[nn.Parameter]) -> None:
    """Gives zeros to those that only other ranks have used. One that no rank has used must escape weight decay."""
    used = torch.tensor([each.grad is not None for each in parameters], dtype=torch.int32, device=parts.group.device)
    parts.all_reduce(used)
    for parameter, users in zip(parameters, used.tolist(), strict=True):
        if users and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


class _Averaged:
    """Turns the averaged gradient of experts back into this rank's part of a sum, before more is added to it.

    Otherwise a loop that averages after every backward pass would divide the earlier passes again.
    """

    def __init__(self, parameter: nn.Parameter, factors: list[float]) -> None:
        self._parameter, self._gradient, self._factors = weakref.ref(parameter), weakref.ref(parameter.grad), factors
        self._hook = parameter.register_hook(self.undo)

    @torch.no_grad()
    def undo(self, _: Tensor | None = None) -> None:
        self._hook.remove()
        parameter, gradient = self._parameter(), self._gradient()
        if self._factors and parameter is not None and gradient is not None and parameter.grad is gradient:
            mine = local(gradient)
            mine *= mine.new_tensor(self._factors, dtype=torch.float32).view(-1, *[1] * (mine.dim() - 1))
        self._factors = []


def _average_experts(parts: Parts) -> Tensor:
    """Returns the square of their gradient's norm. An expert's gradient has the tokens of its whole group already."""
    group, squares = parts.group, torch.zeros((), device=parts.group.device)
    for layer in parts.layers.values():
        parameters = [each for each in layer.parameters() if each.requires_grad and each.grad is not None]
        tensors, counted = _seats.stand_ins(parameters), list(range(len(layer.local_experts)))
        factors = [float(group.size)] * layer.module.num_experts
        if layer.seating is not None and tensors:
            layer.seating.sum_gradients(tensors)
            table = layer.seating.placement.ranks
            earlier = {expert for held in table[: group.rank] for expert in held}
            counted = [seat for seat, expert in enumerate(layer.local_experts) if expert not in earlier]
            copies = collections.Counter(expert for held in table for expert in held)
            for seat, expert in enumerate(layer.local_experts):
                factors[seat] /= copies[expert]
        _averaged[parts] += [_Averaged(parameter, factors) for parameter in parameters]
        for gradient in (tensor.grad for tensor in tensors if tensor.grad is not None):
            gradient /= group.size
            for ranks in parts.ranks[1:]:
                dist.all_reduce(gradient.div_(ranks.size()), group=ranks)
            squares += torch.linalg.vector_norm(gradient.flatten(1), dim=1, dtype=torch.float32)[counted].square().sum()
    dist.all_reduce(squares, group=parts.ranks[0])
    return squares


def _average_dense(parts: Parts, gradients: list[Tensor]) -> None:
    for bucket in _buckets(gradients):
        parts.average(mean := torch.cat([gradient.flatten().float() for gradient in bucket]))
        for gradient, part in zip(bucket, mean.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, values = [], 0
    for gradient in gradients:
        bucket.append(gradient)
        values += gradient.numel()
        if values >= _BUCKET_VALUES or gradient is gradients[-1]:
            yield bucket
            bucket, values = [], 0


def install() -> None:
    """Makes PyTorch's optimizers and GradScaler work on split models. For other models nothing changes."""
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_everywhere(scaler: Any, optimizer: Any, *arguments: Any) -> Any:
        """Has all ranks skip a step if any has an overflow."""
        parts = next(trained_by(optimizer), None)
        if parts is None:
            return unscale(scaler, optimizer, *arguments)
        with torch.no_grad():
            groups = [{"params": _seats.stand_ins(group["params"])} for group in optimizer.param_groups]
        shards: Any = types.SimpleNamespace(param_groups=groups)
        found = torch.zeros((), device=parts.group.device)
        for flag in unscale(scaler, shards, *arguments).values():
            found += flag.to(found.device)
        parts.all_reduce(found, dist.ReduceOp.MAX)
        return {found.device: found}

    torch.amp.GradScaler._unscale_grads_ = unscale_everywhere  # type: ignore[method-assign, assignment]


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for parts in trained_by(optimizer):
        _seats.adopt(parts, optimizer)
        if optimizer not in _stepping:
            # On a GPU an optimizer gives one kernel all its parameters, of which only some may be DTensors.
            _stepping[optimizer] = context = implicit_replication()
            context.__enter__()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if context := _stepping.pop(optimizer, None):
        context.__exit__(None, None, None)
