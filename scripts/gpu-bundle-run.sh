#!/usr/bin/env bash
# Runs the bundle's GPU tests, then its benchmarks. It installs nothing, goes on after a failure, and exits 1 on any.
set -uo pipefail
cd "$(dirname "$0")"
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m zipfile -e kvferry-*.whl "$site" || exit 1
install -m 755 "$site"/kvferry-*.data/scripts/kvferry "$site/command"
install -m 755 test-* "$site"

failed=0
step() {
    echo "== ${*#"$site"/}"
    "$@" || failed=1
}
bench() {
    step "$site/command" bench --device cuda "$@"
}

# This says plainly if there is no GPU, which the tests would not.
bench --model llama-3.1-8b --tokens 16
[ "$failed" = 0 ] || exit 1

step "$site/test-kvferry" copy::cuda
step "$site/test-agent" gpu:: processes:: --skip fabrics:: --test-threads 1
step env PYTHONPATH="$site" python3 -m pytest -q -rs -p no:cacheprovider test_torch_processes.py

# 256 MiB a request, in pieces of 32 KiB, 2 KiB and 576 B.
for shape in "llama-3.1-8b block=8 2048" "llama-3.1-8b dtype=fp8,block=1 4096" "deepseek-v3 dtype=fp8,block=1 7640"; do
    read -r model side tokens <<<"$shape"
    request=(--model "$model" --prefill "$side" --decode "$side" --tokens "$tokens")
    bench "${request[@]}" --multiprocessors 0 --in-flight 4 --requests 20
    bench "${request[@]}" --requests 5
done
bench "${request[@]}" --requests 5 --path packed
bench "${request[@]}" --requests 5 --path packed --multiprocessors 4
bench "${request[@]}" --requests 5 --transport tcp
# One request of 2 MiB at a time.
bench --model llama-3.1-8b --tokens 16 --multiprocessors 0 --requests 500
bench --model minimax-m3 --prefill tp=8 --decode tp=4 --tokens 2048 --requests 3
exit "$failed"
