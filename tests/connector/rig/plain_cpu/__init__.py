"""A vLLM platform plug-in that runs the official (CUDA) wheel on a CPU, with plain PyTorch for its kernels."""

import os


def register() -> str:
    return os.environ.get("RIG_PLATFORM", "plain_cpu.platform.PlainCpu")
