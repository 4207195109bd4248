#!/usr/bin/env bash
# Tests the vLLM connector on this machine's CPU, and installs what that needs under target/.
# Usage: test-vllm.sh          a short run on the newest tested vLLM
#        test-vllm.sh full     every test, on each tested vLLM, and the benchmark
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-short} in
short) versions=(0.35.0) marks="not slow" ;;
full) versions=(0.35.0 0.33.0 0.31.0) marks="" ;;
*) echo "usage: $0 [short|full]" >&2 && exit 2 ;;
esac

for version in "${versions[@]}"; do
    python=$(tests/connector/rig/install.sh "$version")/bin/python
    HF_HUB_OFFLINE=1 "$python" -m pytest -q -rs --disable-warnings -n 2 --dist loadfile -m "$marks" tests/connector
    [ -n "$marks" ] || "$python" tests/connector/idle_step.py
done
