"""Asks the engine about the sizes of heaps. Frameworks ask on every call, so the answers are cached."""

import functools
import os
from typing import NamedTuple

from shunter import _library


class Demand(NamedTuple):
    """The calls that a heap must hold. The fields are those of round.Demand in Go."""

    Tokens: int
    Hidden: int
    TopK: int
    Experts: int
    SumRanks: bool


# These are the variables on which a hint depends.
_VARIABLES = "SHUNTER_RANKS_PER_NODE", "SHUNTER_SINGLE_ROUNDING"


def hint(ranks: int, demand: Demand, forwards: bool = False) -> int:
    """Returns a budget with which each call of the demand takes one wave, up to the engine's limits.

    `forwards` is as for the group that will have the heap.
    """
    return _hint(ranks, demand, forwards, tuple(os.environ.get(name, "") for name in _VARIABLES))


@functools.lru_cache(maxsize=1024)
def _hint(ranks: int, demand: Demand, forwards: bool, values: tuple[str, ...]) -> int:
    environment = dict(zip(_VARIABLES, values, strict=True))
    answer = _library.control("hint", Size=ranks, Demand=demand._asdict(), Forwards=forwards, Environment=environment)
    return int(answer["Number"])


@functools.lru_cache(maxsize=1024)
def wave_tokens(group_number: int, demand: Demand) -> int:
    """Returns the largest cap with which a group's calls take one wave."""
    return int(_library.control("wave", Number=group_number, Demand=demand._asdict())["Number"])
