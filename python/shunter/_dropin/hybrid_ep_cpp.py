"""The names of the extension module of DeepEP's branch hybrid-ep."""

from deep_ep._absent import RAW, absent_names
from deep_ep._hybrid_config import BufferConfig, Configurer, HybridEpConfigInstance

__all__ = ["BufferConfig", "Configurer", "HybridEpConfigInstance"]
__getattr__ = absent_names(
    __name__, {RAW: ("HybridEPBuffer", "HandleImpl", "ExtendedMemoryAllocator", "APP_TOKEN_DATA_TYPE")}
)
