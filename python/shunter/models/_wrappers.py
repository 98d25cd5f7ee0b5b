"""Lets PEFT's LoRA reach a split model's experts, and refuses the wrappers that would mix them up."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from transformers.distributed.parallel_utils import _AllReduceBackward, _ScaleBackward
from transformers.distributed.sharding_utils import DtensorShardOperation, _dtensor_from_local_like

from shunter._errors import ShunterError
from shunter.models import _seats
from shunter.models._experts import ShunterEP, is_from_load
from shunter.models._families import extend
from shunter.models._parts import USE_FSDP


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)
    start = FSDPParamGroup.__init__

    @functools.wraps(start)
    def __init__(self: Any, params: list[nn.Parameter], *arguments: Any, **options: Any) -> None:
        if any(isinstance(value, DTensor) and is_from_load(value.device_mesh) for value in params):
            raise ShunterError(f"fully_shard cannot shard the experts of a model from models.load; {USE_FSDP}")
        start(self, params, *arguments, **options)

    FSDPParamGroup.__init__ = __init__  # type: ignore[method-assign]


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "base_layer" and (layer := _layer_in(child)):
        if type(parent).__name__ != "ParamWrapper":
            raise ShunterError(f"of PEFT's methods only LoRA can adapt split experts, and not {type(parent).__name__}")
        if getattr(parent, "parameter_name", None) in layer.names:
            extend(parent, _ExpertAdapter)
    elif isinstance(parent, nn.parallel.DistributedDataParallel | FullyShardedDataParallel) and any(
        "_shunter_layer" in vars(module) for module in child.modules()
    ):
        raise ShunterError(
            f"{type(parent).__name__} would mix up the ranks' experts. Leave the model unwrapped, and either call "
            f"models.average_gradients before each step, or {USE_FSDP}"
        )


def _layer_in(module: Any) -> ShunterEP | None:
    while "base_layer" in module._modules:
        module = module.base_layer
    layer: ShunterEP | None = vars(module).get("_shunter_layer")
    return layer


def expert_adapters(model: nn.Module) -> set[nn.Parameter]:
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, _ExpertAdapter)]
    return {value for each in wrappers for side in (each.lora_A, each.lora_B) for value in side.parameters()}


class _ExpertAdapter:
    """Comes before PEFT's ParamWrapper. Every rank has the factors of all experts, as of a dense layer."""

    def _get_in_out_features(self: Any, module: nn.Module) -> tuple[int, int]:
        base: Any = super()
        features: tuple[int, int] = base._get_in_out_features(module)
        layer = self.get_base_layer()._shunter_layer
        self.num_experts = self.num_experts if layer.seating is None else layer.seating.placement.experts
        return features

    @contextlib.contextmanager
    def _activate_lora(self: Any, active_adapters: list[str]) -> Iterator[None]:
        layer: ShunterEP = self.get_base_layer()._shunter_layer

        def mine(factor: Tensor) -> Tensor:
            if layer.tp_mesh is not None:
                # The gradient is averaged over all ranks, of which this many share a batch.
                factor = _ScaleBackward.apply(factor, layer.tp_mesh.size())
            if is_from_load(layer.ep_mesh):
                # Like an expert's own gradient, its adapter's then has the tokens of the whole group.
                factor = _AllReduceBackward.apply(factor, layer.ep_mesh.get_group())
            return _seats.padded(factor[layer.local_experts], layer.module.num_experts)

        before = layer.adapters
        factors = [self.get_delta_factors(name) for name in active_adapters if name in self.lora_A]
        layer.adapters = before + [(self.parameter_name, mine(a), mine(b), scale) for a, b, scale in factors]
        try:
            yield
        finally:
            layer.adapters = before

    @torch.no_grad()
    def get_delta_weight(self: Any, *arguments: Any, **options: Any) -> DTensor:
        """Returns what a merge adds to the parameter."""
        base: Any = super()
        whole, layer = base.get_delta_weight(*arguments, **options), self.get_base_layer()._shunter_layer
        if layer.seating is not None:
            return _seats.by_seat(layer, whole)
        parameter = self.get_param()
        delta: DTensor = _dtensor_from_local_like(DtensorShardOperation(parameter).shard_tensor(whole), parameter)
        return delta
