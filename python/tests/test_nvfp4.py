"""NVFP4 in the low-latency dispatch, to the bit."""

import pytest
import torch
from reference import Batch, same
from test_low_latency import MODES, TOKENS, finish, gathered

from shunter import RefusedError

# Four ranks then have room for two tiles of 128 rows, of which the second is short.
CAP = 40
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantize(x, global_scale):
    blocks = x.float().unflatten(1, (-1, 16))
    scales = (global_scale * (blocks.abs().amax(2) * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    factors = (global_scale / scales.float()).where(scales.float() != 0, 0)
    values = (blocks * factors[..., None]).flatten(1)
    # Of two magnitudes that are equally near, the one with the even code is found first.
    codes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = codes[(values.abs().double()[..., None] - MAGNITUDES[codes]).abs().argmin(2)] + 8 * values.signbit()
    return (nearest[:, 0::2] + 16 * nearest[:, 1::2]).to(torch.uint8), scales


def unswizzle(scales):
    """Turns [32, 4, tiles, 4, words, experts] into [experts, rows, blocks]."""
    assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    return scales.view(torch.uint8).permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3).view(scales.dtype)


def check(batch, me, counts, *pairs):
    same(counts, batch.counts(me))
    for local, count in enumerate(counts.tolist()):
        for got, sent in pairs:
            same(
                got[local, :count].contiguous().view(torch.uint8),
                gathered(sent, batch.choosers(4 * me + local)).view(torch.uint8),
            )


@pytest.mark.parametrize(("nodes", "mode", "hidden"), [(1, "plain", 2880), (1, "async", 64), (2, "hook", 1024)])
def test_the_cast(rank, nodes, mode, hidden):
    batch, me, buffer = Batch(TOKENS, hidden=hidden), rank.number, rank.buffer(nodes)
    x, ids, weights = batch.inputs(me, rank.device)
    scale = torch.tensor([37.5, float("nan")])
    (rows, scales), counts, handle, *ending = buffer.low_latency_dispatch(
        x, ids, CAP, 16, use_fp8=False, use_nvfp4=True, x_global_scale=scale.to(rank.device), **MODES[mode]
    )
    finish(mode, *ending)
    assert (rows.shape, rows.dtype) == ((4 * CAP, hidden // 2, 4), torch.uint8)
    assert (scales.shape, scales.dtype) == ((32, 4, 2, 4, hidden // 64, 4), torch.float8_e4m3fn)
    want = [quantize(part, scale[0]) for part in batch.x]
    assert rows.permute(2, 0, 1).is_contiguous()
    check(batch, me, counts, (rows.permute(2, 0, 1), [w[0] for w in want]), (unswizzle(scales), [w[1] for w in want]))

    ones = torch.ones(4, 4 * CAP, hidden, dtype=torch.bfloat16, device=rank.device)
    out, _, _ = buffer.low_latency_combine(ones, ids, torch.ones_like(weights), handle)
    same(out, (ids >= 0).sum(1, keepdim=True).expand(-1, hidden).bfloat16().cpu())


@pytest.mark.parametrize(
    ("nodes", "mode", "swizzled", "dtype"), [(1, "plain", False, torch.uint8), (2, "hook", True, torch.float8_e4m3fn)]
)
def test_given_rows_keep_every_bit(rank, nodes, mode, swizzled, dtype):
    batch, me, random = Batch(TOKENS), rank.number, torch.Generator().manual_seed(1)
    x, scales, each = (
        [torch.randint(256, (tokens, width), dtype=torch.uint8, generator=random) for tokens in TOKENS]
        for width in (128, 16, 4)
    )
    each = [part.view(torch.float32) for part in each]
    each[0].view(torch.int32)[0] = 0x7F800001
    (rows, arrived, row_scales), counts, handle, *ending = rank.buffer(nodes).low_latency_dispatch_fp4(
        x[me].to(rank.device),
        scales[me].to(rank.device).view(dtype),
        batch.inputs(me, rank.device)[1],
        CAP,
        16,
        per_token_scale=each[me][:, 0].to(rank.device) if swizzled else None,
        swizzle_scales=swizzled,
        **MODES[mode],
    )
    finish(mode, *ending)
    assert rows.shape == (4, 4 * CAP, 128) and arrived.dtype == dtype and handle[3] == 256
    check(batch, me, counts, (rows, x), (unswizzle(arrived) if swizzled else arrived, scales))
    if swizzled:
        check(batch, me, counts, (row_scales[..., None], each))
    else:
        assert row_scales is None


def test_wrong_arguments_are_refused(rank):
    buffer, (x, ids, _) = rank.buffer(), Batch([8] * 4).inputs(rank.number, rank.device)
    with pytest.raises(RefusedError, match="needs an x_global_scale"):
        buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False, use_nvfp4=True)
    packed = x.view(torch.uint8)
    with pytest.raises(RefusedError, match=r"the scales of x must have the shape \[8, 64\]"):
        buffer.low_latency_dispatch_fp4(packed, packed, ids, CAP, 16)
    with pytest.raises(RefusedError, match="a multiple of 64, not 32"):
        buffer.low_latency_dispatch_fp4(packed[:, :16].contiguous(), packed, ids, CAP, 16)
