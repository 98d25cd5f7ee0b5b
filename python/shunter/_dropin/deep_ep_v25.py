"""The name under which SGLang installs version 2.5 of DeepEP beside an older one."""

from deep_ep import EPBuffer, EPHandle, EventHandle, EventOverlap, topk_idx_t
from deep_ep._unified import absent_name as __getattr__  # noqa: F401

__all__ = ["EPBuffer", "EPHandle", "EventHandle", "EventOverlap", "topk_idx_t"]
