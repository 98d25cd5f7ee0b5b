"""A low-latency combine that starts before its rows are finished, as in SGLang's overlap within a batch."""

import threading
import time

import pytest
import torch
from ranks import variables
from reference import Batch, same
from test_low_latency import CAP, TOKENS

from deep_ep import Buffer
from shunter import BrokenError

BLOCK = 8


def keywords(form, signals, counts):
    if form == "blackwell":
        return {"src_signals": signals.view(torch.uint32), "src_signal_expect_value": 2}
    return {"packed_recv_count": counts, "comp_signal": signals, "block_m": BLOCK, "threshold": 2, "num_sms": 3}


@pytest.mark.parametrize(("form", "nodes"), [("blackwell", 1), ("hopper", 1), ("hopper", 2)])
def test_rows_are_read_only_once_they_are_finished(rank, form, nodes):
    batch, me, buffer = Batch(TOKENS), rank.number, rank.buffer(nodes)
    x, ids, weights = batch.inputs(me, rank.device)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
    finished, block = batch.run_experts(me, rows), BLOCK if form == "hopper" else 4 * CAP
    unfinished = torch.full_like(finished, float("nan"))
    signals = torch.zeros(4, 4 * CAP // block, dtype=torch.int32, device=rank.device)
    blocks = [(local, b) for local, count in enumerate(counts.tolist()) for b in range(-(-count // block))]

    def product(blocks):
        for local, b in reversed(blocks):
            signals[local, b].add_(1)
            unfinished[local, b * block : (b + 1) * block].copy_(finished[local, b * block : (b + 1) * block])
            signals[local, b].add_(1)

    # A GPU cannot load a kernel while another one waits, and PyTorch picks the kernel by a signal's alignment.
    product(blocks)
    signals.zero_()
    unfinished.fill_(float("nan"))
    product(blocks[:1])
    options = {"overlap": True, "return_recv_hook": True, **keywords(form, signals.flatten(), counts)}
    if rank.device.type == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(second := torch.cuda.Stream()):
            out, _, hook = buffer.low_latency_combine(unfinished, ids, weights, handle, **options)
        time.sleep(0.02)
        product(blocks[1:])
        second.wait_stream(torch.cuda.current_stream())
        hook()
        torch.cuda.current_stream().wait_stream(second)
    else:
        thread = threading.Timer(0.02, product, [blocks[1:]])
        thread.start()
        out, _, hook = buffer.low_latency_combine(unfinished, ids, weights, handle, **options)
        thread.join()
        hook()
    same(out, batch.weighted(me, 4 // nodes))


@pytest.mark.tier("full")
def test_a_signal_that_never_comes_is_named(rank):
    with variables(SHUNTER_TIMEOUT="3s"):
        buffer = Buffer(rank.group, 0, 32 << 20)
    x, ids, weights = Batch(TOKENS).inputs(rank.number, rank.device)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAP, 16, use_fp8=False)
    signals = torch.tensor([2, 2, 1 if rank.number == 3 else 2, 2], dtype=torch.int32, device=rank.device)
    with pytest.raises(BrokenError, match="waits for signal 2, which shows 1 and not 2") as raised:
        buffer.low_latency_combine(rows, ids, weights, handle, overlap=True, **keywords("blackwell", signals, counts))
        rank.settle()
        buffer.runtime.check()
    assert list(raised.value.ranks) == [3]
