"""Training with swaps loses no weight, whoever dies or freezes and whenever."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.tier("full")
def test_kills_and_freezes_lose_no_weight():
    usual = "40" if os.environ["SHUNTER_TEST_TIER"] == "long" else "8"
    faults = os.environ.get("SHUNTER_TEST_FAULTS", usual)
    # The script forks its ranks, so it needs a process that has not loaded the engine.
    subprocess.run([sys.executable, Path(__file__).with_name("faults.py"), faults], check=True)
