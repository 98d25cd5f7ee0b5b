"""DeepEP's second API, as of version 2.1."""

from typing import Any

from torch import Tensor

from deep_ep._absent import AGRS, ENGRAM, LIBRARIES, PP, mark_absent
from deep_ep._ep_handle import EPHandle
from deep_ep._unified import CPU_TIMEOUT, GPU_TIMEOUT, UnifiedBuffer
from deep_ep.utils.event import EventHandle
from shunter._abi import Kind

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(UnifiedBuffer):
    """This rank's part of a group, with the calls of DeepEP 2.1.

    The constructor is collective. `num_bytes` is the budget for the heap, which is the memory through which rows
    travel. Its default is the result of `get_buffer_size_hint`.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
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
            extra=(num_cpu_bytes, "num_cpu_bytes", ENGRAM),
            explicitly_destroy=explicitly_destroy,
        )

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Makes the current stream wait until all ranks have called this. With `with_cpu_sync` the host waits too."""
        self._barrier(use_comm_stream, with_cpu_sync)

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
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Any:
        """Sends each token once to each of its ranks, or with do_expand to each of its experts.

        It returns the rows, their local ids, their weights, a handle and an event. The rows are ordered by source rank
        and token. With `do_expand` they are first grouped by expert, and the ids are None.

        The host waits for the number of rows, unless the call is given a `handle` or `do_cpu_sync` is False. In the
        latter case the outputs have the size of the worst case.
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
            previous_event_before_epilogue,
            async_with_compute_stream,
            allocate_on_comm_stream,
            False,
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
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Any:
        """Returns the sum of each token's bias and rows, each choice's weight from its expert's rank, and an event."""
        arguments = x, handle, topk_weights, bias, num_sms
        return self._calls_for(x).make(
            Kind.COMBINE,
            arguments,
            previous_event,
            previous_event_before_epilogue,
            async_with_compute_stream,
            allocate_on_comm_stream,
            False,
        )


mark_absent(ElasticBuffer, LIBRARIES, "nccl_comm_handle")
mark_absent(ElasticBuffer, ENGRAM, "engram_write", "engram_fetch", "get_engram_storage_size_hint")
mark_absent(ElasticBuffer, PP, "pp_set_config", "pp_send", "pp_recv", "get_pp_buffer_size_hint")
mark_absent(ElasticBuffer, AGRS, "all_gather", "agrs_set_config", "agrs_new_session", "agrs_get_inplace_tensor")
mark_absent(ElasticBuffer, AGRS, "create_agrs_session", "destroy_agrs_session")
mark_absent(ElasticBuffer, AGRS, "get_agrs_buffer_size_hint", "get_agrs_num_max_session_bytes")
