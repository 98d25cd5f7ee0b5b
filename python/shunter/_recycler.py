"""Reuses the memory of large outputs on the CPU, as PyTorch's caching allocator does on a GPU.

The C library hands a large block back to the system when it is freed, and having its pages cleared and mapped again
takes half as long as the call that fills them.
"""

import math
import sys
import threading

import torch

from shunter import _library

# Below this size, glibc keeps freed blocks itself.
_LEAST_BYTES = 32 << 20
_MOST_KEPT = 6
_UNIT = 2 << 20

# This is private to PyTorch. Without it, nothing is reused.
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Block:
    """An ordinary storage, and a way to tell whether anybody else holds it."""

    def __init__(self, size: int) -> None:
        self.storage, self._size = torch.UntypedStorage(size, device="cpu"), size
        self._alone = self._holders()

    def _holders(self) -> tuple[int, int]:
        assert _use_count is not None
        return _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def serves(self, size: int) -> bool:
        if not size <= self._size <= size + size // 8 or self._holders() != self._alone:
            return False
        # Its last holder may have resized it, or shared it with another process or with NumPy.
        storage = self.storage
        return bool(storage.nbytes() == self._size and storage.resizable() and not storage.is_shared())


class Recycler:
    """Remembers the latest large outputs' storages, and gives one out again once its tensors are gone."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = _library.fork_safe(threading.Lock())

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or _use_count is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            # Rounding up lets a block serve a later call that receives a few more rows.
            block = next((block for block in self._blocks if block.serves(size)), None) or _Block(size + -size % _UNIT)
            self._blocks = [block, *(other for other in self._blocks if other is not block)][:_MOST_KEPT]
            return torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape)  # type: ignore[call-overload, no-any-return, unused-ignore]

    def clear(self) -> None:
        self._blocks = []
