#!/usr/bin/env bash
# Checks the fabric between two hosts: each one alone, every pair of their adapters, and then verified transfers in both
# modes and on both paths. Run it with `listen` on one host and `peer` on the other. `kvferry` must be on the PATH.
set -euo pipefail
[[ $# -ge 4 && $1 =~ ^(listen|peer)$ ]] || {
    echo "usage: $0 listen|peer HOST:PORT SECRET_FILE cpu|cuda [--transport efa|roce] [--adapters NAMES] ..." >&2
    exit 2
}
meeting=("--$1" "$2" --secret-file "$3") device=$4 fabric=("${@:5}")
role=$([ "$1" = listen ] && echo prefill || echo decode)

failed=0
kvferry doctor "${fabric[@]}" || failed=1
kvferry doctor "${meeting[@]}" "${fabric[@]}" || failed=1
for mode in read write; do
    for path in direct packed; do
        kvferry bench --model llama-3.1-8b --prefill tp=2,block=256 --decode tp=2,block=256 --tokens "${TOKENS:-2048}" \
            --device "$device" --mode $mode --path $path --role "$role" "${meeting[@]}" "${fabric[@]}" |
            awk '{ print } /^rails +0 failures/ { sound = 1 } END { exit !sound }' || failed=1
    done
done
exit "$failed"
