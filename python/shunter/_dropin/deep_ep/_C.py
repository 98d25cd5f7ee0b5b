"""The names of DeepEP's extension module."""

import torch

from deep_ep._config import Config, get_low_latency_rdma_size_hint, is_sm90_compiled
from deep_ep._runtime import Runtime as Buffer
from deep_ep.utils.event import EventHandle

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EventHandle", "get_low_latency_rdma_size_hint", "is_sm90_compiled", "topk_idx_t"]
