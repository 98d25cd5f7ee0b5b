"""The expert-parallel implementation that Transformers calls for each layer's experts."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils.stateless import _reparametrize_module
from transformers.distributed.expert_parallel import EPImplementation
from transformers.integrations import moe

from shunter._native import ExpertGroup
from shunter._routed import Routed
from shunter._seating import Seating

# Transformers gives all layers of a model one mesh, and they share a group. The keys are its id and their experts.
_groups: weakref.WeakValueDictionary[tuple[int, int], ExpertGroup] = weakref.WeakValueDictionary()
# Under any other name, the user has chosen a kernel.
_DEFAULT_KERNELS = "auto", "grouped_mm"
# The mesh of a model from `load` has these dimensions.
LOAD_MESH = ("shunter_ep",)


def is_from_load(mesh: DeviceMesh) -> bool:
    return mesh.mesh_dim_names == LOAD_MESH


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShunterEP(EPImplementation):  # type: ignore[misc]
    """Dispatches a layer's tokens, runs this rank's experts on the rows that come, and combines the results."""

    def __init__(
        self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh | None, group: ExpertGroup | None = None
    ) -> None:
        """Transformers gives the meshes. `models.load` gives a group, and no mesh for tensor parallelism."""
        self.module, self.ep_mesh, self.experts_forward = experts, ep_mesh, experts.forward
        self.tp_mesh = tp_mesh if tp_mesh is not None and tp_mesh.size() > 1 else None
        if group is None:
            key = id(ep_mesh), experts.num_experts * ep_mesh.size()
            group = _groups[key] = _groups.get(key) or ExpertGroup(key[1], ep_mesh.get_group())
        self.group = group
        # Traces have the layer's loads under this number, which is set once all layers are known.
        self.number: int | None = None
        self.seating: Seating | None = None
        # With a seating, this has how often this rank's tokens chose each expert since the last plan.
        self.counts: Tensor | None = None
        # These are the parameters that have a row for each expert.
        self.names = [name for name, value in experts.named_parameters() if isinstance(value, DTensor)]
        # Each is a parameter's name, two factors with a row for each local expert, and the scale of their product.
        self.adapters: list[tuple[str, Tensor, Tensor, float]] = []
        self._plain = _is_plain(experts)
        experts._shunter_layer = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShunterEP":
        """Shares the group. With a seating it is collective, since the copy's experts can move by themselves."""
        twin = memo[id(self)] = copy.copy(self)
        for name in "module", "experts_forward", "counts", "adapters":
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        if self.seating is not None:
            twin.seating = self.group.seat(self.seating.placement, self.seating.seats)
        return twin

    @property
    def local_experts(self) -> list[int]:
        return list(self.group.local_experts if self.seating is None else self.seating.local_experts)

    def parameters(self) -> list[nn.Parameter]:
        return [self.module.get_parameter(name) for name in self.names]

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        if self.tp_mesh is not None:
            # The ranks of a tensor-parallel group have the same tokens, so each sends a part of them.
            x, ids, weights = (_part(whole, self.tp_mesh) for whole in (x, ids, weights))
        if self.counts is not None:
            self.counts.scatter_add_(0, ids.flatten().long(), self.counts.new_ones(ids.numel()))
        device = x.device.type
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        # With a number, a block that all layers share would be compiled anew for each.
        number = None if torch.compiler.is_compiling() else self.number
        routed = self.group.dispatch(x, ids, weights, seating=self.seating, layer=number)
        if self._plain and self.module.config._experts_implementation in _DEFAULT_KERNELS:
            with self._as_local() if self.adapters else contextlib.nullcontext():
                rows, weighted = self._run_grouped(routed)
        else:
            rows, weighted = self._run_own(routed), False
        y = self.group.combine(rows.to(x.dtype), routed, weighted=not weighted).to(hidden_states.dtype)
        if self.tp_mesh is None:
            return y
        shape = torch.Size((len(hidden_states), y.shape[1]))
        return DTensor.from_local(y, self.tp_mesh, [Shard(0)], shape=shape, stride=y.stride()).full_tensor()

    @contextlib.contextmanager
    def _as_local(self) -> Iterator[None]:
        """Has the module see plain tensors with this rank's experts, and with any adapters added."""
        values = {name: local(value) for name, value in self.module.named_parameters() if name in self.names}
        adapters, self.adapters = self.adapters, []
        with torch.autocast(self.group.device.type, enabled=False):
            for name, left, right, scale in adapters:
                values[name] = torch.baddbmm(values[name], left.to(values[name]), right.to(values[name]), alpha=scale)
        try:
            with _reparametrize_module(self.module, values):
                yield
        finally:
            self.adapters = adapters

    def _run_grouped(self, routed: Routed) -> tuple[Tensor, bool]:
        """Uses the order in which the rows came, where the experts' own forward would sort them again.

        Also returns whether the outputs have their weights already.
        """
        module, rows = self.module, routed.rows

        def project(rows: Tensor, name: str) -> Tensor:
            matrices = local(getattr(module, name))
            # Autocast does not cover the grouped product.
            matrices = matrices.to(rows.dtype) if torch.is_autocast_enabled(rows.device.type) else matrices
            matrices = matrices if module.is_transposed else matrices.mT
            if not torch.compiler.is_compiling() and len(rows) == 0:
                # This launches nothing, and still gives the matrices a gradient.
                out = rows.to(matrices.dtype) @ matrices[0]
            else:
                out = moe._grouped_mm(rows, matrices, routed.ends)
            if module.has_bias:
                return out + local(getattr(module, f"{name}_bias"))[routed.experts].to(out.dtype)
            return out

        if module.has_gate:
            inner = module._apply_gate(project(rows, "gate_up_proj"))
        else:
            inner = module.act_fn(project(rows, "up_proj"))
        # Where the rest is linear, the weights and their gradients cost least on the narrower rows.
        early = inner.shape[1] < rows.shape[1] and not (module.has_bias or module.has_post_expert_norm)
        out = project((inner * routed.weights[:, None] if early else inner).to(rows.dtype), "down_proj")
        return module._apply_post_expert_norm(out, routed.experts.long()) if module.has_post_expert_norm else out, early

    def _run_own(self, routed: Routed) -> Tensor:
        """Calls the experts' own forward, with each row as a token that has chosen one expert."""
        rows, owners, count = routed.rows, routed.experts.long(), len(routed.rows)
        if count == 0:
            # Not every forward takes no rows, and the backward pass must reach the dispatch and the weights.
            rows, owners = rows.sum(dim=0, keepdim=True), owners.new_zeros(1)
        with self._as_local():
            out: Tensor = self.experts_forward(rows, owners[:, None], rows.new_ones(len(rows), 1))
        return out[:count]


def _is_plain(experts: Any) -> bool:
    """Says whether the marks that Transformers has put on a module describe all that its forward does."""
    if not hasattr(experts, "has_gate"):
        return False
    known = {f"{name}_proj{bias}" for name in ("gate_up", "up", "down") for bias in ("", "_bias")}
    own = dict(experts.named_parameters(recurse=False))
    unquantized = all(value.is_floating_point() and value.itemsize > 1 for value in own.values())
    return unquantized and own.keys() <= known and experts.forward.__code__.co_filename == moe.__file__


def _part(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()
