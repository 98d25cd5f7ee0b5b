"""Expert placement for all of a model's layers, planned from their loads.

Nothing here needs a group, a GPU or torch.distributed.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from shunter import _checks, _library
from shunter._errors import ShunterError
from shunter._placement import Placement, _path

__all__ = ["load_placements", "plan_placements", "rebalance_experts"]


def rebalance_experts(
    weight: torch.Tensor,
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
    previous: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Replaces the function of this name in DeepSeek's EPLB. Its busiest GPU never has more load than EPLB's.

    `weight` has the loads as [layers, experts], and `num_replicas` counts all copies of a layer's experts. If
    `num_groups` is a multiple of `num_nodes`, each group of experts stays on one node. If `previous` is the first
    tensor that an earlier call returned, few experts move.

    It returns three int64 tensors on the CPU: the expert in each seat as [layers, num_replicas], each expert's seats
    padded with -1 as [layers, experts, most copies], and the number of each expert's copies as [layers, experts].
    """
    request = {
        "Loads": _loads("weight", weight),
        "Seats": _checks.count("num_replicas", num_replicas, 1),
        "Groups": _checks.count("num_groups", num_groups, 1),
        "Nodes": _checks.count("num_nodes", num_nodes, 1),
        "Ranks": _checks.count("num_gpus", num_gpus, 1),
    }
    if previous is not None:
        seats = _tensor("previous", previous)
        if seats.dim() != 2 or seats.is_floating_point():
            raise ShunterError(f"previous must be integers as [layers, num_replicas], not {seats.dtype} {seats.shape}")
        request["Previous"] = seats.tolist()
    result = _ask({"Rebalance": request})
    experts, seats, copies = (
        torch.tensor(result[name], dtype=torch.int64, device="cpu") for name in ("SeatExperts", "ExpertSeats", "Copies")
    )
    return experts, seats, copies


def plan_placements(
    loads: torch.Tensor | Mapping[str, Any],
    ranks: int,
    replicas: int = 0,
    *,
    ranks_per_node: int = 0,
    groups: int = 0,
    previous: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    format: str = "shunter",
) -> dict[int, Placement]:
    """Returns a table for each layer, and writes them to `output`. The arguments are the flags of `shunter place`.

    `loads` is [layers, experts] or [steps, layers, experts], or what `torch.load` gives for the file of SGLang's
    recorder. `replicas` counts the extra copies in each layer.
    """
    ranks = _checks.count("ranks", ranks, 1)
    plan = {
        "Loads": dict(enumerate(_loads("loads", loads))),
        "Ranks": ranks,
        "Replicas": _checks.count("replicas", replicas, 0),
        "RanksPerNode": _checks.count("ranks_per_node", ranks_per_node, 0),
        "Groups": _checks.count("groups", groups, 0),
        "Format": str(format),
    }
    paths = {name: _path(path) for name, path in (("From", previous), ("To", output)) if path is not None}
    return _placements(_ask({"Plan": plan, "Ranks": ranks, **paths}))


def load_placements(path: str | os.PathLike[str], ranks: int = 0) -> dict[int, Placement]:
    """Returns each layer's table from a file of Shunter's, SGLang's or vllm-ascend's. Only SGLang's needs `ranks`."""
    return _placements(_ask({"From": _path(path), "Ranks": _checks.count("ranks", ranks, 0)}))


def _ask(request: dict[str, Any]) -> Any:
    return json.loads(_library.control("balance", Balance=request)["Table"])


def _placements(file: dict[str, Any]) -> dict[int, Placement]:
    return {layer["layer"]: Placement(file["experts"], layer["ranks"], layer.get("shares")) for layer in file["layers"]}


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShunterError(f"{name} must be a tensor, an array or lists of numbers: {error}") from error


def _loads(name: str, value: Any) -> list[list[float]]:
    if isinstance(value, Mapping):
        if "logical_count" not in value:
            raise ShunterError(f"{name} has no 'logical_count'; SGLang's recorder saves it in the mode 'stat'")
        value = value["logical_count"]
    loads = _tensor(name, value)
    if loads.dim() not in (2, 3) or loads.numel() == 0:
        raise ShunterError(f"{name} must be [layers, experts] or [steps, layers, experts], not {list(loads.shape)}")
    # PyTorch cannot compare or add NumPy's wider unsigned types.
    loads = loads.double()
    if not (loads.isfinite() & (loads >= 0)).all():
        raise ShunterError(f"{name} has a load that is negative, infinite or NaN")
    return loads.reshape(-1, *loads.shape[-2:]).sum(0).tolist()
