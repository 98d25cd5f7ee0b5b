"""The end of a deferred combine, whose bias the caller may write until it waits for the event."""

import torch
from torch import Tensor

from shunter._group import Group


class LateBias:
    """Adds the bias at the wait, with the rounding of any other combine.

    The engine has to finish a call early if it takes several waves, or if a later call needs its slot. So it is told to
    keep each token's addends, and only at the wait, if it has not done so yet, to sum them itself.
    """

    def __init__(self, out: Tensor, biases: tuple[Tensor | None, ...], addends: Tensor) -> None:
        self._out, self._biases, self._addends = out, biases, addends
        self._summed = False

    def offer(self, group: Group, serial: int) -> None:
        """Precedes the receive half."""
        combine = {"Out": self._out, "Biases": {str(index): bias for index, bias in enumerate(self._biases)}}
        self._summed = self._summed or bool(group.call("sum", {"Serial": serial, "Combine": combine}))

    def __call__(self) -> None:
        """Follows the receive half."""
        if self._summed:
            return
        # In this mode an output may be written, whatever the mode of its call was.
        with torch.inference_mode():
            total = torch.zeros_like(self._out, dtype=torch.float32)
            for term in (*self._biases, *self._addends):
                if term is not None:
                    total += term
            self._out.copy_(total)
