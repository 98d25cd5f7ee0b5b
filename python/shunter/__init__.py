"""Expert-parallel communication for mixture-of-experts models.

Importing this package starts no thread and loads neither PyTorch nor the engine, so it is safe before a fork.
"""

import importlib
from typing import TYPE_CHECKING

import _shunter_import  # noqa: F401  (where .pth files are not read, this makes deep_ep importable)
from shunter._errors import BrokenError, RefusedError, ShunterError
from shunter._trace import write_trace

__version__ = "0.2.0"
__all__ = [
    "BrokenError",
    "ExpertGroup",
    "Pending",
    "Placement",
    "RefusedError",
    "Routed",
    "Seating",
    "ShunterError",
    "__version__",
    "write_trace",
]

if TYPE_CHECKING:
    from shunter._native import ExpertGroup
    from shunter._overlap import Pending
    from shunter._placement import Placement
    from shunter._routed import Routed
    from shunter._seating import Seating
else:

    def __getattr__(name: str) -> object:
        """Loads PyTorch when the native API is first used."""
        if name not in __all__:
            raise AttributeError(f"module 'shunter' has no attribute {name!r}")
        return getattr(importlib.import_module("shunter._native"), name)
