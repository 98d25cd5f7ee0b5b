"""Loads a Transformers model without the other ranks' experts, and gives it methods that work across ranks."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers

from shunter import _checks, _exchange
from shunter._checkpoint import Draft, Keys, Source
from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._experts import ParallelExperts
from shunter._meeting import gather_through
from shunter._native import ExpertGroup
from shunter._placement import Placement

_T = TypeVar("_T")
_HUB_OPTIONS = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"
_UNSUPPORTED = "config", "device_map", "distributed_config", "gguf_file", "quantization_config", "variant"


@dataclass
class Parts:
    """What `load` has added to a model."""

    ranks: dist.ProcessGroup
    group: ExpertGroup
    # These are by the number of the decoder layer.
    layers: dict[int, ParallelExperts]
    keys: dict[int, Keys]
    source: Callable[[], Source]


def load(
    name: str | os.PathLike[str],
    ranks: dist.ProcessGroup,
    replicas: int | None,
    tables: dict[int, Placement],
    options: dict[str, Any],
) -> Any:
    source = functools.partial(Source, name, {key: options[key] for key in _HUB_OPTIONS if key in options})

    def load_dense() -> tuple[Any, dict[int, ParallelExperts], Source]:
        if replicas is not None:
            _checks.count("replicas", replicas, 0)
        model, layers = _load_dense(name, options)
        if strays := tables.keys() - layers.keys():
            raise ShunterError(f"placements has the layers {strays}, but those with experts are {list(layers)}")
        return model, layers, source()

    model, layers, checkpoint = _together(ranks, f"load {name}", load_dense)
    if len(set(gather_through(ranks)(repr((replicas, sorted(tables), list(layers)))))) > 1:
        raise RefusedError("the ranks differ in their models, replicas or placements", cause="mismatch")
    experts = next(iter(layers.values())).experts
    team, usual = ExpertGroup(experts, ranks), None
    if replicas:
        usual = Placement.plan([1] * experts, team.size, replicas, team._group.node_of)
    elif replicas == 0 or experts % team.size != 0:
        usual = Placement.default(experts, team.size)
    seatings = {n: None if (table := tables.get(n, usual)) is None else team.seat(table) for n in layers}

    def load_experts() -> dict[int, Keys]:
        dtype = model.to(team.device).dtype
        for number, layer in layers.items():
            layer.settle(team, seatings[number], dtype)
            checkpoint.fill(layer, layer.local_experts)
        return {number: checkpoint.keys(layer) for number, layer in layers.items()}

    model._shunter = Parts(ranks, team, layers, _together(ranks, f"load {name}", load_experts), source)
    return model


def _together(ranks: dist.ProcessGroup, task: str, work: Callable[[], _T]) -> _T:
    """Waits for all ranks to do their work, however long it takes, and raises on all if it fails on any."""
    failure = None
    try:
        result = work()
    except Exception as error:
        failure = error
    for rank, reason in enumerate(gather_through(ranks)(None if failure is None else reason_of(failure))):
        if reason is not None:
            raise RefusedError(f"rank {rank} cannot {task}: {reason}", [rank], cause="refused") from failure
    return result


def _load_dense(name: str | os.PathLike[str], options: dict[str, Any]) -> tuple[Any, dict[int, ParallelExperts]]:
    if given := [key for key in _UNSUPPORTED if options.get(key) is not None]:
        raise ShunterError(f"the option {given[0]} is not supported")
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    if getattr(config, "quantization_config", None):
        raise ShunterError("its weights are quantized; convert them to BF16")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ShunterError(f"{config.model_type} is not a causal language model")
    kind = _parallel(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    model, report = kind.from_pretrained(name, **{**options, "output_loading_info": True})
    # Each rank would draw its own values for them.
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise ShunterError(f"it lacks {absent[0]}" + f" and {len(absent) - 1} more" * (len(absent) > 1))
    layers = [module for module in model.modules() if isinstance(module, ParallelExperts)]
    return model, {int(layer.name.split(".")[-3]): layer for layer in layers}


@functools.cache
def _parallel(base: Any) -> Any:
    # Transformers picks a class's loss, attention and conversions by its name and its module.
    return type(base.__name__, (_Parallel, base), {"__module__": base.__module__})


class _Parallel:
    """Comes before a model's own class."""

    _shunter: Parts

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        found = {name: module for name, module in self.named_modules() if ParallelExperts.replaces(module)}
        layers = {name: ParallelExperts(name, module) for name, module in found.items()}
        if not layers:
            raise ShunterError(f"{type(self).__name__} has no experts")
        numbered = all(name.count(".") > 1 and name.split(".")[-3].isdigit() for name in layers)
        if not numbered or len({layer.experts for layer in layers.values()}) > 1:
            raise ShunterError(f"{type(self).__name__} is not supported: each layer must have the same set of experts")
        for name, layer in layers.items():
            self.set_submodule(name, layer)
        self._keys_to_ignore_on_load_unexpected = {*self._keys_to_ignore_on_load_unexpected, r"\.experts\."}

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Keeps a rank that has finished serving its experts until all have."""
        base: Any = super()
        return base.generate(*arguments, **{"synced_gpus": True, **options})

    def _has_unfinished_sequences(self, this_peer_finished: Any, synced_gpus: bool, device: torch.device) -> bool:
        """Asks the group's living ranks, where Transformers would ask the whole world."""
        finished = torch.tensor(bool(this_peer_finished), device="cpu")
        return not (_exchange.gather(self._shunter.group._calls, finished).all() if synced_gpus else finished)

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        return self._shunter.group.rank == 0

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str]) -> None:
        """Has rank 0 write an ordinary checkpoint, with one layer's experts in its memory at a time."""
        base: Any = super()
        parts, drafts = self._shunter, list[Draft]()
        group, task = parts.group, f"save {save_directory}"

        def on_first(work: Callable[..., None], *arguments: Any) -> None:
            _together(parts.ranks, task, lambda: work(*arguments) if group.rank == 0 else None)

        def save_dense() -> None:
            drafts.append(Draft(save_directory))
            apart = tuple(f"{layer.name}." for layer in parts.layers.values())
            dense = {key: value for key, value in self.state_dict().items() if not key.startswith(apart)}
            base.save_pretrained(drafts[0].path, state_dict=dense)

        try:
            on_first(save_dense)
            for number, layer in parts.layers.items():
                copies = layer.first_copies()
                mine = {seat for rank, seat, _ in copies if rank == group.rank}
                targets = [[0] * (seat in mine) for seat in range(len(layer.down_proj))]
                whole = [_exchange.exchange(group._calls, m, targets, torch.device("cpu")) for m in layer.matrices]
                experts = [expert for _, _, expert in copies]
                on_first(lambda *layer: drafts[0].add(*layer), parts.keys[number], experts, *whole)
                del whole
            on_first(lambda: drafts[0].commit())
        finally:
            for draft in drafts:
                draft.discard()
