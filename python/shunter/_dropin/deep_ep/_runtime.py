"""The engine's groups behind one Buffer."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from deep_ep._absent import LIBRARIES, RAW, mark_absent
from deep_ep._config import NODE_RANKS, nominal_nodes
from shunter import _checks, _library
from shunter._errors import ShunterError
from shunter._group import AllGather, Group, refuse_to_join


@functools.lru_cache(maxsize=64)
def warn_once(message: str) -> None:
    logging.getLogger("shunter").warning("shunter: %s", message)


def reject_keywords(keywords: Mapping[str, Any], switch: str = "", *dependents: str) -> None:
    """Refuses keywords from other branches of DeepEP. It allows a switch that is off, and that switch's dependents."""
    for name, value in sorted(keywords.items(), key=lambda item: item[0] != switch):
        if name not in dependents and (name != switch or value):
            raise ShunterError(f"the keyword {name} is not implemented; turn off the option that passes it")


def byte_count(name: str, value: Any) -> int:
    """Checks the size of a buffer. Callers write such sizes as floats too."""
    if not 0 <= value < 2**61:
        raise ShunterError(f"{name} is {value}; give a real size")
    return int(value)


@contextlib.contextmanager
def before_joining(all_gather: AllGather | None) -> Iterator[None]:
    """Surrounds the checks of a constructor, and tells the other ranks if one fails."""
    try:
        yield
    except Exception as error:
        if all_gather is not None:
            refuse_to_join(all_gather, error)
        raise


class Groups:
    """A Buffer's first group, and the one for the other kind of device once a call has needed it."""

    def __init__(self, first: Group) -> None:
        self.first = first
        self.by_device = {first.where: first}
        self._joining = _library.fork_safe(threading.Lock())

    def group_for(self, tensor: object) -> Group:
        """Returns the group for a collective call's leading tensor, or else the one that is to refuse the call."""
        where = tensor.device if isinstance(tensor, torch.Tensor) else self.first.where
        if where in self.by_device:
            return self.by_device[where]
        with self._joining:
            if where.type in ("cpu", "cuda") and all(where.type != known.type for known in self.by_device):
                self.by_device[where] = self.first.on_device(where)
        return self.by_device.get(where, self.first)

    def comm_stream(self) -> Any:
        return self.first.streams.comm if self.first.where.type == "cuda" else torch.cpu.current_stream()


class Runtime:
    """The `runtime` of a buffer. It has DeepEP's queries, and Shunter's own methods for failures."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def is_available(self) -> bool:
        return bool(self._groups.by_device)

    def get_num_rdma_ranks(self) -> int:
        return nominal_nodes(self._groups.first.size)

    def get_rdma_rank(self) -> int:
        return self._groups.first.rank // NODE_RANKS

    def get_local_device_id(self) -> int:
        """Returns the number of the GPU, or -1 for the CPU."""
        return self._groups.first.where.index if self._groups.first.where.type == "cuda" else -1

    def check(self) -> None:
        """Raises the failure of a round that has ended, without waiting. This is Shunter's own."""
        for group in self._groups.by_device.values():
            group.check()

    def recover(self, survivors: Iterable[int] | None = None) -> list[int]:
        """Makes the Buffer work again, with all ranks that come or just those named. This is Shunter's own."""
        named = None if survivors is None else _checks.integers("survivors", survivors)
        for group in self._groups.by_device.values():
            group.recover(named)
        return self.lost()

    def lost(self) -> list[int]:
        """Returns the ranks that the Buffer goes on without. This is Shunter's own."""
        return sorted({rank for group in self._groups.by_device.values() for rank in group.lost()})

    def lacking(self, topk_idx: torch.Tensor, num_experts: int) -> torch.Tensor:
        """Returns, for each token, whether it chose an expert of a lost rank. This is Shunter's own."""
        ids = _checks.expert_ids(topk_idx)
        return self._groups.by_device.get(ids.device, self._groups.first).lacking(ids, num_experts)

    def invitation(self) -> str:
        """Returns the SHUNTER_INVITATION of a process that is to take a lost rank's place. This is Shunter's own."""
        return self._groups.first.invitation()

    def network_bytes(self) -> int:
        """Returns the bytes that this rank has handed to the network. This is Shunter's own."""
        return sum(group.info()["NetworkBytes"] for group in self._groups.by_device.values())

    def destroy(self) -> None:
        groups = list(self._groups.by_device.values())
        self._groups.by_device.clear()
        for group in groups:
            try:
                # Closing ends a call that another thread is waiting in.
                if not group.busy():
                    group.wait()
            except ShunterError as error:
                # Frameworks destroy a Buffer on their way out of another error, which this would hide.
                warn_once(f"a Buffer was destroyed after a failure: {str(error).removeprefix('shunter: ')}")
            finally:
                group.close()


mark_absent(Runtime, LIBRARIES, "get_root_rdma_rank", "get_local_ipc_handle", "get_local_nvshmem_unique_id", "sync")
mark_absent(Runtime, RAW, "get_local_buffer_tensor", "get_comm_stream", "get_dispatch_layout")
mark_absent(Runtime, RAW, "intranode_dispatch", "intranode_combine", "internode_dispatch", "internode_combine")
mark_absent(Runtime, RAW, "dispatch_pcie", "combine_pcie", "low_latency_dispatch", "low_latency_combine")
mark_absent(Runtime, RAW, "clean_low_latency_buffer", "get_next_low_latency_combine_buffer")
mark_absent(Runtime, RAW, "low_latency_update_mask_buffer", "low_latency_query_mask_buffer")
mark_absent(Runtime, RAW, "low_latency_clean_mask_buffer")
