"""A cache by shape. It needs a bound, because callers may give every batch a cap of its own."""

from typing import Any, TypeVar

T = TypeVar("T")

MOST_KEPT = 1024


class BoundedCache(dict[tuple[Any, ...], T]):
    """A dict that is cleared when it is full. A hit therefore costs no more than in a plain dict."""

    def keep(self, key: tuple[Any, ...], value: T) -> T:
        if len(self) >= MOST_KEPT:
            self.clear()
        self[key] = value
        return value
