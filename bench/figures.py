"""Runs the commands `shunter bench` of docs/performance.md, and prints their figures.

Each result is added to FILE as a line of JSON. A command that FILE has already is not run again, so a run that was
stopped can go on. Flags that this program does not know are added to every command.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import Any

Result = dict[str, Any]

FP8, BY_EXPERT, DECODE = "--dtype fp8", "--layout expert", "--mode decode --dtype fp8"
LINK, NIC = "--link-rate 370GB/s", "--nic-rate 46GB/s --nic-latency 8us"
MODELS = ["Kimi-K2", "Qwen3-235B", "Qwen3.5-397B", "gpt-oss-120b", "Llama-4-Maverick", "Mixtral-8x7B"]
MODELS += ["Nemotron-3-Super"]
# A call's time is divided by the first of these that its result has.
YARDSTICKS = ["wire_us", "link_us", "pcie_us", "bare_us", "floor_us"]
TIMES = ["median_us", "graph_us", "per_rank_us", "late_hook_us"]


def runs(flags: str, *choices: list[str], repeats: int = 1) -> dict[str, int]:
    """Returns the flags of every combination of the choices, and how often to run each."""
    return {" ".join(filter(None, (flags, *chosen))): repeats for chosen in product(*choices)}


def nodes(*counts: int) -> list[str]:
    return [f"--nodes {count}" for count in counts]


def models() -> list[str]:
    return [f"--model {name}" for name in MODELS]


SECTIONS = {
    "link": runs(LINK, ["", "--cap 4096", "--sms 16"], ["", BY_EXPERT], ["", FP8])
    | runs("--link-rate", ["160GB/s", "750GB/s"], ["", f"{BY_EXPERT} {FP8}"])
    | runs(LINK, ["--ranks-per-node 64", "--tokens 512"], ["", f"{BY_EXPERT} {FP8}"])
    | runs(LINK, [f"{BY_EXPERT} {FP8} --overlap", "--shared", "--shared --late-weights"])
    | runs("--tokens 2048 --link-rate", ["pcie", "52GB/s"])
    | runs(f"{LINK} --mode decode --dtype", ["fp8", "fp8 --late-weights", "mxfp8", "nvfp4"])
    | runs(f"{DECODE} --late-weights --link-rate", ["370GB/s", "160GB/s"], ["--signals"], ["32", "8", "3"]),
    "network": runs(f"{NIC} {LINK} {FP8} {BY_EXPERT} --topk-groups 4", nodes(2, 4, 8), ["", "--cap 4096"])
    | runs(f"{NIC} {LINK} {FP8} {BY_EXPERT} --topk-groups 4 --sms 20", nodes(2))
    | runs(f"{NIC} {DECODE} --late-weights --link-rate 160GB/s --heap 1908MB", nodes(2, 4, 8, 16, 32), repeats=3)
    | runs(f"{NIC} {LINK} {DECODE} --tokens 128", nodes(2, 8), ["", "--cap 4096"], repeats=3),
    "shared": runs("--heap 2GB", ["", BY_EXPERT, "--shared", "--shared --sms 4"], ["", FP8])
    | runs("--heap 2GB", ["--ranks-per-node 1", "--tokens 40960", *models()])
    | runs(f"{DECODE} --tokens", ["1", "8", "32", "128"], ["", "--late-weights"]),
    "tcp": runs("--nodes 2 --ranks-per-node 1 --transport tcp")
    | runs("--nodes 2 --ranks-per-node 8 --processes", ["", f"{DECODE} --heap 200MB"]),
    "cpu": runs("--device cpu --ranks-per-node 2 --iters 8", ["", BY_EXPERT, "--shared"], ["", FP8], repeats=5)
    | runs("--device cpu --ranks-per-node 2 --iters 8", [*models(), "--tokens 2048", "--tokens 20480"], repeats=3)
    | runs("--device cpu --nodes 2 --ranks-per-node 1 --transport tcp --tokens 4096", repeats=3),
}


def describe(calls: list[Result]) -> str:
    """Gives the medians over several runs of one call."""
    yardstick = next(name for name in YARDSTICKS if name in calls[0])
    ratio = statistics.median(call["median_us"] / call[yardstick] for call in calls)
    times = [f"{name} {statistics.median(call[name] for call in calls):.1f}" for name in TIMES if name in calls[0]]
    return ", ".join([f"{ratio:.2f} x {yardstick}", *times])


def take(file: Path, flags: list[str], repeats: int) -> list[Result]:
    """Returns that many results of a command, of which it runs those that the file lacks."""
    with file.open("a+") as lines:
        lines.seek(0)
        results = [line["result"] for line in map(json.loads, lines) if line["flags"] == flags]
        while len(results) < repeats:
            run = subprocess.run(["shunter", "bench", "--json", *flags], capture_output=True, text=True, check=True)
            results.append(json.loads(run.stdout))
            print(json.dumps({"flags": flags, "result": results[-1]}), file=lines, flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("section", choices=SECTIONS)
    options, further = parser.parse_known_args()
    failed = False
    for flags, repeats in SECTIONS[options.section].items():
        command = [*flags.split(), *further]
        print(shlex.join(command), flush=True)
        try:
            results = take(options.file, command, repeats)
        except subprocess.CalledProcessError as error:
            print(f"  FAILED: {error.stderr}")
            failed = True
            continue
        for call in "dispatch", "combine":
            print(f"  {call:8} {describe([result[call] for result in results])}")
        if "signals" in results[0]:
            print(f"  signals  {results[0]['signals']}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
