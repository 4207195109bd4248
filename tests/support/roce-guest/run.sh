#!/usr/bin/env bash
# Runs a command in a QEMU guest that has Soft-RoCE. Usage: run.sh SECONDS COMMAND...
#
# The guest has no network device, and sees this machine's files, which it cannot change. It plays two hosts on two
# isolated rails: host H's adapter on rail R is rxe_hHrR, at 10.R.0.(H+1)/24, and its cable is the link sw-hHrR.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
image=$here/../../../target/roce-guest
limit=$1
shift

PATH=$PATH:/usr/sbin:/sbin
for tool in qemu-system-x86_64 busybox cpio depmod rdma xz; do
    command -v $tool >/dev/null && continue
    echo "there is no $tool: apt-get install qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils" >&2
    exit 1
done
"$here/image.sh" "$image"

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
{
    printf 'cd %q && exec env -i' "$(pwd -P)"
    for name in PATH HOME "${!KVFERRY_@}" "${!UCX_@}"; do printf ' %q' "$name=${!name}"; done
    printf ' %q' "$@"
} >"$job/command"

share() { echo "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3:-}"; }
timeout --foreground --kill-after 5 "$limit" qemu-system-x86_64 \
    -nodefaults -no-user-config -no-reboot -display none -nic none \
    -accel tcg,thread=multi -cpu Nehalem -smp 2 -m 4096 -kernel "$image/vmlinuz" -initrd "$image/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable" \
    -serial "file:$job/console" -device virtio-serial-pci \
    -chardev file,id=out,path=/dev/stdout,append=on -device virtserialport,chardev=out,nr=1 \
    -virtfs "$(share root / ,readonly=on)" -virtfs "$(share job "$job")" </dev/null || true

[ ! -s "$job/status" ] || exit "$(<"$job/status")"
tail -n 40 "$job/console" >&2
echo "the guest stopped, or passed its $limit seconds, before the command ended" >&2
exit 1
