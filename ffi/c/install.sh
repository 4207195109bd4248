#!/usr/bin/env bash
# Builds and installs the header, both libraries, a pkg-config file and a CMake package. It needs Rust, cc and binutils.
# Usage: [DESTDIR=...] install.sh [PREFIX]    (/usr/local by default)
set -euo pipefail
[[ $# -le 1 && ${1:-} != -* ]] || { echo "usage: [DESTDIR=...] $0 [PREFIX]" >&2 && exit 2; }
prefix=${DESTDIR:-}$(realpath -ms "${1:-/usr/local}")
if ! mkdir -p "$prefix"/{include,lib} || [ ! -w "$prefix/lib" ]; then
    echo "cannot write to $prefix; name a folder of your own, like ~/.local" >&2 && exit 1
fi
prefix=$(realpath "$prefix")
cd "$(dirname "$0")"

# The header only ever grows, so this stays.
soname=libkvferry.so.1
system_libraries="-lpthread -ldl -lm"
version=$(cargo pkgid --locked -p kvferry-c | sed 's/.*[@#]//')
archive=$(cargo build --locked --profile "${KVFERRY_BUILD_PROFILE:-release}" -p kvferry-c ${CARGO_FLAGS:-} \
    --message-format=json-render-diagnostics | grep -o '[^"]*/libkvferry\.a' | tail -1)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Cargo's archive shows all of Rust's own symbols, which clash with those of any other Rust library in a program. So
# both libraries are made of one object in which only ours are global.
"${OBJCOPY:-objcopy}" --remove-section=.llvmbc --remove-section=.llvmcmd "$archive" "$stage/cargo.a"
grep -v '^//' kvferry.h | grep -oE 'kvferry_\w+\(' | tr -d '(' >"$stage/symbols"
mapfile -t roots < <(sed 's/^/--require-defined=/' "$stage/symbols")
"${LD:-ld}" -r --gc-sections --force-group-allocation "${roots[@]}" "$stage/cargo.a" -o "$stage/kvferry.o"
# Stripping also drops what is left of unused weak references, which would fail on a glibc that lacks them.
"${OBJCOPY:-objcopy}" --keep-global-symbols="$stage/symbols" --strip-unneeded "$stage/kvferry.o"
"${AR:-ar}" crs "$stage/libkvferry.a" "$stage/kvferry.o"
"${CC:-cc}" -shared -Wl,-soname,$soname,--no-undefined,-z,relro,-z,now,-z,noexecstack "$stage/kvferry.o" \
    $system_libraries -o "$stage/libkvferry.so"

install -m 644 kvferry.h "$prefix/include"
install -m 644 "$stage/libkvferry.a" "$prefix/lib"
install -m 755 "$stage/libkvferry.so" "$prefix/lib/$soname.$version"
ln -sf "$soname.$version" "$prefix/lib/$soname"
ln -sf $soname "$prefix/lib/libkvferry.so"
install -D -m 644 LICENSE "$prefix/share/doc/kvferry/LICENSE"
for file in pkgconfig/kvferry.pc cmake/kvferry/kvferry-config{,-version}.cmake; do
    sed "s/@VERSION@/$version/; s/@SONAME@/$soname/; s/@SYSTEM_LIBRARIES@/$system_libraries/" \
        "package/${file##*/}.in" | install -D -m 644 /dev/stdin "$prefix/lib/$file"
done
echo "installed kvferry $version in $prefix"
