"""The names of DeepEP's extension module."""

import torch

from deep_ep._absent import BUILD, LIBRARIES, RAW, absent_names
from deep_ep._config import Config, get_low_latency_rdma_size_hint, is_sm90_compiled
from deep_ep._runtime import Runtime as Buffer
from deep_ep.utils.event import EventHandle

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EventHandle", "get_low_latency_rdma_size_hint", "is_sm90_compiled", "topk_idx_t"]
__getattr__ = absent_names(
    __name__,
    {
        BUILD: ("init_jit",),
        LIBRARIES: ("get_local_nccl_unique_id", "create_nccl_comm", "destroy_nccl_comm"),
        RAW: (
            *("ElasticBuffer", "create_cpu_handle", "calculate_elastic_buffer_size", "get_elastic_buffer_alignment"),
            *("get_physical_domain_size", "get_logical_domain_size"),
        ),
    },
)
