"""Prefills a prompt in one process, moves its KV cache, and decodes in another. Needs torch and transformers 5.27.

The prefill holds the cache as three one-head ranks. The decode receives it as one rank with another axis order and
block size, and never sees the prompt. Exits non-zero unless its tokens equal those of an undivided run.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "The ferry Marigold leaves Port Ansel at seven, calls at Heron Island and Little Skerry, and carries forty "
    "sheep, a piano and the mail. Describe the ferry's trip and its cargo."
)
NEW_TOKENS = 32
BLOCKS = 32


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def start_agent(pools: torch.Tensor, axes: str, block_tokens: int, heads: range, total_heads: int) -> kvferry.Agent:
    layout = kvferry.Layout(model=MODEL)
    layout.paged_group("attn", block_tokens=block_tokens)
    for layer, pool in enumerate(pools):
        layout.tensor(f"layers.{layer}", pool, axes, group="attn", heads=heads, total_heads=total_heads)
    return kvferry.Agent(layout, transport="loopback")


def allocate(tokens: int, block_tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A shuffled block table, and each token's block and row."""
    table, positions = torch.randperm(BLOCKS), torch.arange(tokens)
    return table, table[positions // block_tokens], positions % block_tokens


def wait(agent: kvferry.Agent, ending: str) -> kvferry.Event:
    (event,) = agent.poll(timeout=None)
    if event.kind != ending:
        sys.exit(f"the request ended {event.kind}: {event.error}")
    return event


@torch.no_grad()
def prefill(prompt: list[int], mislabel: bool, router: Connection) -> None:
    output = load_model()(torch.tensor([prompt]))
    cache = torch.stack([torch.cat([layer.keys, layer.values]) for layer in output.cache.layers])
    layers, _, heads, tokens, dim = cache.shape

    agents, tables = [], []
    for head in range(heads):
        pools = torch.zeros(layers, 2, BLOCKS, 16, 1, dim)
        table, blocks, rows = allocate(tokens, 16)
        pools[:, :, blocks, rows, 0] = cache[:, :, head]
        label = (head + 1) % heads if mislabel else head
        agents.append(start_agent(pools, "kv block token head dim", 16, range(label, label + 1), heads))
        tables.append(table)

    cards = [agent.card() for agent in agents]
    for agent, table in zip(agents, tables, strict=True):
        agent.join(cards)
        agent.offer("prompt", {"attn": table}, tokens=tokens)
    router.send((agents[0].address, int(output.logits[0, -1].argmax())))
    for agent in agents:
        wait(agent, "released")


@torch.no_grad()
def decode(model, source: str, tokens: int, first_token: int) -> list[int]:
    heads = model.config.num_key_value_heads
    pools = torch.zeros(model.config.num_hidden_layers, BLOCKS, heads, 24, 2, model.config.head_dim)
    table, blocks, rows = allocate(tokens, 24)
    with start_agent(pools, "block head token kv dim", 24, range(heads), heads) as agent:
        agent.join([agent.card()])
        agent.receive("prompt", source, {"attn": table}, tokens=tokens)
        report = wait(agent, "received").report
    print(f"received {tokens} tokens, {report['bytes']} bytes, over {report['transport']} by the {report['path']} path")

    cache = DynamicCache(config=model.config)
    for layer, pool in enumerate(pools):
        keys, values = pool[blocks, :, rows].permute(2, 1, 0, 3)  # from (token, head, kv, dim)
        cache.update(keys[None], values[None], layer)
    generated = [first_token]
    while len(generated) < NEW_TOKENS and generated[-1] != model.config.eos_token_id:
        logits = model(torch.tensor([generated[-1:]]), cache=cache).logits
        generated.append(int(logits[0, -1].argmax()))
    return generated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mislabel", action="store_true", help="declare the wrong heads, to see the check fail")
    mislabel = parser.parse_args().mislabel

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load_model()
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    undivided = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()

    context = multiprocessing.get_context("spawn")
    from_prefill, to_decode = context.Pipe(duplex=False)
    process = context.Process(target=prefill, args=(prompt, mislabel, to_decode), daemon=True)
    process.start()
    to_decode.close()
    source, first_token = from_prefill.recv()
    divided = decode(model, source, len(prompt), first_token)
    process.join()

    print(f"undivided: {tokenizer.decode(undivided)!r}\ndivided:   {tokenizer.decode(divided)!r}")
    if process.exitcode:
        sys.exit(f"the prefill exited with status {process.exitcode}")
    if divided != undivided:
        sys.exit("the tokens differ")
    print(f"all {len(divided)} tokens are equal")


if __name__ == "__main__":
    main()
