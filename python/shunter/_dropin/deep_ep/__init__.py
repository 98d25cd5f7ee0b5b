"""DeepEP's Python API on Shunter's engine. docs/migration.md lists the differences."""

import logging

import shunter
from deep_ep._absent import BUILD, absent_names
from deep_ep._C import Config, topk_idx_t
from deep_ep._domains import get_logical_domain_size, get_physical_domain_size
from deep_ep._hybrid_config import HybridEpConfigInstance
from deep_ep.buffer import Buffer
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep.buffers.ep import EPBuffer
from deep_ep.hybrid_ep_buffer import HybridEPBuffer
from deep_ep.utils import EventHandle, EventOverlap

# The public part is the release whose API is complete here.
__version__ = f"1.2.1+shunter.{shunter.__version__}"
__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
__getattr__ = absent_names(__name__, {BUILD: ("check_nccl_so", "find_cuda_home", "init_jit")})

# Only a warning is shown where logging has not been set up.
logging.getLogger("shunter").warning("deep_ep is Shunter %s", shunter.__version__)
