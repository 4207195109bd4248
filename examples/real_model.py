"""Prefills a prompt in one process, moves its KV cache, and decodes in another. Needs torch and transformers 5.

The prefill holds the cache as three one-head ranks. The decode receives it as one rank with another axis order and
block size, and never sees the prompt. The model and the pools are on the GPU if torch has one. Exits non-zero unless
the cache arrives bit for bit, and the tokens equal those of a run without disaggregation.
"""

import argparse
import hashlib
import inspect
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig

import kvferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2-135M's, for when its weights are not at hand.
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 1 / 24,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "tie_word_embeddings": True,
}
PROMPT = (
    "The ferry Marigold leaves Port Ansel at seven, calls at Heron Island and Little Skerry, and carries forty "
    "sheep, a piano and the mail. Describe the ferry's trip and its cargo."
)
NEW_TOKENS = 32
BLOCKS = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def torch_pool(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, device=DEVICE)


@dataclass(frozen=True)
class Job:
    # A name or a folder, or None for seeded random weights.
    model: str | None
    # The settings of both sides' agents, for each transfer.
    agents: list[dict[str, Any]]
    mislabel: bool = False
    new_pool: Callable[..., torch.Tensor] = torch_pool


@dataclass(frozen=True)
class Transfer:
    """The decode's report, and what differs from a run without disaggregation."""

    report: dict[str, Any]
    differences: list[str]


def load_model(name: str | None) -> Any:
    if name is None:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(LlamaConfig(**ARCHITECTURE)).to(DEVICE).eval()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()


def load_prompt(name: str | None) -> tuple[list[int], Callable[[list[int]], str]]:
    """The prompt's tokens, and a function that shows tokens."""
    if name is None:
        return list(PROMPT.encode()), str
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    return prompt, lambda tokens: repr(tokenizer.decode(tokens))


def next_token(model: Any, tokens: list[int], cache: DynamicCache) -> int:
    # The argument was renamed within transformers 5.
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return int(model(torch.tensor([tokens], device=DEVICE), **{argument: cache}).logits[0, -1].argmax())


def stack(cache: DynamicCache) -> torch.Tensor:
    """By layer, kv, head, token and dim."""
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


def digest(cache: DynamicCache) -> bytes:
    return hashlib.sha256(stack(cache).cpu().numpy().tobytes()).digest()


def start_agent(
    pools: list[torch.Tensor], axes: str, heads: range, total_heads: int, settings: dict[str, Any]
) -> kvferry.Agent:
    layout = kvferry.Layout(model=MODEL)
    layout.paged_group("attn", block_tokens=pools[0].shape[axes.split().index("token")])
    for layer, pool in enumerate(pools):
        layout.tensor(f"layers.{layer}", pool, axes, group="attn", heads=heads, total_heads=total_heads)
    return kvferry.Agent(layout, **settings)


def allocate(tokens: int, block_tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A shuffled block table, and each token's block and row."""
    table = torch.randperm(BLOCKS)
    positions = torch.arange(tokens)
    return table, table[positions // block_tokens], positions % block_tokens


def wait(agent: kvferry.Agent, ending: str) -> kvferry.Event:
    (event,) = agent.poll(timeout=None)
    if event.kind != ending:
        sys.exit(f"the request ended {event.kind}: {event.error}")
    return event


def offer(job: Job, settings: dict[str, Any], cache: torch.Tensor) -> list[kvferry.Agent]:
    layers, _, heads, tokens, dim = cache.shape
    table, blocks, rows = allocate(tokens, 16)
    agents = []
    for head in range(heads):
        pools = [job.new_pool(2, BLOCKS, 16, 1, dim) for _ in range(layers)]
        for layer, pool in enumerate(pools):
            pool[:, blocks, rows, 0] = cache[layer, :, head]
        label = (head + 1) % heads if job.mislabel else head
        agents.append(start_agent(pools, "kv block token head dim", range(label, label + 1), heads, settings))
    cards = [agent.card() for agent in agents]
    for agent in agents:
        agent.join(cards)
        agent.offer("prompt", {"attn": table}, tokens=tokens)
    return agents


@torch.no_grad()
def prefill(job: Job, prompt: list[int], router: Connection) -> None:
    model = load_model(job.model)
    cache = DynamicCache(config=model.config)
    first_token = next_token(model, prompt, cache)
    for settings in job.agents:
        router.recv()
        agents = offer(job, settings, stack(cache))
        router.send((agents[0].address, first_token, digest(cache)))
        for agent in agents:
            wait(agent, "released")
        for agent in agents:
            agent.close()


def receive(
    job: Job, settings: dict[str, Any], config: Any, source: str, tokens: int
) -> tuple[DynamicCache, dict[str, Any]]:
    heads = config.num_key_value_heads
    pools = [job.new_pool(BLOCKS, heads, 24, 2, config.head_dim) for _ in range(config.num_hidden_layers)]
    table, blocks, rows = allocate(tokens, 24)
    with start_agent(pools, "block head token kv dim", range(heads), heads, settings) as agent:
        agent.join([agent.card()])
        agent.receive("prompt", source, {"attn": table}, tokens=tokens)
        report = wait(agent, "received").report
    print(f"received {tokens} tokens, {report['bytes']} bytes, over {report['transport']} by the {report['path']} path")

    cache = DynamicCache(config=config)
    for layer, pool in enumerate(pools):
        keys, values = pool[blocks, :, rows].permute(2, 1, 0, 3)  # from (token, head, kv, dim)
        cache.update(keys[None], values[None], layer)
    return cache, report


@torch.no_grad()
def decode(model: Any, cache: DynamicCache, first_token: int) -> list[int]:
    generated = [first_token]
    while len(generated) < NEW_TOKENS and generated[-1] != model.config.eos_token_id:
        generated.append(next_token(model, generated[-1:], cache))
    return generated


def run(job: Job) -> Iterator[Transfer]:
    """Moves the cache once for each of the job's settings, and decodes from it each time."""
    print(f"{job.model or 'SmolLM2-135M with seeded random weights'}, computing on {DEVICE}")
    prompt, show = load_prompt(job.model)
    context = multiprocessing.get_context("spawn")
    router, far_end = context.Pipe()
    process = context.Process(target=prefill, args=(job, prompt, far_end), daemon=True)
    process.start()
    far_end.close()

    model = load_model(job.model)
    inputs = torch.tensor([prompt], device=DEVICE)
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=NEW_TOKENS, do_sample=False)
    expected = output[0, len(prompt) :].tolist()
    print(f"without disaggregation: {show(expected)}")

    for settings in job.agents:
        router.send("prefill")
        source, first_token, sent = router.recv()
        cache, report = receive(job, settings, model.config, source, len(prompt))
        differences = [] if digest(cache) == sent else ["the caches differ"]
        generated = decode(model, cache, first_token)
        if generated == expected:
            print(f"all {len(generated)} tokens are equal")
        else:
            differences.append(f"the tokens differ: {show(generated)}")
        yield Transfer(report, differences)
    process.join()
    if process.exitcode:
        sys.exit(f"the prefill exited with status {process.exitcode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="SmolLM2's name or folder")
    parser.add_argument("--agent", type=json.loads, default={"transport": "loopback"}, help="settings, as JSON")
    parser.add_argument("--mislabel", action="store_true", help="declare the wrong heads, to see the check fail")
    arguments = parser.parse_args()
    (transfer,) = run(Job(arguments.model, [arguments.agent], arguments.mislabel))
    if transfer.differences:
        sys.exit("; ".join(transfer.differences))


if __name__ == "__main__":
    main()
