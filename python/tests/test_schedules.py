"""With its default heap, every API moves large calls in two parts, which keeps a link between GPUs busy.

The test's ranks have no such link, so SHUNTER_OVERLAP asks for that schedule. The test checks that the waves are large
enough for the default setting to choose it too.
"""

import contextlib
import os
import re
import urllib.request

import pytest
import torch
from ranks import SIZE, variables
from reference import BF16, Batch, same

import deep_ep
import shunter

TOKENS, HIDDEN, TOPK, EXPERTS = 320, 7168, 2, 16
# This is overlapBytes in the engine.
LARGE_WAVE_BYTES = 4 << 20


def native(rank, capped, x, ids, weights):
    group = shunter.ExpertGroup(EXPERTS)
    yield group._group, TOKENS
    routed = group.dispatch(x, ids, weights, max_tokens=TOKENS if capped else None)
    yield
    yield group.combine(routed.rows, routed, weighted=False), (ids >= 0).sum(1)


def first(rank, capped, x, ids, weights):
    hint = deep_ep.Buffer.get_combine_config(SIZE).get_nvl_buffer_size_hint(2 * HIDDEN, SIZE)
    buffer, worst = deep_ep.Buffer(rank.group, hint), SIZE * TOKENS * capped
    yield buffer._groups.first, worst or TOKENS
    _, _, per_expert, mask, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    rows, *_, handle, _ = buffer.dispatch(x, None, None, None, mask, per_expert, ids, weights, num_worst_tokens=worst)
    yield
    yield buffer.combine(rows, handle)[0], mask.sum(1)


def second(rank, capped, x, ids, weights):
    buffer = deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_topk=TOPK)
    yield buffer._groups.first, TOKENS
    rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, None, EXPERTS, do_cpu_sync=not capped, do_expand=True)
    yield
    yield buffer.combine(rows, handle)[0], (ids >= 0).sum(1)


def hybrid(rank, capped, x, ids, weights):
    buffer = deep_ep.HybridEPBuffer(rank.group, HIDDEN, TOKENS, EXPERTS // SIZE)
    yield buffer._groups.first, TOKENS
    options = {"non_blocking": True, "num_permuted_tokens": 2 * TOKENS * TOPK} if capped else {}
    rows, *_, handle = buffer.dispatch_with_permute(hidden=x, topk_idx=ids, num_of_experts=EXPERTS, **options)
    yield
    yield buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], (ids >= 0).sum(1)


def counters(group):
    """Returns the group's rounds, and its early delivers and sums, from its metrics."""
    group.wait()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{group.info()['Metrics']}/metrics") as page:
        text = page.read().decode()
    series = "rounds_total{.*}", 'early_waves_total{.*"deliver"}', 'early_waves_total{.*"sum"}'
    return [int(re.search(rf"^shunter_{name} (\d+)$", text, re.MULTILINE)[1]) for name in series]


@pytest.mark.parametrize("api", ["native", "first", "second", "hybrid"])
@pytest.mark.parametrize("capped", [False, True], ids=["exact", "capped"])
def test_every_wave_has_an_early_part(rank, api, capped):
    _, ids, weights = Batch((TOKENS,) * SIZE, hidden=1, topk=TOPK).inputs(rank.number, rank.device)
    x = torch.arange(TOKENS, device=rank.device).to(BF16)[:, None].repeat(1, HIDDEN)
    # Each API stops after its set-up, its dispatch and its combine.
    stages = globals()[api](rank, capped, x, ids, weights)
    with variables(SHUNTER_OVERLAP="always", SHUNTER_METRICS="127.0.0.1:0", SHUNTER_DEVICE=rank.device.type):
        os.environ.pop("SHUNTER_HEAP", None)
        group, most_tokens = next(stages)
    with contextlib.closing(group):
        assert counters(group) == [0, 0, 0]
        next(stages)
        rounds, delivers, sums = counters(group)
        # An exact dispatch follows a round of counts.
        assert delivers == rounds - (not capped) > 0 == sums
        y, copies = next(stages)
        all_rounds, _, sums = counters(group)
        # Processes that share a GPU cannot run two kernels at once, and so leave all to the last sum.
        assert all_rounds > rounds and sums == (all_rounds - rounds if rank.device.type == "cpu" else 0)
    same(y, (x * copies[:, None]).cpu())
    # Without a link, exact calls are cut into smaller waves to suit the cache.
    if capped:
        assert most_tokens * 2 * HIDDEN / max(delivers, all_rounds - rounds) >= LARGE_WAVE_BYTES
