"""Checks of a call's arguments. The engine sees only addresses, so types and shapes are checked here."""

import operator
from typing import Any

import torch

from shunter._errors import ShunterError


def tensor(name: str, value: Any, where: torch.device, dtype: torch.dtype | None, *shape: int | None) -> torch.Size:
    """Returns the shape of a contiguous tensor, which must be as given. None stands for any dtype or size."""
    found = strided(name, value, where, dtype, *shape)
    if not value.is_contiguous():
        raise ShunterError(f"{name} must be contiguous, but has the shape {tuple(found)} and strides {value.stride()}")
    return found


def strided(name: str, value: Any, where: torch.device, dtype: torch.dtype | None, *shape: int | None) -> torch.Size:
    """Is like tensor, but allows any strides."""
    if not isinstance(value, torch.Tensor):
        raise ShunterError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.device != where:
        raise ShunterError(f"{name} is on {value.device}, but the call runs on {where}")
    if dtype is not None and value.dtype != dtype:
        raise ShunterError(f"{name} must be {dtype}, not {value.dtype}")
    found = value.shape
    if len(found) != len(shape) or any(want not in (None, size) for want, size in zip(shape, found, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ShunterError(f"{name} must have the shape [{wanted}], not {list(found)}")
    return found


def count(name: str, value: Any, least: int) -> int:
    """Returns a whole number as a plain int."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ShunterError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number < 2**31:
        raise ShunterError(f"{name} is {number}, but must be from {least} to {2**31 - 1}")
    return number
