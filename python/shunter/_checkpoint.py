"""The experts in a Transformers checkpoint of safetensors files."""

import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from shunter._errors import ShunterError
from shunter._experts import ParallelExperts

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_BLOCKS = "mlp", "block_sparse_moe"
# Within a block, an expert has a gate, an up and a down matrix, or else all experts share two tensors.
_NAMES = (
    ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight"),
    ("experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"),
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


class Keys(NamedTuple):
    """The names under which a checkpoint has a layer's experts."""

    patterns: tuple[str, ...]

    @property
    def stacked(self) -> bool:
        return len(self.patterns) == 2

    def split(self, expert: int, gate_up: Tensor, down: Tensor) -> dict[str, Tensor]:
        """Returns views of an expert's matrices, by the keys that hold them."""
        parts = (gate_up, down) if self.stacked else (*gate_up.chunk(2), down)
        return {pattern.format(expert): part for pattern, part in zip(self.patterns, parts, strict=True)}


class Source:
    """A checkpoint in a folder or on the hub. `options` say where to look."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self._name, self._options = name, options
        if single := self._find(_SINGLE):
            with safe_open(single, "pt") as file:
                self._files: dict[str, str] = dict.fromkeys(file.keys(), _SINGLE)
        elif index := self._find(_INDEX):
            self._files = json.loads(Path(index).read_bytes())["weight_map"]
        else:
            raise ShunterError(f"{name} has neither {_SINGLE} nor {_INDEX}; convert its weights to safetensors")

    def _find(self, file: str) -> str | None:
        path: str | None = cached_file(self._name, file, _raise_exceptions_for_missing_entries=False, **self._options)
        return path

    def keys(self, layer: ParallelExperts) -> Keys:
        parent, block, _ = layer.name.rsplit(".", 2)
        for name, patterns in itertools.product((block, *_BLOCKS), _NAMES):
            if f"{parent}.{name}.{patterns[0].format(0)}" in self._files:
                return Keys(tuple(f"{parent}.{name}.{pattern}" for pattern in patterns))
        raise ShunterError(f"{self._name} has no weights for {layer.name} under any known name")

    @torch.no_grad()
    def fill(self, layer: ParallelExperts, experts: Iterable[int]) -> None:
        """Reads these experts into their seats, and reads nothing else."""
        keys, wanted = self.keys(layer), dict[str, list[tuple[str, int, Tensor]]]()
        for expert in experts:
            seat = layer.local_experts.index(expert)
            for key, part in keys.split(expert, *(matrix[seat] for matrix in layer.matrices)).items():
                if key not in self._files:
                    raise ShunterError(f"{self._name} lacks {key}")
                wanted.setdefault(self._files[key], []).append((key, expert, part))
        for name, parts in wanted.items():
            if (path := self._find(name)) is None:
                raise ShunterError(f"{self._name} lacks the file {name}")
            with safe_open(path, "pt") as file:
                for key, expert, part in parts:
                    stored, shape = file.get_slice(key), [layer.experts] * keys.stacked + list(part.shape)
                    if stored.get_shape() != shape:
                        raise ShunterError(f"{key} has the shape {stored.get_shape()}, but the config gives {shape}")
                    part.copy_(stored[expert] if keys.stacked else stored[:])


class Draft:
    """A checkpoint that is being written. Any that its folder holds stays whole until `commit`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
        self._layers = 0

    def add(self, keys: Keys, experts: list[int], gate_up: Tensor, down: Tensor) -> None:
        """Writes a layer's experts, which come in the order of that list."""
        if keys.stacked:
            order = torch.tensor(experts, device="cpu").argsort()
            tensors = dict(zip(keys.patterns, (gate_up[order], down[order]), strict=True))
        else:
            parts = (keys.split(*one).items() for one in zip(experts, gate_up, down, strict=True))
            tensors = dict(itertools.chain.from_iterable(parts))
        self._layers += 1
        save_file(tensors, self.path / f"part-{self._layers:05}.safetensors", {"format": "pt"})

    def commit(self) -> None:
        """Moves the files into the folder, the index last, and then removes the weights that they supersede."""
        old = {_SINGLE}
        if (self._folder / _INDEX).exists():
            old |= set(json.loads((self._folder / _INDEX).read_bytes())["weight_map"].values())
        shards, files, size = sorted(self.path.glob("*.safetensors")), dict[str, str](), 0
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            if name in old:
                name = name.replace(".", f"-{secrets.token_hex(4)}.")
            with safe_open(shard, "pt") as file:
                keys = file.keys()
                files |= dict.fromkeys(keys, name)
                size += sum(file.get_tensor(key).nbytes for key in keys)
            shard.rename(self.path / name)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (self.path / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        for path in sorted(self.path.iterdir(), key=lambda path: path.name == _INDEX):
            with path.open("rb") as written:
                os.fsync(written.fileno())
            path.replace(self._folder / path.name)
        # A loader prefers the single file, so that goes first.
        for path in sorted(self._folder.glob("*.safetensors"), key=lambda path: path.name != _SINGLE):
            if path.name in old:
                path.unlink()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
