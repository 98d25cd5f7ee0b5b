"""Checks of a call's arguments. The engine sees only addresses, so types and shapes are checked here."""

import operator
from typing import Any

import torch

from shunter._errors import ShunterError

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8)


def tensor(name: str, value: Any, where: torch.device, dtype: torch.dtype | None, *shape: int | None) -> torch.Size:
    """Returns the shape of a contiguous tensor, which must be as given. None stands for any dtype or size."""
    found = strided(name, value, where, dtype, *shape)
    if not value.is_contiguous():
        raise ShunterError(f"{name} must be contiguous, but has the shape {tuple(found)} and strides {value.stride()}")
    return found


def strided(name: str, value: Any, where: torch.device, dtype: torch.dtype | None, *shape: int | None) -> torch.Size:
    """Checks what `tensor` checks, but allows any strides."""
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


def fits(value: torch.Tensor, where: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    """Reports quickly whether `tensor` would accept the value. If not, call `tensor` to raise the error."""
    try:
        return value.dtype is dtype and value.shape == shape and value.device == where and value.is_contiguous()
    except AttributeError:
        return False


def statistics(name: str, value: torch.Tensor, where: torch.device, dtype: torch.dtype, size: int) -> torch.Tensor:
    """Checks a vector that a call adds to, and returns it."""
    if not fits(value, where, dtype, (size,)):
        tensor(name, value, where, dtype, size)
    return value


def scales(value: Any, where: torch.device, tokens: int) -> None:
    """Checks the scales that come with rows. They may have any strides."""
    if not (isinstance(value, torch.Tensor) and value.shape[:-1] == (tokens,) and value.device == where):
        strided("the scales of x", value, where, None, tokens, None)
    if value.element_size() != 4:
        raise ShunterError(f"the scales of x must be torch.float32 or torch.int32, not {value.dtype}")


def biases(bias: Any, where: torch.device, tokens: int, hidden: int) -> tuple[torch.Tensor | None, ...]:
    """Returns the terms of a combine's bias, which is None, a tensor or a pair."""
    terms = tuple(bias) if isinstance(bias, tuple | list) else (bias,)
    if len(terms) > 2:
        raise ShunterError(f"bias must be one tensor or two, not {len(terms)}")
    for term in terms:
        if term is not None:
            tensor("bias", term, where, torch.bfloat16, tokens, hidden)
    return terms


def count(name: str, value: Any, least: int) -> int:
    """Returns a whole number as a plain int."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ShunterError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number < 2**31:
        raise ShunterError(f"{name} is {number}, but must be from {least} to {2**31 - 1}")
    return number


def integers(name: str, values: Any) -> tuple[int, ...]:
    """Returns any sequence of whole numbers, such as a tensor on any device, as a tuple of plain ints."""
    try:
        listed = values.tolist() if hasattr(values, "tolist") else values
        numbers = tuple(int(v) if isinstance(v, float) and v.is_integer() else operator.index(v) for v in listed)
    except TypeError as error:
        raise ShunterError(f"{name} must be a sequence of whole numbers ({error})") from None
    if any(abs(number) >= 2**63 for number in numbers):
        raise ShunterError(f"{name} must fit in 64 bits")
    return numbers


def expert_ids(ids: object) -> torch.Tensor:
    """Returns ids of any integer type as int64."""
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.dtype not in _INTEGERS:
        found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise ShunterError(f"the ids must be a tensor of integers [tokens, top-k], not {found}")
    wide = ids.long()
    # The largest uint64 would pass for -1, which is no expert.
    return wide.where(wide >= 0, 2**63 - 1) if ids.dtype == torch.uint64 else wide
