"""The name under which SGLang installs version 2.5 of DeepEP beside an older one."""

from deep_ep import EPBuffer, EPHandle, EventHandle, EventOverlap, topk_idx_t
from deep_ep._absent import absent_names

__all__ = ["EPBuffer", "EPHandle", "EventHandle", "EventOverlap", "topk_idx_t"]
__getattr__ = absent_names(__name__, {})
