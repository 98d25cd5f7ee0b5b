"""Prints where this interpreter finds the packages that a job needs. The doctor runs it with `python -c`.

It imports none of them, since importing PyTorch takes seconds on each rank.
"""

import sys

# A job would not look in the doctor's working directory.
sys.path = [folder for folder in sys.path if folder]

import importlib.util  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import runpy  # noqa: E402


def folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def main() -> None:
    found = {"Python": sys.version.split()[0], "Executable": sys.executable}
    found.update(TorchDir=folder_of("torch"), NumPyDir=folder_of("numpy"), ShunterDir=folder_of("shunter"))
    found.update(DeepEPDir=folder_of("deep_ep"))
    if found["TorchDir"]:
        torch = runpy.run_path(os.path.join(found["TorchDir"], "version.py"))
        found.update(Torch=torch["__version__"], CUDA=torch.get("cuda") or "")
    if found["ShunterDir"]:
        from importlib import metadata

        found.update(Shunter=next((package.version for package in metadata.distributions(name="shunter")), ""))
    print(json.dumps(found))


main()
