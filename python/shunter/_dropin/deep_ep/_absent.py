"""The names of DeepEP that Shunter does not implement. Each raises an error that gives the reason.

docs/migration.md lists them all, and python/conformance/compare_api.py finds any that is missing here.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shunter._errors import ShunterError


def _feature(name: str) -> str:
    return f"Shunter has DeepEP's dispatch and combine, but not its {name}"


ENGRAM, PP = _feature("Engram"), _feature("pipeline parallelism")
AGRS, BALANCING = _feature("all-gather and reduce-scatter"), _feature("load balancing")
BUILD = "it serves DeepEP's build, and Shunter compiles nothing when it runs"
LIBRARIES = "it serves NCCL or NVSHMEM, and Shunter moves rows without either"
RAW = "it is a raw call of DeepEP's extension; use the buffer's own methods"
TESTS = "it is a helper of DeepEP's own tests; copy it from DeepEP"
PROBES = "it reads the output of a system tool; run `shunter doctor` to measure the links"
SORTED = "rows always arrive in the deterministic order, so there is nothing to sort"
PCIE = "it belongs to the separate kernels for PCIe on DeepEP's branch hybrid-ep; use dispatch and combine"
TUNING = "it tunes the kernels of DeepEP's branch hybrid-ep, and Shunter chooses such settings itself"
UNPERMUTED = "use dispatch_with_permute and combine_with_unpermute, or Buffer for rows that are not grouped by expert"

# This has the reason for every absent name of a class, a module or a function, by its full name.
REASONS: dict[str, str] = {}


class AbsentError(ShunterError, AttributeError):
    """A part of DeepEP that Shunter lacks. A caller that probes with hasattr does not find it."""


def absent(name: str, reason: str) -> NoReturn:
    raise AbsentError(f"{name} is not implemented: {reason}")


class _AbsentAttribute:
    def __init__(self, name: str, reason: str) -> None:
        self._name, self._reason = name, reason

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        absent(self._name, self._reason)


def mark_absent(owner: type, reason: str, *names: str) -> None:
    """Makes attributes of a class raise an error when they are read."""
    for name in names:
        REASONS[f"{owner.__name__}.{name}"] = reason
        setattr(owner, name, _AbsentAttribute(name, reason))


_CLASSES_OF_2_5 = {"EngramBuffer": ENGRAM, "PPBuffer": PP, "BucketBuffer": AGRS, "BufferAllocator": BALANCING}


def absent_names(module: str, functions: dict[str, tuple[str, ...]]) -> Callable[[str], Any]:
    """Returns a module's __getattr__, given the names of its absent functions for each reason.

    Such a function can be imported, and raises its error when it is called. An error at the import would not show the
    reason, because Python replaces its text. The classes of DeepEP 2.5 raise at once, since frameworks probe for them.
    """
    reasons = {name: reason for reason, names in functions.items() for name in names}
    REASONS.update({f"{module}.{name}": reason for name, reason in reasons.items()})

    def find(name: str) -> Any:
        if name in reasons:
            return lambda *arguments, **keywords: absent(name, reasons[name])
        if name in _CLASSES_OF_2_5:
            absent(name, _CLASSES_OF_2_5[name])
        raise AttributeError(f"Shunter's {module} has no attribute {name!r}")

    return find


_MODULES = {
    "deep_ep.utils.comm": LIBRARIES,
    "deep_ep.utils.find_pkgs": BUILD,
    **{f"deep_ep.utils.{name}": TESTS for name in ("gate", "math", "refs", "semantic", "testing")},
}
REASONS.update(_MODULES)


class _AbsentModules:
    """The last finder of modules, which Python asks only if no other has found one."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _MODULES:
            raise ModuleNotFoundError(f"shunter: {name} is not implemented: {_MODULES[name]}", name=name)


sys.meta_path.append(_AbsentModules())
