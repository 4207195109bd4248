#!/usr/bin/env bash
# Moves caches between this tree and an earlier revision, in both directions. Usage: against-release.sh REVISION
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 REVISION" >&2 && exit 2; }
cd "$(dirname "$0")/.."
old=$PWD/target/released/$(git rev-parse --verify "$1^{commit}") new=$PWD/target/released/new
mkdir -p "$old/source"
git archive "$1" | tar -x -C "$old/source"

install() {
    python3 -m venv "$1"
    KVFERRY_BUILD_PROFILE=dev "$1/bin/pip" install --quiet --force-reinstall numpy "$2"
}
install "$old" "$old/source"
install "$new" .
"$old/bin/python" tests/released/meet.py "$new/bin/python"
"$new/bin/python" tests/released/meet.py "$old/bin/python"
