"""Checks layouts by moving bytes between them, with the command that this package installs."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

from . import _check
from ._error import Error
from ._layout import Layout, plan

_MAX_TOKENS = 2**24


def check(prefill: Iterable[Layout], decode: Iterable[Layout], *, tokens: Iterable[int] | None = None) -> None:
    """Plans, moves and verifies requests between two deployments' layouts, in rank order, or raises `Error`.

    The pools are its own, on the host, so layouts of meta tensors will do. `tokens` has each request's count: by
    default 1, and enough to pass every block and window. A tensor that only one side has gives a warning.
    """
    sides = {"prefill": prefill, "decode": decode}
    ranks = {side: _check.items(side, layouts, "layouts, one for each rank") for side, layouts in sides.items()}
    plan(**ranks)
    command = [_command(), "check", "--prefill=prefill", "--decode=decode"]
    for count in () if tokens is None else _check.items("tokens", tokens, "counts"):
        if not 1 <= _check.integer("a count of tokens", count) <= _MAX_TOKENS:
            raise _check.wrong("a count of tokens", count, f"1 to {_MAX_TOKENS}")
        command.append(f"--tokens={int(count)}")
    with tempfile.TemporaryDirectory() as folder:
        for side, layouts in ranks.items():
            Path(folder, side).mkdir()
            for rank, layout in enumerate(layouts):
                Path(folder, side, f"rank-{rank}.json").write_text(layout.to_json(), encoding="utf-8")
        result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    said = (result.stdout.partition("\n")[0].partition(": ")[2] or result.stderr.strip()).replace(
        "--tokens", "`tokens`"
    )
    if result.returncode:
        code = "limit" if "of memory" in said else "mismatch" if result.stdout else "system"
        raise Error(said or f"`kvferry check` ended with status {result.returncode}", code)
    if unmoved := said.partition("; ")[2]:
        warnings.warn(unmoved, stacklevel=2)


def _command() -> str:
    """Pip's record finds it in an environment that is not activated."""
    from importlib import metadata

    files = [file for package in metadata.distributions(name="kvferry") for file in package.files or ()]
    folders = [str(Path(file.locate()).parent) for file in files if file.name == "kvferry"]
    if found := shutil.which("kvferry", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return os.path.abspath(found)
    raise Error("the kvferry command is missing; reinstall the package, or put its folder on PATH", "unavailable")
