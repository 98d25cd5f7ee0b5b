"""Takes part in Transformers' `from_pretrained`, both for `ep_implementation="shunter"` and for `load`."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from transformers import core_model_loading
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementationInterface
from transformers.distributed.mixin import DistributedMixin
from transformers.distributed.sharding_utils import DtensorShardOperation

from shunter import _checks
from shunter._errors import RefusedError, ShunterError
from shunter._native import ExpertGroup
from shunter._placement import Placement
from shunter._rendezvous import gather_through
from shunter.models import _seats, _trainer
from shunter.models._experts import LOAD_MESH, ShunterEP, local
from shunter.models._families import complete_plan, extend
from shunter.models._methods import SplitModel
from shunter.models._parts import Parts, confer

_UNSUPPORTED = "device_map", "distributed_config", "gguf_file"
# It gets the experts' modules by the number of the layer, and returns a mesh and the ids to read for each.
_Chooser = Callable[[dict[int, Any]], tuple[DeviceMesh, Mapping[int, Sequence[int]]]]


def install() -> None:
    """Registers the implementation. The registry shows it only a layer's experts, so four more steps are wrapped."""
    distribute = DistributedMixin.maybe_distribute_model.__func__
    assign, transpose = core_model_loading.set_param_for_module, core_model_loading.Transpose.convert

    def maybe_distribute_model(cls: type, model: Any, config: Any, meshes: Any) -> Any:
        if isinstance(config, _Reading):
            return config.prepare(model)
        if meshes is None or config.ep_implementation != "shunter" or config.ep_size == 1:
            return distribute(cls, model, config, meshes)
        complete_plan(model)
        extend(model, SplitModel)
        model = distribute(cls, model, config, meshes)
        found = {name: each._shunter_layer for name, each in model.named_modules() if "_shunter_layer" in vars(each)}
        world: Any = dist.group.WORLD
        Parts(model, _numbered(found), (world,))
        model.register_state_dict_post_hook(functools.partial(_mark_dense, tuple(f"{name}." for name in found)))
        _trainer.install()
        return model

    def set_param_for_module(model: Any, name: str, value: Tensor, *arguments: Any, **options: Any) -> None:
        if "_shunter" in vars(model):
            parent, _, last = name.rpartition(".")
            target = getattr(model.get_submodule(parent), last, None)
            if isinstance(target, DTensor) and value.shape == target.shape:
                value = DtensorShardOperation(target).shard_tensor(value).clone()
        assign(model, name, value, *arguments, **options)

    def convert(self: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        # Transformers transposes whatever lacks the whole parameter's shape, which a shard of experts always does.
        if self.check_dims and 0 not in (self.dim0, self.dim1) and hasattr(model := options["model"], "_shunter"):
            (given,), target = inputs.values(), model.get_parameter(options["full_layer_name"])
            shard = torch.empty(len(given[0] if isinstance(given, list) else given), *target.shape[1:], device="meta")
            options["model"] = SimpleNamespace(get_parameter=lambda _: shard)
        return transpose(self, inputs, *arguments, **options)

    core_model_loading.Transpose.convert = convert
    EPImplementationInterface.register("shunter", ShunterEP)
    DistributedMixin.maybe_distribute_model = classmethod(maybe_distribute_model)
    core_model_loading.set_param_for_module = set_param_for_module
    core_model_loading.DtensorShardOperation = lambda value: (
        getattr(value, "_shunter_choice", None) or DtensorShardOperation(value)
    )


class _ConvertedWhole(DtensorShardOperation):  # type: ignore[misc]
    """Reads all of a tensor that the loader will join, split or permute. It is sharded when it is assigned.

    Transformers would convert the shards, which puts the rows of a fused weight in the wrong order.
    """

    def shard_tensor(self, source: Any, tensor_idx: int | None = None, device: Any = None, dtype: Any = None) -> Any:
        # Only the sources of a conversion have an index.
        return super().shard_tensor(source, None, device, dtype) if tensor_idx is None else source[...].to("cpu", dtype)


def _mark_dense(experts: tuple[str, ...], model: Any, state: dict[str, Any], *_: Any) -> None:
    for name, value in state.items():
        if isinstance(value, DTensor) and value.is_meta and not name.startswith(experts):
            value._shunter_choice = _ConvertedWhole(value)  # type: ignore[attr-defined]


def _numbered(found: Mapping[str, Any]) -> dict[int, Any]:
    """Goes by the numbers in the layers' names, or counts them where a decoder layer has several sets of experts."""
    numbered = {int(digits[-1]): value for name, value in found.items() if (digits := re.findall(r"\.(\d+)\.", name))}
    return numbered if len(numbered) == len(found) else dict(enumerate(found.values()))


@dataclass
class _Choice:
    """Tells Transformers' loader which experts of a parameter to read. Its own choice is a range for each rank."""

    name: str
    wanted: Sequence[int]
    shape: torch.Size
    # This counts the checkpoint's tensors that hold one expert each.
    pieces: int = 0

    def shard_tensor(self, source: Any, tensor_idx: int | None = None, **to: Any) -> Tensor | None:
        shape = source.shape if isinstance(source, Tensor) else source.get_shape()
        if tensor_idx is not None and len(shape) == len(self.shape) - 1:
            self.pieces += 1
            return source[...].to(**to) if tensor_idx % self.shape[0] in self.wanted else None
        if shape[0] != self.shape[0]:
            raise ShunterError(f"{self.name} has {shape[0]} experts, but the config gives {self.shape[0]}")
        return torch.stack([source[expert] for expert in self.wanted]).to(**to)


class _Reading(DistributedConfig):  # type: ignore[misc]
    """Has `from_pretrained` read the dense layers whole, and only chosen experts."""

    def __init__(self, choose: _Chooser) -> None:
        super().__init__()
        self.choose = choose

    def __deepcopy__(self, _: Any) -> None:
        """Keeps it out of the model's config."""

    def prepare(self, model: Any) -> Any:
        complete_plan(model)
        plan = model._expand_parallel_plan(model.ep_plan)
        names = _numbered({name: name for name, _ in model.named_modules() if plan.get(name) == "ep_dispatch_experts"})
        self.modules = {number: model.get_submodule(name) for number, name in names.items()}
        self.choices: dict[int, dict[str, _Choice]] = {}
        if not all(value.is_floating_point() and value.itemsize > 1 for value in self.modules[min(names)].parameters()):
            raise ShunterError("its experts are quantized; give a quantization_config with dequantize=True")
        mesh, wanted = self.choose(self.modules)
        for number, module in self.modules.items():
            # A checkpoint may have one list for all sets of experts in a decoder layer, which one choice then filters.
            near = (n for n in names if re.findall(r"\d+", names[n]) == re.findall(r"\d+", names[number]))
            # The loader cannot stack no experts.
            ids, self.choices[number] = sorted({e for n in near for e in wanted.get(n, ())} or {0}), {}
            for key, whole in list(module.named_parameters()):
                if plan.get(name := f"{names[number]}.{key}") == "grouped_gemm":
                    self.choices[number][key] = _Choice(name, ids, whole.shape)
                    _assign(module, key, DTensor.from_local(whole[: len(ids)].detach(), mesh, [Replicate()]))
        self.hook = model.register_state_dict_post_hook(functools.partial(self._mark))
        return model

    def _mark(self, model: Any, state: dict[str, Any], *_: Any) -> None:
        for choice in (choice for choices in self.choices.values() for choice in choices.values()):
            state[choice.name]._shunter_choice = choice

    def experts(self, number: int, ids: Sequence[int]) -> dict[str, Tensor]:
        """Returns these of the experts that were read, in this order, for each parameter of a layer."""
        found = {}
        for key, choice in self.choices[number].items():
            read = local(self.modules[number].get_parameter(key).detach())
            found[key] = read if list(ids) == choice.wanted else read[[choice.wanted.index(expert) for expert in ids]]
        return found

    def run(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> Any:
        if given := [key for key in _UNSUPPORTED if options.get(key) is not None]:
            raise ShunterError(f"the option {given[0]} is not supported")
        options = {"trust_remote_code": False, **options, "output_loading_info": True, "distributed_config": self}
        model, report = _auto_class(name, options).from_pretrained(name, **options)
        self.hook.remove()
        # Each rank would draw its own values for them.
        if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
            raise ShunterError(f"it lacks {absent[0]}" + f" and {len(absent) - 1} more" * (len(absent) > 1))
        # The loader numbers the experts by counting them, so a gap would shift the later ones.
        for choice in (choice for choices in self.choices.values() for choice in choices.values()):
            if choice.pieces % choice.shape[0]:
                raise ShunterError(f"it lacks some of the {choice.shape[0]} experts of {choice.name}")
        return model


def _auto_class(name: str | os.PathLike[str], options: Mapping[str, Any]) -> Any:
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        hub = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token", "trust_remote_code"
        config = transformers.AutoConfig.from_pretrained(config or name, **{k: options[k] for k in hub if k in options})
    for task in "CausalLM", "MultimodalLM", "Seq2SeqLM":
        if type(config) in (kind := getattr(transformers, f"AutoModelFor{task}"))._model_mapping:
            return kind
    raise ShunterError(f"{config.model_type} is not a model that generates text")


def _assign(module: nn.Module, name: str, value: Tensor) -> None:
    parent, _, last = name.rpartition(".")
    setattr(module.get_submodule(parent), last, nn.Parameter(value))


def _reread(
    name: str | os.PathLike[str], options: Mapping[str, Any], mesh: DeviceMesh, wanted: dict[int, list[int]]
) -> dict[int, list[Tensor]]:
    reading = _Reading(lambda _: (mesh, wanted))
    reading.run(name, options)
    return {number: list(reading.experts(number, ids).values()) for number, ids in wanted.items()}


class Loader:
    """One call of `load`. The ranks confer once they know the model's layers, and again once they have read them."""

    def __init__(
        self, ranks: tuple[dist.ProcessGroup, ...], replicas: int | None, tables: Mapping[int, Placement]
    ) -> None:
        self._ranks, self._replicas, self._tables = ranks, replicas, tables

    def load(self, name: str | os.PathLike[str], options: dict[str, Any]) -> Parts:
        self._task, reading = f"load {name}", _Reading(self._place)
        try:
            model = reading.run(name, options).to(self._group.device)
            layers = {number: self._settle(number, reading) for number in reading.modules}
        except RefusedError:
            raise
        except Exception as error:
            confer(self._ranks, self._task, error)
            raise
        confer(self._ranks, self._task)
        extend(model, SplitModel)
        return Parts(model, layers, self._ranks, functools.partial(_reread, name, options, self._mesh))

    def _place(self, modules: dict[int, Any]) -> tuple[DeviceMesh, dict[int, Sequence[int]]]:
        replicas, tables, (experts, *others) = self._replicas, self._tables, {m.num_experts for m in modules.values()}
        if replicas is not None:
            _checks.count("replicas", replicas, 0)
        if others:
            raise ShunterError("its layers differ in their numbers of experts")
        if strays := tables.keys() - modules.keys():
            raise ShunterError(f"placements has the layers {strays}, but those with experts are {list(modules)}")
        confer(self._ranks, self._task)
        for ranks in self._ranks:
            if len(set(gather_through(ranks)(repr((replicas, sorted(tables.items()), list(modules)))))) > 1:
                raise RefusedError("the ranks differ in their models, replicas or placements", cause="mismatch")
        group = self._group = ExpertGroup(experts, self._ranks[0])
        self._mesh, usual = DeviceMesh.from_group(self._ranks[0], group.device.type, mesh_dim_names=LOAD_MESH), None
        if replicas:
            usual = Placement.plan([1] * experts, group.size, replicas, group._group.node_of)
            for ranks in self._ranks[1:]:
                usual = gather_through(ranks)(usual)[0]
        elif replicas == 0 or experts % group.size != 0:
            usual = Placement.default(experts, group.size)
        self._seatings = {n: None if (table := tables.get(n, usual)) is None else group.seat(table) for n in modules}
        return self._mesh, {n: (seating or group).local_experts for n, seating in self._seatings.items()}

    def _settle(self, number: int, reading: _Reading) -> ShunterEP:
        """Makes the experts that were read this rank's shard, and has the module's forward reach the others."""
        group, seating, module = self._group, self._seatings[number], reading.modules[number]
        held = (seating or group).local_experts
        experts, module.num_experts = module.num_experts, len(held) if seating is None else seating.seats
        for key, read in reading.experts(number, held).items():
            mine = _seats.padded(read, module.num_experts)
            _assign(module, key, _seats.sharded(mine, self._mesh, module.num_experts * group.size))
        layer = ShunterEP(module, self._mesh, None, group)
        module.forward = layer.__call__
        if seating is not None:
            layer.seating, layer.counts = seating, torch.zeros(experts, dtype=torch.int64, device=group.device)
            _seats.convert_state_dicts(layer)
        return layer
