"""Imports a few modules of an installed framework unchanged, and stubs for the rest, which may need a GPU to load."""

import importlib.util
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock


class _Finder:
    def __init__(self, root: Path, stubbed: set[str], real: set[str], values: Mapping[str, Any]) -> None:
        self._root, self._stubbed, self._real, self._values = root, stubbed, real, values

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self._real:
            return importlib.util.spec_from_file_location(name, self._root / f"{name.replace('.', '/')}.py")
        if name.partition(".")[0] in self._stubbed:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            full = f"{module.__name__}.{name}"
            if name.startswith("__"):
                raise AttributeError(name)
            if any(known == full or known.startswith(f"{full}.") for known in self._real):
                return importlib.import_module(full)
            return self._values[name] if name in self._values else mock.MagicMock(name=full)

        vars(module)["__getattr__"] = find


def isolate(package: str, real: Iterable[str], values: Mapping[str, Any], others: Iterable[str] = ()) -> None:
    """Makes stubs of all modules of a package but the `real` ones, and of the packages `others`.

    A name in any stub has its value from `values`, or else is a mock.
    """
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.submodule_search_locations, f"{package} is not installed"
    root = Path(spec.submodule_search_locations[0]).parent
    sys.meta_path.insert(0, _Finder(root, {package, *others}, {f"{package}.{name}" for name in real}, values))
