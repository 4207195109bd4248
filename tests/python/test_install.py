"""What `pip install` gives."""

import importlib.metadata
import subprocess
from pathlib import Path

import kvferry
from ranks import COMMAND, run_python


def test_the_command_is_installed_and_of_the_same_release():
    assert subprocess.check_output([COMMAND, "--version"], text=True).split() == ["kvferry", kvferry.__version__]
    assert importlib.metadata.version("kvferry") == kvferry.__version__


def test_the_package_is_typed():
    assert Path(kvferry.__file__).with_name("py.typed").exists()


def test_the_c_example_builds_and_runs_against_the_package(tmp_path):
    header, library = kvferry.c_paths()
    source, program = Path(__file__).parents[2] / "examples/transfer.c", tmp_path / "transfer"
    flags = [f"-I{header.parent}", f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-lkvferry"]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)
    assert subprocess.check_output([program], text=True).endswith("verified\n")


def test_importing_needs_neither_numpy_nor_torch():
    result = run_python("import sys, kvferry; kvferry.alloc(1); print({'numpy', 'torch'} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr
