#!/usr/bin/env bash
# Builds dist/gpu-bundle: the GPU tests and benchmarks, for a machine with a driver, Python, torch and pytest but no
# Rust. Copy the folder there and run its run.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
bundle=dist/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle"

python3 -m pip wheel --quiet --no-deps --wheel-dir "$bundle" .
cargo test --locked --release --no-run --lib --test agent --message-format=json-render-diagnostics | python3 -c '
import json, shutil, sys
for message in map(json.loads, sys.stdin):
    if message.get("executable") and message["profile"]["test"]:
        shutil.copy(message["executable"], sys.argv[1] + "/test-" + message["target"]["name"])
' "$bundle"
strip "$bundle"/test-*
cp tests/python/test_torch_processes.py "$bundle"
install -m 755 scripts/gpu-bundle-run.sh "$bundle/run.sh"

mib=$(du -sm --apparent-size "$bundle" | cut -f1)
echo "$bundle has $mib MiB"
[ "$mib" -lt 64 ] || { echo "that is past the limit of 64 MiB" >&2; exit 1; }
