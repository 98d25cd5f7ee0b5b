"""Experts that a placement table has moved or copied.

Their parameters, and an optimizer's state for them, have a row for each seat. Every state dict has a row for each
expert instead, in order, so that it fits any table and any number of ranks.
"""

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shunter import _exchange
from shunter._errors import ShunterError
from shunter._native import ExpertGroup
from shunter._placement import Placement
from shunter.models._experts import ShunterEP, local
from shunter.models._parts import Parts

# This has the ids of the experts in each rank's rows.
_Layout = Sequence[Sequence[int]]
_adopted: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


def sharded(mine: Tensor, mesh: DeviceMesh, rows: int) -> DTensor:
    """Returns the tensor of that many rows of which this is one rank's shard."""
    shape = torch.Size((rows, *mine.shape[1:]))
    return DTensor.from_local(mine, mesh, [Shard(0)], shape=shape, stride=torch.empty(shape, device="meta").stride())


def shards(rows: int, ranks: int) -> _Layout:
    """Returns the layout of a DTensor."""
    step = -(-rows // ranks)
    return [range(rows)[rank * step : (rank + 1) * step] for rank in range(ranks)]


@torch.no_grad()
def move(group: ExpertGroup, mine: Tensor, old: _Layout, new: _Layout, to: torch.device) -> Tensor:
    """Is collective, and returns this rank's rows of the new layout."""
    if lost := group.lost():
        raise ShunterError(f"a state dict or a checkpoint needs all ranks, but {lost} are lost", lost)
    source = {expert: (rank, row) for rank, held in enumerate(old) for row, expert in enumerate(held)}
    targets: list[list[int]] = [[] for _ in range(max(map(len, old)))]
    for rank, wanted in enumerate(new):
        for origin, row in map(source.__getitem__, wanted):
            targets[row] += [rank] if origin == group.rank else []
    arrived = _exchange.exchange(group._calls, padded(mine[: len(targets)], len(targets)), targets, to)
    order = sorted(new[group.rank], key=source.__getitem__)
    return arrived if order == list(new[group.rank]) else arrived[[order.index(e) for e in new[group.rank]]]


def padded(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def by_expert(layer: ShunterEP, seats: Tensor) -> Tensor:
    """Is collective. The copy is in the host's memory, since the device may have no room for one of all layers."""
    assert layer.seating is not None
    table, group, host = layer.seating.placement, layer.group, torch.device("cpu")
    mine = move(group, local(seats.detach()), table.ranks, shards(table.experts, group.size), host)
    return sharded(mine, layer.ep_mesh, table.experts).to(host)


def by_seat(layer: ShunterEP, experts: Tensor) -> DTensor:
    """Undoes by_expert, or takes this rank's experts from a whole tensor."""
    assert layer.seating is not None
    table, group, seats = layer.seating.placement, layer.group, layer.seating.seats
    if len(experts) != table.experts:
        raise ShunterError(f"a tensor in the state dict has {len(experts)} experts, but the model has {table.experts}")
    if isinstance(experts, DTensor):
        mine = move(group, local(experts.detach()), shards(table.experts, group.size), table.ranks, group.device)
    else:
        mine = experts[layer.local_experts]
    return sharded(padded(mine, seats), layer.ep_mesh, seats * group.size)


def convert_state_dicts(layer: ShunterEP) -> None:
    layer.module.register_state_dict_post_hook(_after_state_dict)
    layer.module.register_load_state_dict_pre_hook(_before_load)


def _after_state_dict(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in module._shunter_layer.names:
        state[prefix + name] = by_expert(module._shunter_layer, state[prefix + name])


def _before_load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in module._shunter_layer.names:
        if prefix + name in state:
            state[prefix + name] = by_seat(module._shunter_layer, state[prefix + name])


def _per_seat(state: dict[str, Any]) -> list[str]:
    # What has no dimensions, such as a count of steps, is the same for all experts.
    return [key for key, value in state.items() if isinstance(value, Tensor) and value.dim()]


def adopt(parts: Parts, optimizer: torch.optim.Optimizer) -> None:
    """Has an optimizer's state dicts go by expert. It comes before its first step, so any state is from such a dict."""
    owners = {value: layer for layer in parts.layers.values() if layer.seating for value in layer.parameters()}
    if id(parts) in (seen := _adopted.setdefault(optimizer, set())):
        return
    seen.add(id(parts))

    def after_load(optimizer: torch.optim.Optimizer) -> None:
        for parameter, layer in owners.items():
            state = optimizer.state.get(parameter, {})
            state.update({key: by_seat(layer, state[key]) for key in _per_seat(state)})

    def after_state_dict(optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
        for index, parameter in enumerate(value for group in optimizer.param_groups for value in group["params"]):
            if parameter in owners and (state := packed["state"].get(index)):
                moved = {key: by_expert(owners[parameter], state[key]) for key in _per_seat(state)}
                packed["state"][index] = state | moved

    after_load(optimizer)
    optimizer.register_load_state_dict_post_hook(after_load)
    optimizer.register_state_dict_post_hook(after_state_dict)


def stand_ins(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns plain tensors with the memory of this rank's shards, and of their gradients."""
    tensors = [local(parameter.detach()) for parameter in parameters]
    for tensor, parameter in zip(tensors, parameters, strict=True):
        tensor.grad = None if parameter.grad is None else local(parameter.grad)
    return tensors


@torch.no_grad()
def rebalance(parts: Parts, optimizer: torch.optim.Optimizer | None) -> dict[int, Placement]:
    if optimizer is not None:
        # Accelerate wraps it.
        adopt(parts, optimizer := getattr(optimizer, "optimizer", optimizer))
    tables, lacking, living = {}, {}, parts.group.size - len(parts.group.lost())
    try:
        for number, layer in parts.layers.items():
            if (seating := layer.seating) is None or layer.counts is None:
                continue
            counts, table = layer.counts.clone(), seating.placement
            # Groups side by side must have the same tables, to average each seat's gradient.
            for ranks in parts.ranks[1:]:
                dist.all_reduce(counts, group=ranks)
            copies = min(sum(map(len, table.ranks)), living * seating.seats)
            tables[number] = seating.plan(counts, max(copies - table.experts, 0))
            states = [optimizer.state.get(value, {}) for value in layer.parameters()] if optimizer else []
            followers = [local(state[key]) for state in states for key in _per_seat(state)]
            if missing := seating.swap(tables[number], stand_ins(layer.parameters()) + followers):
                lacking[number] = sorted(missing)
            layer.counts.zero_()
    finally:
        # The layers that have changed their tables need their experts, even if a later one has failed.
        if lacking and parts.reread is not None:
            logging.getLogger("shunter").warning("shunter: reading these layers' experts again: %s", lacking)
            for number, tensors in parts.reread(lacking).items():
                layer = parts.layers[number]
                seats = [layer.local_experts.index(expert) for expert in lacking[number]]
                for mine, read in zip(stand_ins(layer.parameters()), tensors, strict=True):
                    mine[seats] = read.to(mine)
    if not tables:
        raise ShunterError("the model's experts cannot move; use models.load with replicas=0 or more, or placements")
    return tables
