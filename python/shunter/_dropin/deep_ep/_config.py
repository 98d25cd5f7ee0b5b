"""Tuning settings and size hints. No hint is below DeepEP's, because frameworks plan their memory by those."""

from dataclasses import dataclass

from deep_ep import _heap
from deep_ep._absent import PCIE, mark_absent
from shunter import _checks
from shunter._builder import round_up

# To DeepEP's first API, a node is this many consecutive ranks.
NODE_RANKS = 8
# The low-latency hint is not told the top-k, so it allows for the largest that DeepEP takes. With at most one
# expert on each rank, it allows for as many as a node has.
_LOW_LATENCY_TOPK = 11


def nominal_nodes(ranks: int) -> int:
    return -(-ranks // NODE_RANKS)


@dataclass
class Config:
    """The tuning of a normal call. `num_sms` limits the SMs that it uses. The chunk sizes only affect size hints."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    __hash__ = object.__hash__

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns a budget for the traffic within a node."""
        ring = self.num_max_nvl_chunked_recv_tokens * (hidden_bytes + 2056)
        rings = self.num_sms // 2 * min(num_ranks, NODE_RANKS)
        return round_up(rings * (8 * nominal_nodes(num_ranks) + 12 + ring), 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns a budget for the traffic between nodes."""
        if num_ranks <= NODE_RANKS:
            return 0
        tokens = round_up(self.num_max_rdma_chunked_recv_tokens, max(self.num_max_rdma_chunked_send_tokens, 1))
        rings = self.num_sms // 2 * nominal_nodes(num_ranks)
        return round_up(rings * (144 + 2 * tokens * (hidden_bytes + 2072)), 128)


mark_absent(Config, PCIE, "get_pcie_buffer_size_hint")


def default_config(num_sms: int, num_ranks: int) -> Config:
    """Returns a config whose hints equal DeepEP's within a node, for any number of ranks."""
    rings = ((8, 256), (64, 288), (96, 480), (128, 560))
    return Config(num_sms, 8, next((tokens for most, tokens in rings if num_ranks <= most), 720), 16, 128)


def get_low_latency_rdma_size_hint(
    num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
) -> int:
    """Returns DeepEP's budget for the low-latency calls, or the engine's if they need more to take one wave."""
    cap = _checks.count("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, 0)
    hidden, experts = _checks.count("hidden", hidden, 1), _checks.count("num_experts", num_experts, 1)
    blocks, rows = hidden // 128, experts * cap
    outward, back = 16 + 2 * hidden, 4 * blocks + 2 * hidden
    staging = max(cap * outward, rows * back) + rows * max(outward, back)
    theirs = (2 * staging + 2 * round_up(4 * experts, 128)) // 128 * 128 + 128
    ranks = _checks.count("num_ranks", num_ranks, 1)
    topk = min(_LOW_LATENCY_TOPK if experts > ranks else NODE_RANKS, experts)
    return max(theirs, _heap.hint(ranks, _heap.Demand(cap, hidden, topk, experts, False), ranks <= NODE_RANKS))


def is_sm90_compiled() -> bool:
    """Returns True. Callers ask this to learn whether FP8 works, which it does on every device."""
    return True
