#!/usr/bin/env bash
# Installs an official vLLM wheel that runs on a CPU, and this kvferry, in target/vllm-VERSION, and prints that folder.
# Usage: install.sh [VERSION]. It needs micromamba, for a PyTorch without CUDA, and about 4 GB.
set -euo pipefail
cd "$(dirname "$0")/../../.."
version=${1:-0.36.0}
prefix=$PWD/target/vllm-$version
install() { "$prefix/bin/uv" pip install --quiet --system-certs --python "$prefix/bin/python" "$@"; }

if [ ! -e "$prefix/installed" ]; then
    command -v micromamba >/dev/null || { echo "install micromamba first: https://mamba.readthedocs.io" >&2 && exit 1; }
    echo "installing vLLM $version in $prefix" >&2
    rm -rf "$prefix"
    micromamba create -q -y --no-pyc -p "$prefix" -c conda-forge \
        python=3.12 uv 'pytorch=2.13.*=cpu*' 'torchvision=*=cpu*' >&2
    install --no-deps "vllm==$version"
    # The wheel lists its portable requirements first. The GPU's start at torch.
    sed -n '/^Requires-Dist: torch==/q; s/^Requires-Dist: //p' \
        "$prefix"/lib/python3.12/site-packages/vllm-*.dist-info/METADATA >"$prefix/portable.txt"
    # These two would bring the CUDA packages along.
    heavy='^(xgrammar|compressed-tensors)'
    grep -vE "$heavy" "$prefix/portable.txt" | install -r - apache-tvm-ffi loguru orjson pytest
    grep -E "$heavy" "$prefix/portable.txt" | install --no-deps -r - ai-dynamo==1.6.1 vllm-router==0.1.17
    # Dynamo's runtime works with the one vLLM that it pins.
    [ "$version" != 0.31.0 ] || install ai-dynamo-runtime==1.6.1 'kubernetes<33' redis zstandard uvloop
    install --no-deps --editable tests/connector/rig
    download=("$prefix/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct)
    # Another version's install may have fetched it.
    HF_HUB_OFFLINE=1 "${download[@]}" model.safetensors &>/dev/null ||
        "${download[@]}" --include '*.json' --include '*.safetensors' >&2
    touch "$prefix/installed"
fi
# Its interpreter runs vLLM's kernels in the tests of cache formats.
install triton==3.8.0
install --no-deps --reinstall --editable .
echo "$prefix"
