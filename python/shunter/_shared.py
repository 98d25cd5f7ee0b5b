"""Tensors in memory that all ranks of a node can read."""

import ctypes
import weakref
from typing import Any, NoReturn

import torch

from shunter._abi import Arguments, Operation
from shunter._errors import RefusedError, ShunterError, reason_of
from shunter._group import Group


class _OnGPU:
    """Shows PyTorch a range of a GPU's memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


class SharedBuffers:
    """A group's shared buffers. The engine releases them with the group, so each keeps the group alive."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def make(self, size: int) -> torch.Tensor:
        """Returns a new buffer of that many bytes. It is collective."""
        group = self._group
        with group.lock:
            address = group.call_and_wait(Operation.ALLOC_SHARED, Arguments(shared_bytes=size))
        on_cpu = group.where.type == "cpu"
        owner: Any = (ctypes.c_char * size).from_address(address) if on_cpu else _OnGPU(address, size)
        owner.group, self._owners[address] = group, owner
        return torch.frombuffer(owner, dtype=torch.uint8) if on_cpu else torch.as_tensor(owner, device=group.where)

    def refuse(self, error: ShunterError) -> NoReturn:
        """Takes the place of `make` after an error. It asks for a size that the engine refuses on all ranks."""
        try:
            self.make(-1)
        except ShunterError as refusal:
            raise RefusedError(reason_of(error), refusal.ranks, cause="refused") from None
        raise error

    def holding(self, tensor: torch.Tensor) -> int:
        """Returns the address of the buffer in which a tensor lies, or 0."""
        address = tensor.untyped_storage().data_ptr()
        return address if address in self._owners else 0

    def in_use(self) -> bool:
        """Reports whether any tensor still lies in one of the buffers."""
        return len(self._owners) > 0
