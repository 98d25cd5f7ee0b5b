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


def hint(ranks: int, demand: Demand) -> int:
    """Returns a budget with which each call of the demand takes one wave, up to the engine's limits."""
    return _hint(ranks, demand, os.environ.get("SHUNTER_RANKS_PER_NODE", ""))


@functools.lru_cache(maxsize=1024)
def _hint(ranks: int, demand: Demand, ranks_per_node: str) -> int:
    environment = {"SHUNTER_RANKS_PER_NODE": ranks_per_node}
    return int(_library.control("hint", Size=ranks, Demand=demand._asdict(), Environment=environment)["Number"])


@functools.lru_cache(maxsize=1024)
def wave_tokens(group_number: int, demand: Demand) -> int:
    """Returns the largest cap with which a group's calls take one wave."""
    return int(_library.control("wave", Number=group_number, Demand=demand._asdict())["Number"])
