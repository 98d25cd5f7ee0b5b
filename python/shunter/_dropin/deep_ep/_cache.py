"""A bound on what is kept by shape. Callers may give every batch a cap of its own."""

from typing import Any, TypeVar

T = TypeVar("T")

MOST_KEPT = 1024


class BoundedCache(dict[tuple[Any, ...], T]):
    """Starts afresh when it is full, so that a hit costs no more than that of a dict."""

    def keep(self, key: tuple[Any, ...], value: T) -> T:
        if len(self) >= MOST_KEPT:
            self.clear()
        self[key] = value
        return value
