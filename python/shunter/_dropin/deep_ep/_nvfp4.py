"""The NVFP4 rows of a low-latency dispatch, which either casts to them or is given them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, uint8

from deep_ep._runtime import reject_keywords
from shunter import _checks
from shunter._abi import FORMATS, TILE_ROWS, Arguments, Cast
from shunter._errors import ShunterError

# These are the sizes, the strides and the type with which a tensor is allocated.
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

_BLOCK = FORMATS[Cast.NVFP4].block
_E4M3 = torch.float8_e4m3fn


class Form(NamedTuple):
    """What sets one NVFP4 dispatch's outputs apart from another's."""

    cast: bool
    swizzled: bool
    scale_type: torch.dtype

    def outputs(self, fixed: Arguments, local: int, stride: int, hidden: int) -> tuple[Allocation, Allocation]:
        """Puts the rows and the scales in a plan's fixed fields, and returns how to allocate them."""
        half, words, tiles = hidden // 2, -(-hidden // (4 * _BLOCK)), -(-stride // TILE_ROWS)
        rows: Allocation = (local, stride, half), (stride * half, half, 1), uint8
        scales: Allocation = (local, stride, 4 * words), (4 * stride * words, 4 * words, 1), self.scale_type
        fixed.dispatch_out_bytes = local * stride * half
        fixed.dispatch_out_scales_span_bytes = 4 * local * stride * words
        if self.cast:
            fixed.dispatch_cast = Cast.NVFP4
            rows = (stride, half, local), (half, 1, stride * half), uint8
        else:
            fixed.dispatch_scale_words = words
        if self.swizzled:
            # The bytes lie as [expert, tile, word, row % 32, row % 128 // 32, byte of the word].
            column = 4 * TILE_ROWS
            strides = 16, 4, words * column, 1, column, tiles * words * column
            scales = (32, 4, tiles, 4, words, local), strides, self.scale_type
            fixed.dispatch_out_scales_swizzled = True
            fixed.dispatch_out_scales_span_bytes = local * tiles * words * column
        return rows, scales


class Nvfp4:
    """The arguments that a dispatch has beside its rows. `scales` are those of rows that are NVFP4 already."""

    def __init__(self, *, global_scale: Any = None, given: tuple[Any, Any, bool] | None = None) -> None:
        self.global_scale, self.cast = global_scale, given is None
        arguments: tuple[Any, Any, bool] = given or (None, None, True)
        self.scales, self.token_scales, self.swizzled = arguments
        self.row_scales: Tensor | None = None

    def check(self, x: Any, where: torch.device) -> tuple[int, int, Form]:
        """Returns the tokens, the hidden size and the form."""
        if self.cast:
            tokens, hidden = _checks.tensor("x", x, where, torch.bfloat16, None, None)
            scale = self.global_scale
            if not (isinstance(scale, Tensor) and scale.dtype is float32 and scale.device == where and scale.numel()):
                raise ShunterError(f"use_nvfp4 needs an x_global_scale, which is a tensor of torch.float32 on {where}")
            return tokens, hidden, Form(True, True, _E4M3)
        tokens, half = _checks.tensor("x", x, where, uint8, None, None)
        if 2 * half % (4 * _BLOCK):
            raise ShunterError(f"rows of NVFP4 need a hidden size that is a multiple of {4 * _BLOCK}, not {2 * half}")
        _checks.tensor("the scales of x", self.scales, where, None, tokens, 2 * half // _BLOCK)
        if self.scales.dtype not in (uint8, _E4M3):
            raise ShunterError(f"the scales of x must be torch.uint8 or {_E4M3}, not {self.scales.dtype}")
        if self.token_scales is not None:
            _checks.tensor("per_token_scale", self.token_scales, where, float32, tokens)
        return tokens, 2 * half, Form(False, bool(self.swizzled), self.scales.dtype)

    def bind(self, call: Arguments, topk: int, rows: tuple[int, ...]) -> None:
        """Adds these arguments to a call whose output has the shape `rows`."""
        if self.cast:
            call.dispatch_global_scale_addr, call.dispatch_global_scale_bytes = self.global_scale.data_ptr(), 4
            return
        call.dispatch_in_scales_span = self.scales
        if self.token_scales is not None:
            # A token's scale travels as the weight of each of its choices.
            self.token_scales = self.token_scales[:, None].expand(-1, topk).contiguous()
            self.row_scales = self.token_scales.new_empty(rows[:2])
            call.dispatch_weighted = True
            call.dispatch_weights, call.dispatch_out_weights = self.token_scales, self.row_scales

    def result(self, rows: Tensor, scales: Tensor | None) -> tuple[Tensor | None, ...]:
        """Returns the first result of the dispatch."""
        return (rows, scales) if self.cast else (rows, scales, self.row_scales)


def from_keywords(keywords: "dict[str, Any] | Nvfp4", use_fp8: bool) -> Nvfp4 | None:
    """Reads the keywords that DeepEP's branch hybrid-ep adds to a low-latency dispatch."""
    if isinstance(keywords, Nvfp4):
        return keywords
    others = dict(keywords)
    wanted, global_scale = others.pop("use_nvfp4", False), others.pop("x_global_scale", None)
    reject_keywords(others, "use_ue8m0_for_sf")
    if wanted and use_fp8:
        raise ShunterError("use_nvfp4 and use_fp8 exclude each other; pass use_fp8=False")
    return Nvfp4(global_scale=global_scale) if wanted else None
