#!/usr/bin/env bash
# Runs the Rust, C and Python tests. It needs Rust, a C and a C++ compiler, and Python 3.10 or later; whatever else
# they need goes into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet uv
.venv/bin/uv pip install --quiet --system-certs --python .venv/bin/python --reinstall-package kvferry '.[test]'

cargo test --locked --workspace
ffi/c/check.sh
PATH=$PWD/.venv/bin:$PATH pytest -q -rs
