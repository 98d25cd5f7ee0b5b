"""Version 2.5 of DeepEP's second API."""

from typing import Any

from torch import Tensor

from deep_ep._absent import BALANCING, mark_absent
from deep_ep._ep_handle import EPHandle
from deep_ep._unified import CPU_TIMEOUT, GPU_TIMEOUT, UnifiedBuffer
from deep_ep.utils.event import EventHandle
from shunter._abi import Kind

__all__ = ["EPBuffer", "EPHandle"]


class EPBuffer(UnifiedBuffer):
    """This rank's part of a group, with the calls of DeepEP 2.5.

    The constructor is collective. `num_bytes` is the budget for the heap, which is the memory through which rows
    travel. Its default is the result of `get_buffer_size_hint`.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = CPU_TIMEOUT,
        num_gpu_timeout_secs: int = GPU_TIMEOUT,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(
            group,
            num_bytes,
            cap=num_max_tokens_per_rank,
            hidden=hidden,
            topk=num_topk,
            deterministic=deterministic,
            hybrid=allow_hybrid_mode,
            multiple_reduction=allow_multiple_reduction,
            prefer_overlap=prefer_overlap_with_compute,
            queue_pairs=num_allocated_qps,
            timeouts=(num_cpu_timeout_secs, num_gpu_timeout_secs),
            extra=(lb_allocation_plan_or_num_bytes, "lb_allocation_plan_or_num_bytes", BALANCING),
            explicitly_destroy=explicitly_destroy,
        )

    def barrier(self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Makes the current stream wait until all ranks have called this. With `with_cpu_sync` the host waits too."""
        self._barrier(wait_comm_stream, with_cpu_sync)

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Works as `ElasticBuffer.dispatch` does, and also takes `defer_epilogue`.

        With that option the call only sends, and returns just an event. Waiting for the event receives the rows, and
        returns the other four results.
        """
        cap = num_max_tokens_per_rank
        if cap is None and handle is None:
            cap = self.num_max_tokens_per_rank
        arguments = (
            x, topk_idx, topk_weights, cumulative_local_expert_recv_stats, num_experts, cap, expert_alignment,
            num_sms, handle, do_handle_copy, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf,
        )  # fmt: skip
        return self._calls_for(x).make(
            Kind.DISPATCH,
            arguments,
            previous_event,
            None,
            async_with_compute_stream,
            allocate_on_comm_stream,
            defer_epilogue,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Works as `ElasticBuffer.combine` does. With `defer_epilogue`, the wait receives the rows and reads `bias`."""
        arguments = x, handle, topk_weights, bias, num_sms
        return self._calls_for(x).make(
            Kind.COMBINE,
            arguments,
            previous_event,
            None,
            async_with_compute_stream,
            allocate_on_comm_stream,
            defer_epilogue,
        )


mark_absent(EPBuffer, BALANCING, "lb_get_redundancy_mapping", "lb_get_theoretical_num_sms")
mark_absent(EPBuffer, BALANCING, "lb_prefetch_weights", "lb_reduce_grads")
