"""The wheel, in a clean environment outside the checkout, beside a stand-in for DeepEP."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy
import pytest
import torch

import shunter

EXAMPLE = Path(__file__).parents[2] / "examples/python/moe.py"
NAMES = "deep_ep", "deep_ep_cpp", "deep_ep_v25"
WHO = f"import importlib.util as u; print(*(s and s.origin for s in map(u.find_spec, {NAMES})))"


@pytest.fixture(scope="module")
def wheel():
    if "SHUNTER_TEST_WHEEL" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the wheel that scripts/python-tests.sh builds")
    return Path(os.environ["SHUNTER_TEST_WHEEL"])


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")

    def run(self, *command, status=0, **variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SHUNTER"))}
        result = subprocess.run(
            command, cwd=self.folder, env=clean | variables, capture_output=True, text=True, timeout=150, check=False
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def pip(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def who(self, **variables):
        origins = self.run(self.python, "-c", WHO, **variables).stdout.split()
        (who,) = {"nobody" if path == "None" else "Shunter" if "_dropin" in path else "DeepEP" for path in origins}
        return who


def stand_in(folder):
    """Returns a wheel with DeepEP's names."""
    path, info = folder / "deep_ep-1.2.1-py3-none-any.whl", "deep_ep-1.2.1.dist-info"
    files = {
        "deep_ep/__init__.py": "import deep_ep_cpp\n",
        "deep_ep_cpp.py": "",
        "deep_ep_v25.py": "",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: deep_ep\nVersion: 1.2.1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def test_it_serves_every_python_and_owns_none_of_deep_eps_files(wheel):
    assert "-py3-none-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.startswith("deep_ep")]
        library = archive.read("shunter/libshunter.so")
    assert b"libpython" not in library and b"libtorch" not in library


@pytest.mark.tier("full")
def test_either_library_can_be_chosen_and_uninstalled(wheel, tmp_path):
    env, original = Environment(tmp_path / "env"), stand_in(tmp_path)
    env.pip("install", "--no-index", wheel, original)
    assert (env.who(), env.who(SHUNTER_REPLACE_DEEP_EP="1")) == ("DeepEP", "Shunter")
    assert "deep_ep is DeepEP" in env.run(env.python, "-c", "import deep_ep").stderr
    choose = "import os, subprocess, sys; os.environ['SHUNTER_REPLACE_DEEP_EP'] = '1'"
    child = f"{choose}; subprocess.run([sys.executable, '-c', {WHO!r}])"
    assert "_dropin" in env.run(env.python, "-c", child).stdout
    assert "must be 1" in env.run(env.python, "-c", "import deep_ep", status=1, SHUNTER_REPLACE_DEEP_EP="yes").stderr

    env.pip("uninstall", "--yes", "shunter")
    assert env.who(SHUNTER_REPLACE_DEEP_EP="1") == "DeepEP"
    assert env.run(env.python, "-c", "import deep_ep").stderr == ""

    env.pip("install", "--no-index", wheel)
    env.pip("uninstall", "--yes", "deep_ep")
    (env.site / "deep_ep/__pycache__").mkdir(parents=True, exist_ok=True)
    assert (env.who(), env.who(SHUNTER_REPLACE_DEEP_EP="0")) == ("Shunter", "nobody")


@pytest.mark.tier("full")
def test_the_command_and_the_example_run(wheel, tmp_path):
    env = Environment(tmp_path / "env")
    env.pip("install", "--no-index", wheel)
    assert "bench" in env.run(env.folder / "bin/shunter", "--help").stdout
    assert f"Shunter {shunter.__version__}, built with" in env.run(env.python, "-m", "shunter").stdout
    for package in torch, numpy:
        (env.site / f"{package.__name__}.pth").write_text(str(Path(package.__file__).parents[1]))
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = env.run(env.python, *torchrun, EXAMPLE, SHUNTER_REPLACE_DEEP_EP="1")
    assert result.stdout.count("matches") == 2 and f"+shunter.{shunter.__version__}" in result.stdout
    assert result.stderr.count(f"deep_ep is Shunter {shunter.__version__}") == 2
