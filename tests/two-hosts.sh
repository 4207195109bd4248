#!/usr/bin/env bash
# Runs `bench` between two network namespaces, as between two hosts. Usage: tests/two-hosts.sh PATH_TO_KVFERRY
set -euo pipefail
kvferry=$1

if [ "${2:-}" != inside ]; then
    isolate=(unshare --map-root-user --net)
    "${isolate[@]}" ip link add near type veth peer name far 2>/dev/null || {
        echo "skipped: this machine cannot make network namespaces with veth links"
        exit 0
    }
    exec "${isolate[@]}" "$0" "$kvferry" inside
fi

folder=$(mktemp -d)
unshare --net sleep 300 &
far=$!
trap 'kill "$far"; rm -rf "$folder"' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
there() { nsenter --net=/proc/$far/ns/net "$@"; }
ip link add near type veth peer name far netns "$far"
ip address add 192.0.2.1/24 dev near && ip link set near up && ip link set lo up
there ip address add 192.0.2.2/24 dev far && there ip link set far up && there ip link set lo up
echo "the secret of these two hosts" >"$folder/secret"

# Expects the decode's exit status and some of its output, for the flags that follow.
expect() {
    local status=0 bench=("$kvferry" bench --model minimax-m3 --prefill tp=4 --decode tp=2 --tokens 300 --requests 2
        --secret-file "$folder/secret" "${@:3}")
    there "${bench[@]}" --role prefill --listen 0.0.0.0:7000 >/dev/null 2>&1 &
    local prefill=$!
    "${bench[@]}" --role decode --peer 192.0.2.2:7000 >"$folder/output" 2>&1 || status=$?
    wait "$prefill" || true
    [ "$status" = "$1" ] && grep -q "$2" "$folder/output" || { cat "$folder/output"; exit 1; }
    echo "two hosts, ${*:3}: $2"
}

expect 0 "every byte of every request" --transport tcp --mode read
expect 1 "cannot use transport loopback" --transport loopback
if [ -z "$(ls /sys/class/infiniband 2>/dev/null)" ]; then
    expect 0 "auto chose tcp" --transport auto
else
    expect 1 "auto does not settle for TCP" --transport auto
fi
