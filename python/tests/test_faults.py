"""Training with swaps loses no weight, whoever dies or freezes and whenever."""

import os
import subprocess
import sys
from pathlib import Path


def test_kills_and_freezes_lose_no_weight():
    faults = os.environ.get("SHUNTER_TEST_FAULTS", "8")
    # The script forks its ranks, so it needs a process that has not loaded the engine.
    subprocess.run([sys.executable, Path(__file__).with_name("faults.py"), faults], check=True)
