"""Decides whether `import deep_ep` gives DeepEP or Shunter.

Shunter installs no file under DeepEP's names. Instead shunter.pth imports this module as Python starts, in child
processes too, and its finder serves those names from a folder of Shunter's own. So it must import next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

VARIABLE = "SHUNTER_REPLACE_DEEP_EP"
_NAMES = ("deep_ep", "deep_ep_cpp", "deep_ep_v25", "hybrid_ep_cpp")
_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shunter", "_dropin")


class _Finder:
    def __init__(self) -> None:
        self._announced = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _NAMES or not self._serves():
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [_FOLDER])

    def _serves(self) -> bool:
        """Gives all names to the same library: the one that is loaded, or else the one that is chosen."""
        for name in _NAMES:
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if loaded is not None:
                return bool(loaded.startswith(_FOLDER))
        choice = os.environ.get(VARIABLE, "").strip()
        if choice in ("0", "1"):
            return choice == "1"
        if choice:
            # Frameworks take an ImportError for an absent library, and would hide it.
            raise RuntimeError(f"{VARIABLE} is {choice!r}, but must be 1 for Shunter or 0 for DeepEP")
        original = self._find_original()
        if original is not None and not self._announced:
            import logging

            self._announced = True
            logging.getLogger("shunter").warning(
                "deep_ep is DeepEP (%s); set %s=1 to use Shunter instead", os.path.dirname(original), VARIABLE
            )
        return original is None

    def _find_original(self) -> str | None:
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            for name in ("deep_ep", "deep_ep_v25"):
                spec = finder.find_spec(name, None)
                # A folder that an uninstall left behind has no origin.
                if spec is not None and spec.origin is not None:
                    return spec.origin
        return None


sys.meta_path.insert(0, _Finder())
