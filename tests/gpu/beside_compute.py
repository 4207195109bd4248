"""Measures transfers on a busy GPU: their rate beside a loop of matrix products, and what they cost that loop.

Both agents share this process and its CUDA context with the loop, as an engine's agent does. It also measures plain
copies to and from pinned host memory, which are the ceiling of every path that is staged through the host.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import kvferry

# Llama 3.1 8B in blocks of 16 tokens: 2 MiB a block, in pieces of 32 KiB.
LAYERS, BLOCK, HEADS, DIM = 32, 16, 8, 128
AGENTS: list[dict[str, Any]] = [
    {},
    {"multiprocessors": 0},
    {"path": "packed"},
    {"transport": "tcp"},
]


def finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def rate(work: Callable[[], float], seconds: float) -> float:
    """Repeats `work`, which returns how much it has done, and gives the amount for each second."""
    start = time.perf_counter()
    done = work()
    while time.perf_counter() - start < seconds:
        done += work()
    return done / (time.perf_counter() - start)


def rates_together(works: list[Callable[[], float]], seconds: float) -> list[float]:
    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(partial(rate, seconds=seconds), works))


def multiply(matrix: torch.Tensor) -> float:
    """Queues several products at once, so that the GPU never waits for Python. Returns their TFLOP."""
    products = 16
    for _ in range(products):
        matrix @ matrix
    finish(matrix.device.type)
    return products * 2 * len(matrix) ** 3 / 1e12


def copy(to: torch.Tensor, source: torch.Tensor, device: str) -> float:
    to.copy_(source, non_blocking=True)
    finish(device)
    return to.nbytes / 1e9


def start_agent(pool: torch.Tensor, settings: dict[str, Any]) -> kvferry.Agent:
    layout = kvferry.Layout()
    layout.paged_group("attn", block_tokens=BLOCK)
    for layer, tensor in enumerate(pool):
        layout.tensor(f"layers.{layer}", tensor, "kv block token head dim", group="attn")
    agent = kvferry.Agent(layout, **settings)
    agent.join([agent.card()])
    return agent


@contextmanager
def transfers(device: str, blocks: int, settings: dict[str, Any]) -> Iterator[Callable[[], float]]:
    """Gives a function that moves one request and returns its GB, and afterwards checks the bytes."""
    source = torch.randn(LAYERS, 2, blocks, BLOCK, HEADS, DIM, device=device).bfloat16()
    target = torch.zeros_like(source)
    table = torch.randperm(blocks)
    finish(device)
    # The blocks are ready, so a request comes after an idle stream, and not after the loop's.
    after = torch.cuda.Stream() if device == "cuda" else None
    requests = map(str, itertools.count())

    with start_agent(source, settings) as prefill, start_agent(target, settings) as decode:

        def transfer() -> float:
            request = next(requests)
            prefill.offer(request, {"attn": table}, blocks * BLOCK, after=after)
            decode.receive(request, prefill.address, {"attn": range(blocks)}, blocks * BLOCK, after=after)
            events = [*decode.poll(timeout=60), *prefill.poll(timeout=60)]
            if [event.kind for event in events] != ["received", "released"]:
                sys.exit(f"a transfer with {settings} ended {events}")
            return source.nbytes / 1e9

        transfer()
        target.zero_()
        finish(device)
        yield transfer
    if not torch.equal(target, source[:, :, table]):
        sys.exit(f"the bytes differ with {settings}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses this program")
    device = parser.parse_args().device
    on_gpu = device == "cuda"
    blocks = 128 if on_gpu else 4
    seconds = 1.5 if on_gpu else 0.1

    host = torch.zeros(blocks << 21, dtype=torch.uint8, pin_memory=on_gpu)
    resident = host.to(device, copy=True)
    for direction, to, source in [("to", host, resident), ("from", resident, host)]:
        print(f"a copy {direction} pinned host memory: {rate(partial(copy, to, source, device), seconds):.1f} GB/s")

    print(f"requests of {2 * blocks} MiB on {device}")
    print(
        f"{'settings':28} {'matrix':>6} {'GB/s alone':>10} {'beside':>7} {'TFLOP/s alone':>13} {'beside':>7} slowdown"
    )
    for settings in AGENTS:
        with transfers(device, blocks, settings) as transfer:
            alone = rate(transfer, seconds)
            # Kernels of a fraction of a millisecond, and of more than one.
            for size in [4096, 8192] if on_gpu else [128]:
                loop = partial(multiply, torch.randn(size, size, device=device).bfloat16())
                loop()
                loop_alone = rate(loop, seconds)
                beside, loop_beside = rates_together([transfer, loop], seconds)
                print(
                    f"{settings!s:28} {size:6} {alone:10.1f} {beside:7.1f} {loop_alone:13.1f} {loop_beside:7.1f} "
                    f"{loop_alone / loop_beside - 1:8.1%}"
                )


if __name__ == "__main__":
    main()
