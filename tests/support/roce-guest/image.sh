#!/usr/bin/env bash
# Makes the guest's `vmlinuz` and `initramfs` in a folder, from Debian's kernel package. Usage: image.sh FOLDER
set -euo pipefail
image=$1 init=$(dirname "$0")/init
[ "$init" -nt "$image/initramfs" ] || exit 0
modules=(virtio_pci virtio_console 9pnet_virtio 9p overlay veth bridge sch_netem crc32_generic ib_uverbs rdma_rxe)

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
mkdir -p "$image" "$build"/{deb,root/bin,root/modules}
if [ ! -e "$image/kernel.deb" ]; then
    package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" && !seen++ { print $2 }')
    (cd "$build" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${package:?run apt-get update}")
    mv "$build"/*.deb "$image/kernel.deb"
fi
dpkg-deb -x "$image/kernel.deb" "$build/deb"
[ -d "$build/deb/lib" ] || ln -s usr/lib "$build/deb/lib"
release=$(ls "$build/deb/lib/modules")
depmod -b "$build/deb" "$release"
modprobe -C /dev/null -d "$build/deb" -S "$release" -a --show-depends "${modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r file; do
        xz -dcf "$file" >"$build/root/modules/$(basename "${file%.xz}")"
        basename "${file%.xz}"
    done >"$build/root/modules/order"

! ldd "$(command -v busybox)" &>/dev/null || { echo "the guest needs busybox-static" >&2; exit 1; }
cp "$(command -v busybox)" "$build/root/bin"
install -m 755 "$init" "$build/root/init"
cp "$build/deb/boot/vmlinuz-$release" "$image/vmlinuz"
(cd "$build/root" && find . | cpio --quiet -o -H newc -R 0:0) >"$build/initramfs"
mv "$build/initramfs" "$image"
