"""Expert-parallel communication for mixture-of-experts models.

Importing this package starts no thread and loads neither PyTorch nor the engine, so it is safe before a fork.
"""

import _shunter_import  # noqa: F401  (where .pth files are not read, this makes deep_ep importable)
from shunter._errors import BrokenError, RefusedError, ShunterError

__version__ = "0.1.0"
__all__ = ["BrokenError", "RefusedError", "ShunterError", "__version__"]
