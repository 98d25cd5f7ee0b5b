"""The common part of ElasticBuffer and EPBuffer. They differ only in their signatures."""

from typing import Any

import torch

from deep_ep import _domains, _heap
from deep_ep._absent import absent
from deep_ep._ep_calls import Calls
from deep_ep._ep_shape import BufferOptions
from deep_ep._runtime import Groups, Runtime, before_joining, byte_count
from deep_ep.utils.event import EventHandle
from shunter import _checks, _group
from shunter._abi import Kind
from shunter._errors import MisuseError, ShunterError
from shunter._rendezvous import gather_through

_USUAL_TOPK = 8
# A caller that prefers overlap is advised to use this many SMs.
_OVERLAPPING_SMS = 16


class Default(int):
    """The default of an argument. Its type tells it apart from the same number given by a caller."""


CPU_TIMEOUT, GPU_TIMEOUT = Default(300), Default(100)


def _timeout(*timeouts: float | None) -> str:
    """Returns the larger of the timeouts that the caller has given, as SHUNTER_TIMEOUT has it."""
    given = [seconds for seconds in timeouts if seconds is not None and not isinstance(seconds, Default)]
    seconds = max(given, default=CPU_TIMEOUT)
    if not 0.001 <= seconds < 2**31:
        raise ShunterError(f"the timeout is {seconds} seconds; give a real time")
    return f"{seconds:f}"


class UnifiedBuffer:
    """This rank's part of a group, with the calls of DeepEP's second API. It chooses devices as `Buffer` does."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None,
        *,
        cap: int,
        hidden: int,
        topk: int,
        deterministic: bool,
        hybrid: bool,
        multiple_reduction: bool,
        prefer_overlap: bool,
        queue_pairs: int,
        timeouts: tuple[float | None, ...],
        extra: tuple[Any, str, str],
        explicitly_destroy: bool,
    ) -> None:
        """`extra` has the value and the name of the argument that asks for a missing feature, and then the reason."""
        all_gather = gather_through(group)
        with before_joining(None if group is None else all_gather):
            if extra[0]:
                absent(*extra[1:])
            if num_bytes is None:
                num_bytes = self.get_buffer_size_hint(group, cap, hidden, topk, False, hybrid, multiple_reduction)
            heap, timeout = byte_count("num_bytes", num_bytes), _timeout(*timeouts)
        self.group, self.num_bytes, self.num_max_tokens_per_rank = group, num_bytes, cap
        self.rank_idx: int = group.rank()
        self.num_ranks: int = group.size()
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.allow_multiple_reduction = hybrid, multiple_reduction
        self.prefer_overlap_with_compute, self.num_allocated_qps = prefer_overlap, queue_pairs or 1
        forwards = not (multiple_reduction and hybrid)
        first = _group.join(self.rank_idx, self.num_ranks, all_gather, heap, False, forwards, SHUNTER_TIMEOUT=timeout)
        self._groups = Groups(first)
        self.runtime: Runtime | None = Runtime(self._groups)

        _domains.known_nodes[group] = first.node_of
        self.num_rdma_ranks, self.num_nvlink_ranks = _domains.physical_size(first.node_of)
        self.num_scaleout_ranks, self.num_scaleup_ranks = _domains.logical_size(first.node_of, hybrid)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank_idx, self.num_scaleup_ranks)
        sum_nodes = not forwards and first.nodes > 1
        self._options = BufferOptions(bool(multiple_reduction), sum_nodes, self.num_scaleup_ranks, bool(prefer_overlap))
        self._calls: dict[torch.device, Calls] = {}

    def destroy(self) -> None:
        """Waits for queued calls and frees the heap. Tensors that calls have returned stay valid."""
        if not self.explicitly_destroy:
            raise MisuseError("destroy needs a buffer that was made with explicitly_destroy=True")
        runtime, self.runtime = self.runtime, None
        self._calls.clear()
        if runtime is not None:
            runtime.destroy()

    def _alive(self) -> Groups:
        if self.runtime is None:
            raise ShunterError("this buffer has been destroyed")
        return self._groups

    def _calls_for(self, x: Any) -> Calls:
        if isinstance(x, (tuple, list)) and x:
            x = x[0]
        try:
            return self._calls[x.device]
        except (AttributeError, KeyError):
            group = self._alive().group_for(x)
            return self._calls.setdefault(group.where, Calls(group, self._options))

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Returns a value for `num_bytes` with which each call fits in the heap at once, up to the engine's limits.

        The combine decides the size, and its rows are BF16 whatever the dispatch sends. This is not collective.
        """
        cap = _checks.count("num_max_tokens_per_rank", num_max_tokens_per_rank, 1)
        topk = _checks.count("num_topk", num_topk, 0) or _USUAL_TOPK
        demand = _heap.Demand(cap, _checks.count("hidden", hidden, 1), topk, 0, bool(allow_multiple_reduction))
        return _heap.hint(group.size(), demand, not (allow_hybrid_mode and allow_multiple_reduction))

    @staticmethod
    def capture() -> EventHandle:
        """Returns an event that follows the work on the current stream."""
        return EventHandle()

    def get_comm_stream(self) -> Any:
        """Returns the stream of the calls that are asynchronous or follow an event."""
        return self._alive().comm_stream()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """Returns the number of nodes, and the number of ranks on the largest node."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Returns the physical sizes in hybrid mode on equal nodes, and otherwise 1 and the number of ranks."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """Returns a value for `num_sms`: 16 if overlap is preferred, and otherwise all SMs. No argument matters."""
        where = self._alive().first.where
        if self.prefer_overlap_with_compute or where.type != "cuda":
            return _OVERLAPPING_SMS
        return int(torch.cuda.get_device_properties(where).multi_processor_count)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Returns a value for num_qps, which calls ignore: the transport opens its own connections."""
        return self.num_allocated_qps

    def _barrier(self, on_comm_stream: bool, with_cpu_sync: bool) -> None:
        """Dispatches no tokens. Like every round, that ends on no rank before all have begun it."""
        group = self._alive().first
        x, ids = (torch.empty((0, 1), dtype=dtype, device=group.where) for dtype in (torch.bfloat16, torch.int64))
        arguments = x, ids, None, None, group.size, 1, 1, 1, None, False, False, False, False, False
        if with_cpu_sync:
            group.device.synchronize()
        self._calls_for(x).make(Kind.DISPATCH, arguments, None, None, False, on_comm_stream, False)
        if with_cpu_sync:
            group.wait()
