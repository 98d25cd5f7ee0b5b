"""Compiles the engine and the command into the wheel."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBuild(BuildHookInterface[Any]):
    """Runs `go build`. Nothing links against Python, so one wheel serves every version."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("go") is None:
            raise RuntimeError("building Shunter needs Go on the PATH: see https://go.dev/dl/")
        fabric = self._has_fabric_headers()
        self.app.display_warning(
            "shunter: building with libfabric"
            if fabric
            else "shunter: building without libfabric, whose headers were not found; only EFA needs it"
        )
        self._scratch = Path(tempfile.mkdtemp(prefix="shunter-build-"))
        library, command = self._scratch / "libshunter.so", self._scratch / "shunter"
        tags = "-tags=fabric" if fabric else "-tags="
        self._go_build(tags, "-buildmode=c-shared", "-o", str(library), "./cmd/libshunter")
        self._go_build(tags, "-o", str(command), "./cmd/shunter")

        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["shared_scripts"][str(command)] = "shunter"
        if version == "editable":
            python = Path(self.root, "python")
            shutil.move(library, python / "shunter" / library.name)
            # Files of this kind are read in the order of their names, and the path must come first.
            build_data["force_include_editable"][str(python / "shunter.pth")] = "shunter_deep_ep.pth"
        else:
            build_data["force_include"][str(library)] = "shunter/libshunter.so"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)

    def _go_build(self, *arguments: str) -> None:
        subprocess.run(
            ["go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", *arguments],
            cwd=self.root,
            env={**os.environ, "CGO_ENABLED": "1"},
            check=True,
        )

    def _has_fabric_headers(self) -> bool:
        settings = subprocess.check_output(["go", "env", "CC", "CGO_CPPFLAGS", "CGO_CFLAGS"], cwd=self.root, text=True)
        compiler = shlex.split(settings)
        if shutil.which(compiler[0]) is None:
            raise RuntimeError(f"building Shunter needs a C compiler, but {compiler[0]} is not on the PATH")
        # The Go package looks where AWS's installer puts the headers, so the probe does too.
        command = [*compiler, "-I/opt/amazon/efa/include", "-E", "-x", "c", "-"]
        probe = subprocess.run(command, input=b"#include <rdma/fabric.h>\n", capture_output=True, check=False)
        return probe.returncode == 0
