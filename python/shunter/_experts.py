"""The module that takes the place of a layer's experts in a Transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shunter._errors import ShunterError
from shunter._native import ExpertGroup
from shunter._seating import Seating

# Transformers marks each class of experts with these.
_FORM = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}


class ParallelExperts(nn.Module):
    """Holds this rank's experts of one layer. It has no parameters until `settle`, so a loader passes it by."""

    group: ExpertGroup
    seating: Seating | None
    # This has how often this rank's tokens chose each expert since the last plan.
    counts: Tensor

    def __init__(self, name: str, original: Any) -> None:
        super().__init__()
        plain = all(getattr(original, mark) == value for mark, value in _FORM.items())
        if not plain or original._apply_gate.__name__ != "_default_apply_gate":
            raise ShunterError(f"{type(original).__name__} is not supported: experts must be gated MLPs without biases")
        self.name, self.act_fn = name, original.act_fn
        self.experts: int = original.down_proj.shape[0]
        self.shapes: tuple[torch.Size, ...] = original.gate_up_proj.shape[1:], original.down_proj.shape[1:]

    @staticmethod
    def replaces(module: nn.Module) -> bool:
        return all(hasattr(module, mark) for mark in _FORM)

    def settle(self, group: ExpertGroup, seating: Seating | None, dtype: torch.dtype) -> None:
        """Makes the parameters, as zeros."""
        self.group, self.seating = group, seating
        seats = len(group.local_experts) if seating is None else seating.seats
        self.gate_up_proj = nn.Parameter(torch.zeros(seats, *self.shapes[0], dtype=dtype, device=group.device))
        self.down_proj = nn.Parameter(torch.zeros(seats, *self.shapes[1], dtype=dtype, device=group.device))
        self.register_buffer("counts", torch.zeros(self.experts, dtype=torch.int64, device=group.device), False)

    @property
    def matrices(self) -> tuple[nn.Parameter, nn.Parameter]:
        return self.gate_up_proj, self.down_proj

    @property
    def local_experts(self) -> Sequence[int]:
        return self.group.local_experts if self.seating is None else self.seating.local_experts

    def first_copies(self) -> list[tuple[int, int, int]]:
        """Returns the rank, the seat and the id of one copy of each expert, in that order."""
        if self.seating is None:
            return [(*divmod(expert, len(self.down_proj)), expert) for expert in range(self.experts)]
        return sorted((*copies[0], expert) for expert, copies in self.seating._holders().items())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.seating is not None:
            self.counts.scatter_add_(0, top_k_index.flatten(), torch.ones_like(top_k_index).flatten())
        routed = self.group.dispatch(hidden_states.bfloat16(), top_k_index, top_k_weights, seating=self.seating)
        gate, up = _project(routed.rows, self.gate_up_proj, routed.ends).chunk(2, dim=1)
        rows = _project(self.act_fn(gate) * up, self.down_proj, routed.ends)
        return self.group.combine(rows.bfloat16(), routed).to(hidden_states.dtype)


def _project(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    # Autocast does not cover the grouped product.
    if torch.is_autocast_enabled(rows.device.type):
        matrices = matrices.to(torch.get_autocast_dtype(rows.device.type))
    rows = rows.to(matrices.dtype)
    if not torch.compiler.is_compiling() and len(rows) == 0:
        # This launches nothing, and still gives the matrices a gradient.
        return rows @ matrices[0].T
    return nn.functional.grouped_mm(rows, matrices.mT, offs=ends)
