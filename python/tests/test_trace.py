"""The flight recorder is written on request."""

import json
import os
import tempfile
from pathlib import Path

import pytest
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
