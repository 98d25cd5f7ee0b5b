"""DeepEP's first API."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from deep_ep import _config, _layout, _shrink
from deep_ep._absent import LIBRARIES, PCIE, mark_absent
from deep_ep._config import Config
from deep_ep._low_latency import Handle, Hook, LowLatency
from deep_ep._normal import Call
from deep_ep._nvfp4 import Nvfp4
from deep_ep._runtime import Groups, Runtime, before_joining, byte_count, reject_keywords
from deep_ep._scratch import LocalBuffer
from deep_ep.utils.event import EventHandle, EventOverlap, event_to_follow, handle_for
from shunter import _checks, _group
from shunter._abi import Kind
from shunter._errors import MisuseError, ShunterError
from shunter._rendezvous import gather_through
from shunter._streams import CommScope

Tensor = torch.Tensor
Rows = Tensor | tuple[Tensor, Tensor]
Dispatched = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, tuple[Tensor, ...] | None, EventOverlap]


class Buffer:
    """This rank's part of a group, with the calls of DeepEP's first API.

    The constructor is collective. The Buffer runs on the current GPU, or on the CPU if PyTorch sees no GPU. The first
    call with tensors on the other kind of device sets that device up too. The sum of `num_nvl_bytes` and
    `num_rdma_bytes` is the budget for the heap, which is the memory through which rows travel.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        **others: Any,
    ) -> None:
        all_gather = gather_through(group) if group is not None else getattr(comm, "allgather", None)
        with before_joining(all_gather):
            reject_keywords(others)
            sizes = byte_count("num_nvl_bytes", num_nvl_bytes), byte_count("num_rdma_bytes", num_rdma_bytes)
        if all_gather is None:
            raise ValueError("shunter: a Buffer needs a process group, or an MPI communicator as comm")
        rank, size = (comm.Get_rank(), comm.Get_size()) if group is None else (group.rank(), group.size())
        self.rank: int = rank
        self.group_size: int = size
        self.group = comm if group is None else group
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        # These are NCCL's values for always, where it joins hosts, and never. The environment overrides them.
        fabric = "1" if use_fabric else "2" if allow_mnnvl else "0"
        # DeepEP takes so few ranks for one node, so their normal combine has no sums per node.
        forwards = size <= _config.NODE_RANKS
        first = _group.join(rank, size, all_gather, sum(sizes), bool(enable_shrink), forwards, NCCL_MNNVL_ENABLE=fabric)
        self._groups = Groups(first)
        self.runtime: Runtime | None = Runtime(self._groups)
        self._low_latency: dict[torch.device, LowLatency] = {}
        self._local_buffers = [LocalBuffer(size, first.where) for size in sizes]

    def destroy(self) -> None:
        """Waits for queued calls and frees the heap. Tensors that calls have returned stay valid."""
        if not self.explicitly_destroy:
            raise MisuseError("destroy needs a Buffer that was made with explicitly_destroy=True")
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            runtime.destroy()
        self._low_latency.clear()
        self._local_buffers.clear()

    def _alive(self) -> Groups:
        if self.runtime is None:
            raise ShunterError("this Buffer has been destroyed")
        return self._groups

    is_sm90_compiled = staticmethod(_config.is_sm90_compiled)
    get_low_latency_rdma_size_hint = staticmethod(_config.get_low_latency_rdma_size_hint)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the most SMs that a normal call uses if it is given no config."""
        Buffer.num_sms = _checks.count("new_num_sms", new_num_sms, 0)

    @staticmethod
    def capture() -> EventOverlap:
        """Returns an event that follows the work on the current stream."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return _config.default_config(Buffer.num_sms, num_ranks)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return _config.default_config(Buffer.num_sms, num_ranks)

    def get_comm_stream(self) -> Any:
        """Returns the stream on which normal calls and asynchronous calls run."""
        return self._alive().comm_stream()

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Sequence[int] | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Returns a view of scratch memory with `num_nvl_bytes` or `num_rdma_bytes` bytes. `offset` counts bytes.

        The memory is allocated on first use, and no call touches it. It is not the heap, which peers may be reading.
        """
        self._alive()
        local = self._local_buffers[bool(use_rdma_buffer)]
        room = (local.size - offset) // dtype.itemsize
        wanted = room if size is None else math.prod(size)
        if offset < 0 or offset % dtype.itemsize != 0 or not 0 <= wanted <= room:
            raise MisuseError(
                f"a buffer of {local.size} bytes does not have {wanted} aligned {dtype} at offset {offset}"
            )
        if size is None:
            return local.lazy_view(dtype, offset, wanted)
        return local.view(dtype, offset, wanted).view(tuple(size))

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Says where this rank's tokens go. It is not collective.

        It returns the number of tokens for each rank, the number for each group of eight ranks, the number of choices
        of each expert, a boolean matrix [tokens, ranks], and an event.
        """
        group = self._alive().group_for(topk_idx)
        streams = group.streams
        _checks.tensor("topk_idx", topk_idx, group.where, torch.int64, None, None)
        experts = _checks.count("num_experts", num_experts, 1)
        after = event_to_follow(streams, previous_event)
        with CommScope(streams, after, async_finish, allocate_on_comm_stream) as scope:
            scope.uses(topk_idx)
            layout = _layout.compute(group, scope, topk_idx, experts, bool(async_finish))
        return *layout, EventOverlap(handle_for(streams, scope.done))

    @contextlib.contextmanager
    def _normal_call(
        self, kind: Kind, x: Any, config: Config | None, previous: Any, asynchronous: bool, allocate_on_comm: bool
    ) -> Iterator[tuple[Call, EventOverlap]]:
        """Surrounds a normal call. Its event is filled in at the end."""
        group = self._alive().group_for(x[0] if isinstance(x, tuple | list) and x else x)
        streams, event = group.streams, EventOverlap()
        with group.lock:
            try:
                sms = _checks.count("num_sms", (Buffer if config is None else config).num_sms, 0)
                with CommScope(streams, event_to_follow(streams, previous), asynchronous, allocate_on_comm) as scope:
                    yield Call(group, scope, (streams.raw_comm, sms, bool(asynchronous))), event
            except Exception as error:
                group.refuse(kind, error)
        event.event = handle_for(streams, scope.done)

    def dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: Any,
    ) -> Dispatched:
        """Sends each token once to each of its ranks.

        It returns the rows, which are ordered by source rank and token, their local ids, their weights, the count of
        each local expert, a handle and an event. The host waits for the counts, unless the call is given a `handle` or
        `num_worst_tokens`.
        """
        streaming = previous_event, async_finish, allocate_on_comm_stream
        with self._normal_call(Kind.DISPATCH, x, config, *streaming) as (call, event):
            reject_keywords(others)
            sent = call.check_inputs(x, topk_idx, topk_weights)
            if handle is not None:
                return call.dispatch_again(sent, call.unpack(handle)).x(), None, None, None, None, event
            align = _checks.count("expert_alignment", expert_alignment, 1)
            max_rows = _checks.count("num_worst_tokens", num_worst_tokens, 0)
            received, counts, made = call.dispatch(sent, is_token_in_rank, num_tokens_per_expert, align, max_rows)
            return received.x(), received.ids, received.weights, counts, made, event

    def combine(
        self,
        x: Tensor,
        handle: tuple[Any, ...],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns, for each token, the sum of its bias and its rows, and the sum of their topk_weights."""
        streaming = previous_event, async_finish, allocate_on_comm_stream
        with self._normal_call(Kind.COMBINE, x, config, *streaming) as (call, event):
            reject_keywords(others)
            return *call.combine(x, call.unpack(handle), topk_weights, bias), event

    def internode_dispatch(
        self,
        x: Rows,
        handle: tuple[Any, ...] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: Any,
    ) -> Dispatched:
        """Calls `dispatch`, which serves any number of nodes."""
        return self.dispatch(
            x,
            handle,
            num_tokens_per_rank,
            num_tokens_per_rdma_rank,
            is_token_in_rank,
            num_tokens_per_expert,
            topk_idx,
            topk_weights,
            expert_alignment,
            config=config,
            previous_event=previous_event,
            async_finish=async_finish,
            allocate_on_comm_stream=allocate_on_comm_stream,
            **others,
        )

    internode_combine = combine

    def _low_latency_for(self, tensor: object) -> LowLatency:
        group = self._alive().group_for(tensor)
        return self._low_latency.setdefault(group.where, LowLatency(group))

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Clears nothing, because no call needs that. With `enable_shrink`, it masks any rank that does not call it."""
        self._alive()
        if self.enable_shrink:
            _shrink.probe(next(iter(self._low_latency.values()), None) or self._low_latency_for(None))

    def _shrinking(self) -> Groups:
        if not self.enable_shrink:
            raise MisuseError("the mask calls need a Buffer that was made with enable_shrink=True")
        return self._alive()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Makes later calls leave a rank out, or include it again. Every running rank should make this call."""
        for group in self._shrinking().by_device.values():
            _shrink.update(group, rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills `mask_status` with an int32 for each rank, which is 1 if earlier calls may have left that rank out."""
        groups = self._shrinking()
        _shrink.query(
            groups.by_device.get(getattr(mask_status, "device", groups.first.where), groups.first), mask_status
        )

    def low_latency_clean_mask_buffer(self) -> None:
        """Includes every running rank again. It is collective among those ranks, unless no rank is masked."""
        for group in self._shrinking().by_device.values():
            _shrink.clean(group)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: Any,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Sends each token to each of its experts.

        It returns the rows as [local experts, ranks * num_max_dispatch_tokens_per_rank, hidden], their counts, a
        handle, an event and a hook. With `return_recv_hook` the call only sends, and the results are valid once the
        hook has run.

        With `use_fp8=False, use_nvfp4=True` and an `x_global_scale`, it casts the rows to NVFP4, as DeepEP's branch
        hybrid-ep does.
        """
        try:
            calls, here = self._low_latency[x.device], True
        except (AttributeError, KeyError):
            calls, here = self._low_latency_for(x), False
        return calls.dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            use_fp8,
            round_scale,
            use_ue8m0,
            async_finish,
            return_recv_hook,
            others,
            here,
        )

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        per_token_scale: Tensor | None = None,
        swizzle_scales: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, Handle, EventOverlap, Hook | None]:
        """Does what `low_latency_dispatch` does for rows that are NVFP4 already, and changes none of their bits.

        `x` is uint8 [tokens, hidden / 2], and `x_scales` has a byte for each 16 values. The first result has the rows,
        their scales, and each row's `per_token_scale` or None.
        """
        calls, given = self._low_latency_for(x), Nvfp4(given=(x_scales, per_token_scale, swizzle_scales))
        shape = num_max_dispatch_tokens_per_rank, num_experts
        return calls.dispatch(
            x, topk_idx, *shape, None, None, False, False, False, async_finish, return_recv_hook, given, False
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum of its experts' rows, an event and a hook.

        `topk_idx` must be the same as in the handle's dispatch, except that you may drop a choice by setting it to -1.

        With `overlap=True`, another stream may still be writing `x`. The call then reads a row only once its signal in
        `src_signals` or `comp_signal` shows `src_signal_expect_value` or `threshold`.
        """
        try:
            calls, here = self._low_latency[x.device], True
        except (AttributeError, KeyError):
            calls, here = self._low_latency_for(x), False
        return calls.combine(
            x,
            topk_idx,
            topk_weights,
            handle,
            use_logfmt,
            zero_copy,
            async_finish,
            return_recv_hook,
            out,
            combine_wait_recv_cost_stats,
            others,
            here,
        )

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> Tensor:
        """Returns the tensor that the next combine with zero_copy reads in place of x."""
        return self._low_latency_for(handle[0]).combine_input(handle)


mark_absent(Buffer, LIBRARIES, "nvshmem_qp_depth")
mark_absent(Buffer, PCIE, "dispatch_pcie", "combine_pcie", "disable_nvlink_for_normal_mode")
