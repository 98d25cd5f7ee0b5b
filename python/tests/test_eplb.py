"""Planning a whole model from its loads."""

import json

import pytest
import torch

from shunter import ShunterError, eplb


def busiest(loads, seats, copies, gpus):
    return (loads / copies).gather(1, seats).unflatten(1, (gpus, -1)).sum(2).amax(1)


def test_rebalance_experts_has_the_results_of_eplb():
    loads = (torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).exp() * 1000).long()
    seats, places, copies = eplb.rebalance_experts(loads, num_replicas=40, num_groups=8, num_nodes=2, num_gpus=4)
    assert {seats.dtype, places.dtype, copies.dtype} == {torch.int64}
    assert (seats.shape, places.shape) == ((3, 40), (3, 32, int(copies.max())))
    assert torch.equal((places >= 0).sum(2), copies) and copies.sum(1).tolist() == [40] * 3
    for layer, expert, copy in (places >= 0).nonzero().tolist():
        seat = places[layer, expert, copy]
        assert seats[layer, seat] == expert and seat // 20 == places[layer, expert - expert % 4, 0] // 20
    assert (busiest(loads, seats, copies, 4) < loads.unflatten(1, (4, -1)).sum(2).amax(1)).all()
    other_way = seats.flip(1)
    assert torch.equal(eplb.rebalance_experts(loads.numpy().astype("uint32"), 40, 8, 2, 4, other_way)[0], other_way)


@pytest.mark.parametrize("format", ["shunter", "sglang", "vllm-ascend"])
def test_the_file_of_sglangs_recorder_is_planned(tmp_path, format):
    steps = torch.tensor([[[0, 0, 0, 0], [30, 10, 0, 0]], [[0, 0, 0, 0], [30, 0, 0, 10]]], dtype=torch.int32)
    torch.save({"rank": 0, "logical_count": steps, "average_utilization_rate_over_window": None}, tmp_path / "r.pt")
    path = tmp_path / "tables.json"
    tables = eplb.plan_placements(torch.load(tmp_path / "r.pt"), 2, 2, output=path, format=format)
    # Layer 0 is dense, and vllm-ascend counts only the others.
    assert list(tables) == ([1] if format == "vllm-ascend" else [0, 1])
    assert all(0 in experts for experts in tables[1].ranks)
    assert eplb.load_placements(path, ranks=2) == dict(enumerate(tables.values()))
    assert ("physical_to_logical_map" in json.loads(path.read_text())) == (format == "sglang")
    first = min(tables)
    assert eplb.plan_placements(steps, 2, 2, previous=path, format=format)[first].ranks == tables[first].ranks


@pytest.mark.parametrize(
    ("loads", "message"),
    [
        (torch.ones(4), r"must be \[layers, experts\]"),
        (torch.tensor([[1.0, float("nan")]]), "negative, infinite or NaN"),
        ({"records": []}, "no 'logical_count'"),
        ([[1, 2], [3]], "must be a tensor"),
        (torch.ones(1, 6), "there are 6 experts, and room for 4"),
    ],
)
def test_bad_loads_are_named(loads, message):
    with pytest.raises(ShunterError, match=message):
        eplb.rebalance_experts(loads, 4, 1, 1, 2)
