"""Questions about a group and its hardware."""

from typing import Any

from deep_ep._absent import PROBES, TESTS, absent_names
from deep_ep._domains import get_logical_domain_size, get_physical_domain_size

__all__ = [
    "check_nvlink_connections",
    "check_torch_deterministic",
    "get_logical_domain_size",
    "get_physical_domain_size",
]


def check_nvlink_connections(
    group: Any,
    allow_nvlink_for_normal_mode: bool = True,
    allow_nvlink_for_low_latency_mode: bool = True,
    low_latency_mode: bool = False,
) -> None:
    """Accepts any group. Shunter does not need NVLink, and checks a group's links when it makes a buffer."""


def check_torch_deterministic() -> None:
    """Accepts any settings. Shunter also works when PyTorch fills new tensors in its deterministic mode."""


__getattr__ = absent_names(
    __name__,
    {
        TESTS: ("init_dist", "init_seed", "get_local_seed", "get_global_seed", "dist_print"),
        PROBES: ("get_nvlink_gbs", "get_rdma_gbs", "check_fast_rdma_atomic_support"),
    },
)
