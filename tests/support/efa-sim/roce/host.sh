#!/usr/bin/env bash
# Writes the sysfs tree of a host with one RoCE adapter for each IPv4 address, roce_0 first. Each subnet is a /24.
# Usage: host.sh FOLDER ADDRESS...
set -euo pipefail
root=$1
shift

mkdir -p "$root/devices"
number=0
interfaces=()
for address in "$@"; do
    port=$root/class/infiniband/roce_$number/ports/1
    mkdir -p "$port"/{gids,gid_attrs/types,gid_attrs/ndevs} "$root/class/net/rail$number"
    echo Ethernet >"$port/link_layer"
    echo "4: ACTIVE" >"$port/state"
    echo 4200 >"$root/class/net/rail$number/mtu"
    # As the kernel fills the table: the link-local address and then the routable one, each for RoCE v1 and v2.
    # shellcheck disable=SC2086
    printf -v hex %02x%02x:%02x%02x ${address//./ }
    gids=("fe80:0000:0000:0000:0200:00ff:$hex" "0000:0000:0000:0000:0000:ffff:$hex")
    types=("IB/RoCE v1" "RoCE v2")
    for index in 0 1 2 3; do
        echo "${gids[index / 2]}" >"$port/gids/$index"
        echo "${types[index % 2]}" >"$port/gid_attrs/types/$index"
        echo "rail$number" >"$port/gid_attrs/ndevs/$index"
    done
    interfaces+=("[\"rail$number\", \"$address/24\"]")
    number=$((number + 1))
done
(IFS=,; echo "{\"interfaces\": [${interfaces[*]}]}") >"$root/kvferry-host.json"
