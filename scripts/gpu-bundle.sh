#!/usr/bin/env bash
# Builds dist/gpu-bundle: the GPU tests and benchmarks, for a machine with a driver, Python, torch, transformers and
# pytest but no Rust. Copy the folder there and run its run.sh. KVFERRY_BUILD_PROFILE=dev builds sooner and runs slower.
set -euo pipefail
cd "$(dirname "$0")/.."
profile=${KVFERRY_BUILD_PROFILE:-release}
bundle=dist/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle"

python3 -m pip wheel --quiet --no-deps --wheel-dir "$bundle" .
cargo test --locked --profile "$profile" --no-run --workspace --lib --test agent --message-format=json-render-diagnostics |
    python3 -c '
import json, shutil, sys
for message in map(json.loads, sys.stdin):
    if message.get("executable") and message["target"]["src_path"] in sys.argv[2:]:
        shutil.copy(message["executable"], sys.argv[1] + "/test-" + message["target"]["name"])
' "$bundle" "$(pwd -P)"/{src/lib.rs,tests/agent/main.rs}
strip "$bundle"/test-{kvferry,agent}
tests/support/cuda-sim/build.sh "$bundle/cuda-sim"
cp --parents examples/real_model.py tests/gpu/*.py tests/python/test_torch_processes.py "$bundle"
install -m 755 scripts/gpu-bundle-run.sh "$bundle/run.sh"
echo "kvferry $(git describe --always --dirty 2>/dev/null || echo "of no known revision"), $profile build" >"$bundle/built.txt"

mib=$(du -sm --apparent-size "$bundle" | cut -f1)
echo "$bundle has $mib MiB"
[ "$mib" -lt 64 ] || { echo "that is past the limit of 64 MiB" >&2; exit 1; }
