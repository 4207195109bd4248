#!/usr/bin/env bash
# Runs the roce transport on UCX's reliable connections, over Soft-RoCE in a QEMU guest: the tests of its rails, the
# doctor's matrix, the agents' suite, and a conformance suite at ../shared/conformance if there is one.
# Everything is emulated, so it is slow.
set -euo pipefail
cd "$(dirname "$0")/.."
tests/fabrics.sh true
export KVFERRY_UCX=$PWD/target/fabrics/current/lib/libucp.so.0
guest() { tests/support/roce-guest/run.sh 14400 "$@"; }

cargo build --locked --release
tests=$(cargo test --locked --release --no-run --test agent 2>&1 | sed -n 's/^ *Executable .*(\(.*\))$/\1/p')
guest "${tests:?cannot build the tests}" fabrics::soft_roce --test-threads 1

guest bash -ec 'doctor="target/release/kvferry doctor --peer-timeout 20"; $doctor
    $doctor --adapters rxe_h0r0,rxe_h0r1 --listen 127.0.0.1:7000 >/dev/null &
    $doctor --adapters rxe_h1r1,rxe_h1r0 --peer 127.0.0.1:7000'

agent='{"transport": "roce", "adapters": ["rxe_h0r0"], "peer_timeout": 20, "staging_bytes": "1MiB"}'
KVFERRY_TEST_AGENTS="[$agent]" guest "$tests" --test-threads 1 endings:: processes:: streaming:: ways::

if [ -d ../shared/conformance ]; then
    python3 -m venv target/roce-guest/venv
    target/roce-guest/venv/bin/pip install --quiet . numpy ml_dtypes pytest
    guest target/roce-guest/venv/bin/pytest -q -p no:cacheprovider ../shared/conformance --agent "$agent"
fi
