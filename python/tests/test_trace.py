"""The flight recorder is written on request."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import torch
from reference import Batch, round_trip

import shunter


def test_write_trace(rank):
    round_trip(rank.buffer(), Batch((8, 8, 8, 8)), rank.device)
    rank.settle()
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder, "a b", os.fsdecode(b"\xff"))
        files = shunter.write_trace(directory)
        assert files and sorted(files) == sorted(directory.iterdir())
        traces = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
        assert all(lines[0]["version"] == 1 and lines[-1] == {"end": True} for lines in traces)
        kinds = [[line["round"]["kind"] for line in lines if "round" in line][:1] for lines in traces]
        assert ["combine"] in kinds
        with pytest.raises(shunter.ShunterError, match="cannot write the trace"):
            shunter.write_trace(files[0])


def test_a_dispatch_names_its_layer(rank):
    group, batch = rank.native(), Batch((8, 8, 8, 8))
    inputs = batch.inputs(rank.number, rank.device)
    with pytest.raises(shunter.RefusedError, match="layer"):
        group.dispatch(*inputs, layer=-1)
    compiled = torch.compile(lambda *inputs: group.dispatch(*inputs, layer=1000).ends, fullgraph=True, backend="eager")
    ends = {1000: compiled(*inputs), 1001: group.dispatch(*inputs, max_tokens=8, layer=1001).ends}
    group.dispatch(*inputs)
    ends[1002] = group.start_dispatch(*inputs, layer=1002).wait().ends
    rank.settle()
    with tempfile.TemporaryDirectory() as folder:
        lines = [json.loads(line) for file in shunter.write_trace(folder) for line in file.read_text().splitlines()]
    loads = [line["round"]["load"] for line in lines if line.get("round", {}).get("load", {}).get("layer", 0) >= 1000]
    own = [(load["layer"], sum(load["rows"])) for load in loads if load["first"] == group.local_experts[0]]
    assert sorted(own) == [(layer, int(rows[-1])) for layer, rows in ends.items()]
