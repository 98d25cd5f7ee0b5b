"""The buffer of DeepEP's branch hybrid-ep."""

from typing import Any

import torch
from torch import Tensor, float32

from deep_ep import _domains, _heap
from deep_ep._absent import TUNING, UNPERMUTED, mark_absent
from deep_ep._hybrid_calls import HybridCalls, Routing, on_host
from deep_ep._hybrid_config import BufferConfig, Configurer
from deep_ep._runtime import Groups, Runtime, before_joining
from shunter import _checks, _group
from shunter._abi import Kind
from shunter._calls import Options
from shunter._errors import ShunterError
from shunter._rendezvous import gather_through

__all__ = ["HybridEPBuffer", "indices_to_map"]

# The constructor is not told the top-k. With a larger one, a call may take more waves.
_USUAL_TOPK = 8


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Returns a bool routing map [tokens, experts], and float32 weights of that shape if `topk_weights` are given.

    The map remembers its top-k for as long as it is not edited, which makes its dispatch faster.
    """
    ids, shape = _checks.expert_ids(topk_idx), (num_of_tokens, num_of_experts)
    # An inference tensor does not count its edits.
    with torch.inference_mode(False):
        routing_map = torch.zeros(shape, dtype=torch.bool, device=ids.device)
    routing_map.scatter_(1, ids, True)
    vars(routing_map)["_shunter_topk"] = ids.shape[1], routing_map._version
    if topk_weights is None:
        return routing_map, None
    return routing_map, torch.zeros(shape, dtype=float32, device=ids.device).scatter_(1, ids, topk_weights.float())


def _known_topk(routing_map: Tensor) -> int:
    topk, version = getattr(routing_map, "_shunter_topk", (0, 0))
    return topk if topk and version == routing_map._version else 0


class HybridEPBuffer:
    """This rank's part of a group, with the calls of DeepEP's branch hybrid-ep. It chooses devices as `Buffer` does.

    The constructor is collective. Its sizes choose the heap, and later calls may exceed them. `num_sms_dispatch_api`
    and `num_sms_combine_api` limit the SMs that move a call's rows. The other options have no effect.
    """

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        all_gather = gather_through(group)
        self.group = group
        self.rank: int = group.rank()
        self.group_size: int = group.size()
        with before_joining(all_gather):
            hidden = _checks.count("hidden_dim", hidden_dim, 1)
            cap = max(_checks.count("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0), 1)
            local = _checks.count("num_local_experts", num_local_experts, 1)
            self._sms = (
                _checks.count("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0),
                _checks.count("num_sms_combine_api", num_sms_combine_api or 0, 0),
            )
            heap = _heap.hint(self.group_size, _heap.Demand(cap, hidden, _USUAL_TOPK, local * self.group_size, True))
        first = _group.join(self.rank, self.group_size, all_gather, heap)
        self._groups = Groups(first)
        self._calls: dict[torch.device, HybridCalls] = {}
        self.runtime = Runtime(self._groups)
        # Megatron-LM gives the tokens of each rank's first batch, but a cap must be the same on all ranks.
        self._cap: int = cap if _group.invited() else max(all_gather(cap))

        self.num_of_nodes, self.num_of_hybrid_ep_ranks_per_nvlink_domain = _domains.physical_size(first.node_of)
        self.node_rank = first.node_of[self.rank]
        self.local_rank = first.node_of[: self.rank].count(self.node_rank)
        sizes = hidden, self._cap, local, self.num_of_hybrid_ep_ranks_per_nvlink_domain, self.num_of_nodes
        self.configurer = Configurer(BufferConfig(*sizes))

    def empty_jit_cache(self) -> None:
        """Does nothing, because Shunter compiles nothing when it runs."""

    def _calls_for(self, hidden: object) -> HybridCalls:
        group = self._groups.group_for(hidden)
        if group.where not in self._calls:
            self._calls[group.where] = HybridCalls(group, *self._sms)
        return self._calls[group.where]

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: Any = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, tuple[Any, ...]]:
        """Sends each token to the experts that `routing_map`, `topk_idx` or an earlier `handle` gives it.

        It returns the rows, their weights, their scales, each local expert's rows, and a handle. The rows are ordered
        by expert, source rank and token. Each expert's are padded with zeros to `pad_multiple`, and counted with those.

        With `num_permuted_tokens` the output has that many rows. Any others are dropped, and the handle's last item is
        then 1. With `non_blocking` too, or with a handle, the host does not wait.
        """
        calls = self._calls_for(hidden)
        if use_host_meta is not None:
            non_blocking = not use_host_meta
        with calls.group.lock:
            try:
                x, scales, rows = calls.dense("hidden", hidden, None, None, None), scaling_factor, None
                if scales is not None:
                    scales = calls.dense("scaling_factor", scales, float32, len(x), None)
                if num_permuted_tokens is not None:
                    rows = _checks.count("num_permuted_tokens", num_permuted_tokens, 0)
                if handle is not None:
                    return *calls.repeat(x, scales, probs, handle, rows), handle.counts, handle
                if non_blocking and rows is None:
                    raise ShunterError("non_blocking needs num_permuted_tokens")
                routing, experts = _routing(calls, len(x), routing_map, topk_idx, probs, topk_weights, num_of_experts)
                if num_of_experts_per_rank is not None and num_of_experts_per_rank * self.group_size != experts:
                    raise ShunterError(
                        f"{self.group_size} ranks of {num_of_experts_per_rank} do not have {experts} experts"
                    )
                cap, align = max(self._cap, len(x)), _checks.count("pad_multiple", pad_multiple or 1, 1)
                options = (
                    Options(experts, 0, align, False, -1) if rows is None else Options(experts, cap, align, False, rows)
                )
                delivered, made = calls.dispatch(x, scales, routing, options)
            except Exception as error:
                calls.group.refuse(Kind.DISPATCH, error)
            if rows is None or non_blocking:
                return *delivered, made.counts, made
            calls.group.wait()
            return *delivered, on_host(made.counts.tolist(), calls.group), made

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Any = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the plain sum of each token's rows, and their `probs` as [tokens, experts], with zeros elsewhere."""
        calls = self._calls_for(hidden)
        with calls.group.lock:
            try:
                return calls.combine(hidden, probs, handle)
            except Exception as error:
                calls.group.refuse(Kind.COMBINE, error)


def _routing(
    calls: HybridCalls, tokens: int, routing_map: Any, ids: Any, probs: Any, weights: Any, experts: Any
) -> tuple[Routing, int]:
    """Checks the routing of a dispatch, and returns it with the number of experts."""
    if routing_map is not None:
        _, experts = _checks.strided("routing_map", routing_map, calls.group.where, torch.bool, tokens, None)
        return Routing(routing_map, None, probs, None, _known_topk(routing_map)), experts
    if ids is None:
        raise ShunterError("a dispatch needs routing_map, topk_idx or a handle")
    ids, experts = calls.dense("topk_idx", ids, None, tokens, None), _checks.count("num_of_experts", experts, 1)
    if probs is not None:
        return Routing(None, ids, calls.dense("probs", probs, float32, tokens, experts), None, 0), experts
    if weights is not None:
        weights = calls.dense("topk_weights", weights, float32, *ids.shape)
    return Routing(None, ids, None, weights, 0), experts


mark_absent(HybridEPBuffer, TUNING, "update_template_config")
mark_absent(HybridEPBuffer, UNPERMUTED, "dispatch", "combine")
