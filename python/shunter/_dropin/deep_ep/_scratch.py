"""Memory that DeepEP hands out from its own buffer. Here it lies outside the heap, which peers may be reading."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shunter._errors import ShunterError
from shunter._group import Group


class CombineInput:
    """The memory to which experts write for a zero-copy combine. Every shape is a view of the largest so far."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._memory: Tensor | None = None
        self._given: Tensor | None = None
        # A graph keeps the addresses that it has captured, so such memory must outlast its replacement.
        self._captured = False
        self._outgrown: list[Tensor] = []

    def for_experts(self, shape: tuple[int, ...]) -> Tensor:
        """Returns the tensor that the experts fill for the next combine."""
        self._captured |= self._group.device.is_capturing()
        if self._given is None or self._given.shape != shape:
            size = math.prod(shape)
            # The memory outlives this call, so it must not be an inference tensor.
            with torch.inference_mode(False):
                if self._memory is None or len(self._memory) < size:
                    self._memory = torch.empty(self._outgrow(size), dtype=torch.bfloat16, device=self._group.where)
                self._given = self._memory[:size].view(shape)
        return self._given

    def _outgrow(self, size: int) -> int:
        """Drops the current memory, and returns the size of its replacement."""
        old, self._memory, self._given = self._memory, None, None
        device, streams = self._group.device, self._group.streams
        captured, self._captured = self._captured, device.is_capturing()
        if old is not None and captured:
            # With doubling, all that is kept for graphs is smaller than the memory in use.
            self._outgrown.append(old)
            return max(size, 2 * len(old))
        if old is not None:
            device.record_stream(old, streams.comm)
            device.record_stream(old, streams.current())
        return size

    def for_combine(self, shape: tuple[int, ...]) -> Tensor:
        """Returns the tensor that was last given, for a combine of that shape."""
        if self._given is None or self._given.shape != shape:
            raise ShunterError(
                "zero_copy reads the tensor of get_next_low_latency_combine_buffer; call that first, with this handle"
            )
        self._captured |= self._group.device.is_capturing()
        return self._given


class LocalBuffer:
    """The memory behind get_local_buffer_tensor. It starts as zeros, so vLLM's zeroing need not allocate it."""

    def __init__(self, size: int, where: torch.device) -> None:
        self.size, self.where = size, where
        self.memory: Tensor | None = None

    def view(self, dtype: torch.dtype, offset: int, count: int) -> Tensor:
        # The memory outlives this call, so it must not be an inference tensor.
        with torch.inference_mode(False):
            if self.memory is None:
                self.memory = torch.zeros(self.size, dtype=torch.uint8, device=self.where)
            return self.memory[offset : offset + count * dtype.itemsize].view(dtype)

    def lazy_view(self, dtype: torch.dtype, offset: int, count: int) -> Tensor:
        """Returns what `view` does, but allocates nothing until the tensor is used for more than zeroing."""
        if self.memory is not None:
            return self.view(dtype, offset, count)
        lazy = torch.empty(count, dtype=dtype, device="meta").as_subclass(_LazyView)
        lazy.source = self, dtype, offset, count
        return lazy


class _LazyView(Tensor):
    """Stands for a view of a LocalBuffer, which takes its place in every use of its values."""

    source: tuple[LocalBuffer, torch.dtype, int, int]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        # The getter of a property is a method of its descriptor.
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        if name in ("shape", "size", "numel", "__len__", "dim", "ndim", "dtype", "element_size", "nbytes"):
            return super().__torch_function__(function, types, arguments, keywords)  # type: ignore[no-untyped-call, unused-ignore]
        if name == "device":
            return arguments[0].source[0].where
        if name == "zero_" and arguments[0].source[0].memory is None:
            return arguments[0]
        arguments, keywords = tree_map_only(cls, lambda lazy: LocalBuffer.view(*lazy.source), (arguments, keywords))
        return function(*arguments, **(keywords or {}))
