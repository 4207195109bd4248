"""Runs examples/real_model.py from GPU pools to GPU pools, and checks the way that the cache took.

The pools are CUDA tensors, or without a GPU come from the simulated driver. The transports are loopback and tcp, and
then those of KVFERRY_TEST_AGENTS, which is a JSON list of settings.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import simulated_pools

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import real_model

SIMULATED = real_model.DEVICE == "cpu"
STAGED = "stages its GPU memory through the host"


def cached_model() -> str | None:
    weights = huggingface_hub.try_to_load_from_cache(real_model.MODEL, "model.safetensors")
    return str(Path(weights).parent) if isinstance(weights, str) else None


def faults_of_the_way(settings: dict[str, Any], report: dict[str, Any]) -> list[str]:
    transport = settings["transport"]
    # Of torch's tensors, only those on a GPU can be mapped. The other transports pack pieces as small as these.
    path = settings.get("path", "mapped" if transport == "loopback" else "packed")
    faults = []
    if (report["transport"], report["path"]) != (transport, path):
        faults.append(f"it did not take the {path} path of {transport}")
    staged = STAGED in report["why"]
    if settings.get("provider") == "tcp":
        # It stands in for an adapter, and cannot reach a GPU.
        if not staged:
            faults.append("it does not say that it is staged through the host")
    elif SIMULATED and settings.get("provider") == "efa" and "has no CUDA support" in report["why"]:
        print("skipped: GPUDirect on provider efa, which needs a libfabric that is built with CUDA")
    elif staged:
        faults.append("it did not use GPUDirect")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="SmolLM2's folder [default: download it]")
    parser.add_argument("--offline", action="store_true", help="without a folder or a cached copy, use random weights")
    parser.add_argument("--mislabel", action="store_true", help="declare the wrong heads, to see the check fail")
    arguments = parser.parse_args()
    model = arguments.model or (cached_model() if arguments.offline else real_model.MODEL)
    agents = [{"transport": "loopback"}, {"transport": "tcp"}, *json.loads(os.environ.get("KVFERRY_TEST_AGENTS", "[]"))]
    new_pool = simulated_pools.new_pool if SIMULATED else real_model.torch_pool
    if SIMULATED:
        print("skipped on a GPU, since there is none: the pools are on the simulated driver")

    failed = False
    launched = 0
    transfers = real_model.run(real_model.Job(model, agents, arguments.mislabel, new_pool))
    for settings, transfer in zip(agents, transfers, strict=True):
        faults = transfer.differences + faults_of_the_way(settings, transfer.report)
        if SIMULATED:
            launches = simulated_pools.launches() - launched
            launched += launches
            print(f"the decode launched {launches} kernels")
            if not launches and transfer.report["path"] != "direct":
                faults.append("the decode launched no kernel")
        print(f"{json.dumps(settings)}: {'; '.join(faults) or 'ok'} ({transfer.report['why']})\n")
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
