"""The result of a native dispatch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shunter._abi import FORMATS, Cast
from shunter._errors import ShunterError

_BLOCK = FORMATS[Cast.PLAIN].block

# An operator's settings are the name of its group, and the fields of an Options.
Settings = tuple[str, int, int, int, bool, int]


@dataclass(frozen=True, eq=False)
class Routed:
    """The rows that a dispatch has brought to this rank. Any number of combines can use it.

    `rows` is [rows, hidden], ordered by local expert, source rank and token. `ends` is int32 [local experts], and has
    the index after each expert's last row. Pass it to `torch.nn.functional.grouped_mm` as `offs`.

    Rows of FP8 come with `scales`, and have no gradient themselves. After a cast, `placeholder` stands for them in
    autograd: it is BF16 [rows, hidden], holds zeros and takes no memory, and its gradient goes back to `x`.

    With `max_rows`, `overflow` is an int32 [1] on the device, which is 1 if this rank has dropped rows, and else 0.
    """

    rows: Tensor
    ends: Tensor
    _saved: tuple[Tensor, ...] = field(repr=False)
    _settings: Settings = field(repr=False)
    scales: Tensor | None = None
    placeholder: Tensor | None = field(default=None, repr=False)
    overflow: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """The weight of each row's choice, as float32 [rows]. It is differentiable, and 0 for padding."""
        return self._saved[1]

    @property
    def experts(self) -> Tensor:
        """Each row's local expert, as int32 [rows]. Unused rows, from `ends[-1]` on, have `len(ends)`."""
        rows = torch.arange(self.rows.shape[0], dtype=torch.int32, device=self.rows.device)
        return torch.searchsorted(self.ends, rows, right=True, out_int32=True)

    def dequantize(self) -> Tensor:
        """Returns rows of FP8 times their scales, as BF16. After a cast, their gradient goes back to `x` unchanged."""
        if self.scales is None:
            raise ShunterError("these rows have no scales; dispatch with cast or scales to get FP8")
        hidden, scales = self.rows.shape[1], self.scales
        blocks = -(-hidden // _BLOCK)
        if scales.dtype == torch.int32 and scales.shape[1] == -(-blocks // 4):
            scales = (scales.view(torch.uint8)[:, :blocks].float() - 127).exp2()
        if scales.dtype != torch.float32 or (scales.shape[1] != blocks and hidden % scales.shape[1]):
            raise ShunterError(
                f"{scales.shape[1]} scales of {scales.dtype} do not cut {hidden} values into equal blocks"
            )
        block = _BLOCK if scales.shape[1] == blocks else hidden // scales.shape[1]
        values = (self.rows.float() * scales.repeat_interleave(block, dim=1)[:, :hidden]).to(torch.bfloat16)
        return values if self.placeholder is None else values + self.placeholder


def routed_from(outputs: tuple[Tensor, ...], settings: Settings, cast: int) -> Routed:
    """Wraps the outputs of either operator that dispatches."""
    rows, ends, saved, quantized, align = outputs[0], outputs[1], outputs[2:7], outputs[7:], settings[3]
    ends, overflow = (ends, None) if settings[5] < 0 else (ends[:-1], ends[-1:])
    if align > 1:
        ends = (ends + (align - 1)) // align * align
    if not quantized:
        return Routed(rows, ends, saved, settings, overflow=overflow)
    return Routed(quantized[0].detach(), ends, saved, settings, quantized[1].detach(), rows if cast else None, overflow)
