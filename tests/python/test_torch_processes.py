"""Torch tensors between two processes. The CUDA cases need a GPU, and the others keep this file honest without one."""

import multiprocessing
import os

import pytest
import torch

import kvferry

BLOCKS, BLOCK, HEADS, DIM, TOKENS = 64, 16, 8, 128, 500
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def table(seed: int) -> torch.Tensor:
    return torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(seed))[: -(-TOKENS // BLOCK)]


def values() -> torch.Tensor:
    """By token, kv, head and dim."""
    return torch.randn(TOKENS, 2, HEADS, DIM, generator=torch.Generator().manual_seed(0)).bfloat16()


def store(by_block_and_token: torch.Tensor, blocks: torch.Tensor, rows: torch.Tensor) -> None:
    tokens = torch.arange(TOKENS, device=rows.device)
    by_block_and_token[blocks[tokens // BLOCK], tokens % BLOCK] = rows


def agent_of(pool: torch.Tensor, axes: str, heads: range, settings: dict) -> kvferry.Agent:
    layout = kvferry.Layout()
    layout.paged_group("attn", block_tokens=BLOCK)
    layout.tensor("layers.0", pool, axes, group="attn", heads=heads, total_heads=HEADS)
    return kvferry.Agent(layout, **settings)


def prefill(pipe, device: str, allocator: str, after: str) -> None:
    """Two ranks of four heads. On a GPU, they offer while the work that fills their blocks is still queued."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    blocks, rows = table(1).to(device), values().to(device)
    pools = [torch.zeros(2, BLOCKS, BLOCK, 4, DIM, dtype=torch.bfloat16, device=device) for _ in range(2)]
    agents = [agent_of(pool, "kv block token head dim", range(4 * r, 4 * r + 4), {}) for r, pool in enumerate(pools)]
    for agent in agents:
        agent.join([agent.card() for agent in agents])
    pipe.send(agents[0].address)
    pipe.recv()
    for rank, (agent, pool) in enumerate(zip(agents, pools, strict=True)):
        if device == "cuda":
            torch.cuda._sleep(1_000_000_000)
        store(pool.permute(1, 2, 0, 3, 4), blocks, rows[:, :, 4 * rank : 4 * rank + 4])
        event = torch.cuda.current_stream().record_event() if after == "event" else None
        agent.offer("r", {"attn": table(1)}, TOKENS, after=event)
    pipe.send([event.kind for agent in agents for event in agent.poll(timeout=60)])


def on_gpu(*case):
    return pytest.param(*case, marks=needs_gpu)


@pytest.mark.parametrize(
    ("devices", "allocator", "after", "transport", "path"),
    [
        (("cpu", "cpu"), "", "", "loopback", "packed"),
        (("cpu", "cpu"), "", "", "tcp", "packed"),
        on_gpu(("cuda", "cuda"), "", "stream", "loopback", "mapped"),
        on_gpu(("cuda", "cuda"), "", "event", "loopback", "mapped"),
        on_gpu(("cuda", "cuda"), "expandable_segments:True", "stream", "loopback", "packed"),
        on_gpu(("cuda", "cuda"), "", "stream", "tcp", "packed"),
        on_gpu(("cuda", "cpu"), "", "stream", "loopback", "packed"),
        on_gpu(("cpu", "cuda"), "", "", "loopback", "packed"),
    ],
)
def test_a_cache_crosses_to_another_process_and_shape(devices, allocator, after, transport, path):
    context = multiprocessing.get_context("spawn")
    pipe, far = context.Pipe()
    process = context.Process(target=prefill, args=(far, devices[0], allocator, after), daemon=True)
    process.start()
    far.close()
    expected = torch.full((BLOCKS, HEADS, BLOCK, 2, DIM), 7, dtype=torch.bfloat16)
    pool = expected.to(devices[1], copy=True)
    store(expected.permute(0, 2, 3, 1, 4), table(2), values())
    with agent_of(pool, "block head token kv dim", range(HEADS), {"transport": transport}) as agent:
        agent.join([agent.card()])
        agent.receive("r", pipe.recv(), {"attn": table(2)}, range(TOKENS))
        pipe.send("go")
        (event,) = agent.poll(timeout=60)
        assert (event.kind, event.error, event.report["path"]) == ("received", None, path)
        assert torch.equal(pool.cpu(), expected)
        assert pipe.recv() == ["released"] * 2
    process.join()
