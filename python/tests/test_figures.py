"""bench/figures.py, with the wheel's command and small calls on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shunter

PROGRAM = Path(__file__).parents[2] / "bench/figures.py"
SMALL = ["--device", "cpu", "--ranks-per-node", "1", "--tokens", "8", "--hidden", "256", "--iters", "1"]

pytestmark = pytest.mark.tier("full")


def figures(file, *flags):
    path = f"{Path(shunter.__file__).parents[1] / 'bin'}:{os.environ['PATH']}"
    command = [sys.executable, PROGRAM, file, "tcp", *SMALL, *flags]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False)


def test_a_stopped_run_goes_on_and_keeps_its_results(tmp_path):
    file = tmp_path / "results.jsonl"
    assert figures(file).returncode == 0
    first, *rest = file.read_text().splitlines(keepends=True)
    file.write_text(first)
    printed = figures(file).stdout
    assert file.read_text().startswith(first) and file.read_text().count("\n") == 1 + len(rest)
    dispatch = json.loads(first)["result"]["dispatch"]
    assert f"dispatch {dispatch['median_us'] / dispatch['bare_us']:.2f} x bare_us" in printed


def test_a_command_that_fails_gives_its_reason_and_no_result(tmp_path):
    file = tmp_path / "results.jsonl"
    run = figures(file, "--layout", "sideways")
    assert run.returncode == 1 and "FAILED" in run.stdout.splitlines()[1] and "--layout" in run.stdout.splitlines()[1]
    assert not file.read_text()
