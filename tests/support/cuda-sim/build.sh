#!/bin/sh
# Builds the simulated CUDA driver as FOLDER/libcuda.so.1. With LD_LIBRARY_PATH=FOLDER, any program then has one GPU.
set -eu
here=$(dirname "$0")
mkdir -p "$1"
${CC:-cc} -O2 -Wall -Wextra -Werror -Wno-unused-parameter -shared -fPIC -pthread -Wl,-soname,libcuda.so.1 \
    "$here"/*.c -o "$1/libcuda.so.$$"
# Tests in other processes may be loading it.
mv "$1/libcuda.so.$$" "$1/libcuda.so.1"
[ -L "$1/libcuda.so" ] || ln -sf libcuda.so.1 "$1/libcuda.so"
