"""Builds the shared library and the command with cargo, and puts them in the wheel beside the header."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, built = Path(self.root), self.cargo_build()
        files = {"lib/libkvferry.so": built["libkvferry.so"], "include/kvferry.h": root / "ffi/c/kvferry.h"}
        for name, source in files.items():
            if version == "editable":
                link = root / "ffi/python/kvferry" / name
                link.parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(source)
            else:
                build_data["force_include"][str(source)] = f"kvferry/{name}"
        build_data["shared_scripts"][str(built["kvferry"])] = "kvferry"
        build_data["pure_python"] = False
        # Nothing links to Python, so one wheel serves every version of it.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def cargo_build(self) -> dict[str, Path]:
        """Returns what cargo made, by file name."""
        if not shutil.which("cargo"):
            raise RuntimeError("building kvferry needs Rust, and cargo is not on PATH; see https://rustup.rs")
        profile = os.environ.get("KVFERRY_BUILD_PROFILE", "release")
        command = ["cargo", "build", "--locked", "--profile", profile, "-p", "kvferry", "-p", "kvferry-c"]
        output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=self.root)
        paths = [Path(name) for line in output.splitlines() for name in json.loads(line).get("filenames", ())]
        return {path.name: path for path in paths}
