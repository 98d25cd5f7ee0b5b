"""The end of a deferred combine, whose bias the caller may write until it waits for the event."""

import torch
from torch import Tensor

from shunter._abi import Arguments, Operation
from shunter._builder import add_biases
from shunter._group import Group


class LateBias:
    """Adds the bias at the wait, with the rounding of any other combine.

    The engine has to finish a call early if it takes several waves, or if a later call needs its slot. The bias may not
    be ready by then, so the engine is told to write out each token's addends. If the call is still unfinished at the
    wait, the engine sums them after all. Otherwise PyTorch does.
    """

    def __init__(self, out: Tensor, biases: tuple[Tensor | None, ...], addends: Tensor) -> None:
        self._out, self._biases, self._addends = out, biases, addends
        self._summed = False

    def before_receive(self, group: Group, serial: int) -> None:
        """Asks the engine to do the sum itself, which it can if it has not started the receive half."""
        call = Arguments(serial=serial, combine_out=self._out)
        add_biases(call, self._biases)
        self._summed = self._summed or bool(group.call(Operation.SUM_INSTEAD, call))

    def __call__(self) -> None:
        """Does the sum after the receive half, unless the engine has done it."""
        if self._summed:
            return
        # In this mode an output may be written, whatever the mode of its call was.
        with torch.inference_mode():
            total = torch.zeros_like(self._out, dtype=torch.float32)
            for term in (*self._biases, *self._addends):
                if term is not None:
                    total += term
            self._out.copy_(total)
