"""The Python examples of release 0.1.0 run unchanged, and its placement table opens."""

import contextlib
import io
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch.distributed as dist
from split import folders, rank, size, stop_pools, transformers  # noqa: F401

import shunter
from shunter import eplb

RELEASE = Path(__file__).parents[2] / "internal/verify/release/testdata/0.1.0"
EXAMPLES = RELEASE / "examples/python"


def test_a_table_opens_whole():
    file = json.loads((RELEASE / "table.json").read_text())
    want = shunter.Placement(file["experts"], file["ranks"], file["shares"])
    assert shunter.Placement.load(RELEASE / "table.json") == want
    assert eplb.load_placements(RELEASE / "table.json") == {0: want}


@pytest.mark.tier("full")
@pytest.mark.parametrize(("name", "matches"), [("layer.py", 0), ("moe.py", 2)])
def test_an_example_runs_under_torchrun(name, matches):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", EXAMPLES / name
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matches the unsplit layer") == matches


@pytest.mark.tier("full")
def test_the_model_example_trains_saves_its_routing_and_generates(rank, folders, tmp_path):  # noqa: F811
    import tokenizers

    example, start, tuned = runpy.run_path(EXAMPLES / "model.py"), tmp_path / "start", tmp_path / "tuned"
    if rank.number == 0:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        shutil.copytree(folders / "qwen3_moe", start)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(start)
        (tmp_path / "text").write_text("w1 w2 w3 w4 " * 40)
        shunter.Placement(8, [[7, 6, 0, 5, 4], [3, 2, 1, 0]]).save(tmp_path / "layer1.json")

    def call(*arguments):
        dist.barrier()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            example["run"](example["parse"]([str(argument) for argument in arguments]))
        dist.barrier()
        return output.getvalue()

    call(start, "train", tmp_path / "text", "--save", tuned, "--length", 7, "--rate", 0.02, "--replicas", 2)
    output = call(tuned, "generate", "w1", "w3 w4", "--tokens", 3, "--placements", tmp_path, "--routing", tmp_path)
    assert output == ["rank 0: w1 w2 w3 w4\n", "rank 1: w3 w4 w1 w2 w3\n"][rank.number]
    assert numpy.load(tmp_path / "layer1.npy").shape == (7, 2)
