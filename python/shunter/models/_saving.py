"""Has Transformers and PyTorch write checkpoints, so that a failure or a kill leaves the earlier one whole."""

import contextlib
import inspect
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map
from transformers.distributed.checkpoint import _redistribute_state_dict

from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._rendezvous import gather_through
from shunter.models import _seats
from shunter.models._experts import is_from_load
from shunter.models._parts import Parts

# The rank that writes holds about this much of the experts at a time.
_PART_BYTES = 8 << 30
_POINTER, _VERSION = "checkpoint.json", 1
_BY_NAME = state_dicts.StateDictOptions(flatten_optimizer_state_dict=True)


def save_pretrained(parts: Parts, write: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Gathers the weights in parts, and has Transformers' own method, which is `write`, save each into a draft."""
    options = inspect.signature(write).bind(*arguments, **keywords).arguments
    options.update(options.pop("kwargs", {}))
    folder, model = Path(options.pop("save_directory")), parts.model
    task = f"save {folder}"
    if options.get("distributed_checkpoint"):
        parts.together(task, lambda: _require_no_weights(folder))
        return write(folder, **options)
    first, state = model.should_save_on_this_rank(True), options.pop("state_dict", None)
    writes, push = first and options.pop("is_main_process"), options.pop("push_to_hub", False)
    hub = {key: options.pop(key) for key in ("repo_id", "private", "commit_message", "create_pr") if key in options}

    def on_writer(work: Callable[..., None], *arguments: Any, **options: Any) -> None:
        parts.together(task, lambda: work(*arguments, **options) if writes else None)

    # A state dict that only the writer has, as FSDP's full one, is whole already.
    given = parts.together(task, lambda: state is not None and not any(isinstance(v, DTensor) for v in state.values()))
    whole = gather_through(parts.ranks[0])(given)[0]
    draft = _Draft(folder, options.get("variant"))
    try:
        on_writer(draft.begin)
        for number, part in enumerate([state] if whole else _gathered(parts, state, first)):
            on_writer(write, draft.path / str(number), state_dict=part, **options)
        on_writer(draft.commit)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    if push:
        on_writer(_push, folder, options.get("token"), **hub)


def _require_no_weights(folder: Path) -> None:
    if any(folder.glob("*.safetensors")):
        raise ShunterError("distributed_checkpoint=True cannot replace a checkpoint safely; give an empty folder")


def _push(folder: Path, token: Any, repo_id: str | None = None, private: bool | None = None, **commit: Any) -> None:
    hub = huggingface_hub.HfApi(token=token)
    name = hub.create_repo(repo_id or folder.name, private=private, exist_ok=True).repo_id
    hub.upload_folder(repo_id=name, folder_path=folder, **commit)


def _gathered(parts: Parts, state: dict[str, Tensor] | None, first: bool) -> Iterator[dict[str, Tensor]]:
    """Yields whole tensors on the first rank: the dense layers, and the experts of some decoder layers at a time."""
    model, host = parts.model, torch.device("cpu")
    state = model.state_dict(keep_vars=True) if state is None else state
    modules = {layer.module for layer in parts.layers.values()}
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in modules)
    # An adapter goes in one file.
    apart = () if getattr(model, "_hf_peft_config_loaded", False) else prefixes
    layers: dict[str, list[str]] = {"": []}
    for key in state:
        layers.setdefault(re.sub(r"(\.\d+)\.\D*$", r"\1", key) if key.startswith(apart) else "", []).append(key)

    def gather(value: Tensor) -> Tensor:
        if not isinstance(value, DTensor):
            return value
        if not is_from_load(value.device_mesh):
            whole = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
            return whole.to(host) if first else whole.new_empty(0)
        ranks = parts.group.size
        layouts = _seats.shards(len(value), ranks), [range(len(value)), *[()] * (ranks - 1)]
        return _seats.move(parts.group, value.to_local(), *layouts, host)

    part: dict[str, Tensor] = {}
    size = 0
    for keys in layers.values():
        if size >= _PART_BYTES:
            yield part
            part, size = {}, 0
        # Tied weights must stay one tensor.
        distinct = {id(state[key]): state[key] for key in keys}
        wholes = {number: gather(value.detach()) for number, value in distinct.items()}
        part |= {key: wholes[id(state[key])] for key in keys}
        size += sum(value.numel() * value.itemsize for value in distinct.values())
    yield part


class _Draft:
    """A checkpoint that is being written, with a folder for each part."""

    def __init__(self, folder: Path, variant: str | None) -> None:
        self._folder, self.path = folder, folder / f".draft-{secrets.token_hex(4)}"
        self._suffix = f".{variant}" if variant else ""

    def begin(self) -> None:
        self.path.mkdir(parents=True)

    def commit(self) -> None:
        """Moves the files into the folder, last the one that a loader looks for, and removes those they supersede."""
        folder, suffix = self._folder, self._suffix
        single, index = f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"
        shards = sorted(self.path.glob("*/model*.safetensors"), key=lambda path: (int(path.parent.name), path.name))
        old = {single, index, *(path.name for path in folder.glob("shard-*-model-*-of-*.safetensors"))}
        with contextlib.suppress(FileNotFoundError):
            old |= set(json.loads((folder / index).read_bytes())["weight_map"].values())
        others = [path for path in (self.path / "0").iterdir() if path not in shards and path.name != index]
        moves = {path: path.name for path in others}
        if len(shards) == 1:
            moves[shards[0]] = single
        elif shards:
            files, size = dict[str, str](), 0
            for number, shard in enumerate(shards, 1):
                name = f"model{suffix}-{number:05}-of-{len(shards):05}.safetensors"
                moves[shard] = (
                    name.replace(".safetensors", f"-{secrets.token_hex(4)}.safetensors") if name in old else name
                )
                with safe_open(shard, "pt") as file:
                    keys = file.keys()
                    files |= dict.fromkeys(keys, moves[shard])
                    size += sum(file.get_tensor(key).nbytes for key in keys)
            text = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2, sort_keys=True)
            (self.path / index).write_text(text + "\n")
            moves[self.path / index] = index
        for path, name in moves.items():
            _replace(path, folder / name)
        if shards:
            # A loader prefers the single file, so that goes first.
            for path in sorted(folder.iterdir(), key=lambda path: path.name != single):
                if path.name in old and path.name not in moves.values():
                    path.unlink()


def _replace(written: Path, target: Path) -> None:
    with written.open("rb") as file:
        os.fsync(file.fileno())
    written.replace(target)


def _everyone(parts: Parts) -> dist.ProcessGroup:
    if len(parts.ranks) == 1:
        return parts.ranks[0]
    if parts.ranks[0].size() * parts.ranks[1].size() != dist.get_world_size():
        raise ShunterError("a checkpoint of groups side by side needs them to make up the world")
    world: Any = dist.group.WORLD
    return world  # type: ignore[no-any-return]


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward pass, FSDP may still show whole parameters, which no optimizer has."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextlib.contextmanager
def _without_empty_groups(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """PyTorch stores a group's settings by its parameters' names. Trainer makes groups that have none."""
    empty = [(index, group) for index, group in enumerate(optimizer.param_groups) if not group["params"]]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    try:
        yield
    finally:
        for index, group in empty:
            optimizer.param_groups.insert(index, group)


def _state(model: nn.Module, optimizer: torch.optim.Optimizer | None, weights: bool) -> dict[str, Any]:
    reshard(model)
    state: dict[str, Any] = {"model": state_dicts.get_model_state_dict(model)} if weights else {}
    if optimizer is not None:
        with _without_empty_groups(optimizer):
            state["optimizer"] = state_dicts.get_optimizer_state_dict(model, optimizer, options=_BY_NAME)
    return state


def _in_one_piece(value: Any) -> Any:
    """Returns a tensor whose shards are each one block of the whole, as PyTorch's checkpoints need.

    FSDP's shards of a rank's experts are such blocks already, and a copy of them all could exhaust the device's memory.
    """
    if isinstance(value, DTensor) and value.device_mesh.ndim == 2:
        mesh = value.device_mesh
        if (
            value.placements == (_StridedShard(0, split_factor=mesh.size(1)), Shard(0))
            and len(value) % mesh.size() == 0
        ):
            return value
    return _redistribute_state_dict(value)


@contextlib.contextmanager
def _plain_errors(task: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (failure, _) = min(error.failures.items())
        raise RefusedError(f"rank {rank} cannot {task}: {reason_of(failure)}", [rank], cause="refused") from error


def save_checkpoint(
    parts: Parts, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any, weights: bool
) -> None:
    """Writes the state into a new folder, and then points to it from a file that is replaced at once."""
    ranks, task = _everyone(parts), f"save {folder}"
    name = gather_through(ranks)(f"state-{secrets.token_hex(4)}")[0]

    def describe() -> str:
        stepped = optimizer is not None and bool(optimizer.state)
        return json.dumps({"version": _VERSION, "state": name, "optimizer": stepped, "extra": extra}) + "\n"

    def commit() -> None:
        (folder / name / _POINTER).write_text(text)
        _replace(folder / name / _POINTER, folder / _POINTER)
        for path in folder.glob("state-" + "[0-9a-f]" * 8):
            if path.name != name:
                shutil.rmtree(path)

    text = parts.together(task, describe)
    # PyTorch would make an absent state by a step, which Adam would count.
    state = _state(model, optimizer if optimizer is not None and optimizer.state else None, weights)
    with _plain_errors(task):
        dcp.save(tree_map(_in_one_piece, state), checkpoint_id=folder / name, process_group=ranks)
    parts.together(task, lambda: None if ranks.rank() else commit())


def load_checkpoint(
    parts: Parts, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, weights: bool
) -> Any:
    ranks, task = _everyone(parts), f"load {folder}"

    def read() -> Any:
        found = json.loads((folder / _POINTER).read_bytes())
        if found["version"] > _VERSION:
            raise ShunterError(f"it has version {found['version']}, and this release reads up to {_VERSION}")
        return found, dcp.FileSystemReader(folder / found["state"]).read_metadata().state_dict_metadata

    found, stored = parts.together(task, read)
    if optimizer is not None:
        # PyTorch makes the state into which it reads only for an optimizer without gradients.
        optimizer.zero_grad()
        optimizer.state.clear()
    state = _state(model, optimizer if found["optimizer"] else None, weights)
    # A parameter that had no gradient yet has no state.
    absent = [k for k in state.get("optimizer", ()) if k.startswith("state.") and f"optimizer.{k}" not in stored]
    blank = {key: state["optimizer"].pop(key) for key in absent}
    loaded = tree_map(_in_one_piece, state)
    with _plain_errors(task):
        dcp.load(loaded, checkpoint_id=folder / found["state"], process_group=ranks)
    loaded = _redistribute_state_dict(loaded, state)
    if weights:
        state_dicts.set_model_state_dict(model, loaded["model"])
    if optimizer is not None and found["optimizer"]:
        zeros = {key: torch.zeros_like(value) for key, value in blank.items()}
        with _without_empty_groups(optimizer):
            state_dicts.set_optimizer_state_dict(model, optimizer, loaded["optimizer"] | zeros, options=_BY_NAME)
    return found["extra"]
