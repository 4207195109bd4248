#!/usr/bin/env bash
# On an x86-64 host, builds everything for aarch64 and runs the core tests under qemu-user.
# It needs micromamba, and installs its tools under target/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/arm/tools

if [ ! -e "$tools/installed" ]; then
    command -v micromamba >/dev/null || { echo "install micromamba first: https://mamba.readthedocs.io" >&2 && exit 1; }
    micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
        rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0 gcc_impl_linux-aarch64 qemu-execve-aarch64
    touch "$tools/installed"
fi
export PATH=$tools/bin:$PATH CARGO_TARGET_DIR=$PWD/target/arm
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-conda-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-execve-aarch64
# The second has the emulator run the programs that a test starts.
export QEMU_LD_PREFIX=$tools/aarch64-conda-linux-gnu/sysroot QEMU_EXECVE=$tools/bin/qemu-execve-aarch64
export QEMU_SET_ENV=LD_LIBRARY_PATH=$(dirname "$(aarch64-conda-linux-gnu-gcc -print-file-name=libgcc_s.so.1)")

# conda-forge's ARM target is one release behind our Rust, which made `if let` guards stable.
export RUSTC_WORKSPACE_WRAPPER=$tools/with-guards
printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec "$@" "-Zcrate-attr=feature(if_let_guard)"\n' >"$RUSTC_WORKSPACE_WRAPPER"
chmod +x "$RUSTC_WORKSPACE_WRAPPER"
flags=(--locked --ignore-rust-version --target aarch64-unknown-linux-gnu --workspace)
cargo build "${flags[@]}"
# The emulator cannot start this host's compiler for the simulated GPU, takes no seccomp filter, and is too slow for
# fuzzing and for the limits.
skipped=(cuda:: gpu:: fabrics:: each_kind_of_memory may_not_trace fuzz:: garbled:: limits::)
KVFERRY_SEEDS=0..100 cargo test "${flags[@]}" --no-fail-fast --lib --test agent --test released -- \
    "${skipped[@]/#/--skip=}" "$@"
