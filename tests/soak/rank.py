"""One rank in a process of its own. It makes the calls that the router asks for, and checks every byte."""

import contextlib
import os
import random
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

import numpy as np

import kvferry

MOST_TOKENS, HEADS, DIM = 64, 4, 32
TIMEOUT = 20
# An offer may be extended by a receive, and either side may be stopped for a while.
LOST_AFTER = 3 * TIMEOUT
FREE = 0x7EEEEEEE
ORDER = ["block", "token", "kv", "head", "dim"]
# The last tensor is a latent, which every rank holds whole.
TENSORS = {"layers.0": (2, HEADS), "layers.1": (2, HEADS), "layers.2": (1, 1)}


@dataclass
class Shape:
    ranks: int
    block: int
    axes: str


class Pool:
    """Blocks that no request owns hold FREE, so that a stray write shows."""

    def __init__(self, shape, rank, requests, alloc):
        self.block, blocks = shape.block, requests * -(-MOST_TOKENS // shape.block)
        self.free, self.layout, self.tensors = random.sample(range(blocks), blocks), kvferry.Layout(), []
        self.layout.paged_group("attn", block_tokens=shape.block)
        axes, values = shape.axes.split(), np.random.default_rng(0)
        for name, (kv, total) in TENSORS.items():
            first = rank * total // shape.ranks
            heads = range(first, max(first + 1, (rank + 1) * total // shape.ranks))
            sizes = dict(zip(ORDER, [blocks, shape.block, kv, len(heads), DIM], strict=True))
            count = np.prod(list(sizes.values()))
            cache = np.frombuffer(kvferry.alloc(4 * int(count)), np.int32) if alloc else np.empty(count, np.int32)
            cache = cache.reshape([sizes[axis] for axis in axes]).transpose([axes.index(axis) for axis in ORDER])
            cache[...] = FREE
            described = (cache, " ".join(ORDER)) if kv == 2 else (cache[:, :, 0], "block token head dim")
            self.layout.tensor(name, *described, group="attn", heads=heads, total_heads=total)
            base = values.integers(0, 1 << 31, (MOST_TOKENS, kv, total, DIM), np.int32)
            self.tensors.append((cache, base[:, :, heads.start : heads.stop]))

    def take(self, tokens):
        table = [self.free.pop() for _ in range(-(-tokens // self.block))]
        assert all((cache[table] == FREE).all() for cache, _ in self.tensors), "a free block was written"
        return table

    def give_back(self, table):
        for cache, _ in self.tensors:
            cache[table] = FREE
        self.free += table

    def contents(self, number, table, tokens):
        """Each tensor, with what the request's blocks must hold."""
        for cache, base in self.tensors:
            rows = np.full((len(table) * self.block, *base.shape[1:]), FREE, np.int32)
            rows[tokens.start : tokens.stop] = base[tokens.start : tokens.stop] ^ (number * 2654435761 % (1 << 31))
            yield cache, rows.reshape(len(table), self.block, *base.shape[1:])

    def check_all_free(self):
        assert all((cache == FREE).all() for cache, _ in self.tensors), "a free block was written"


class Rank:
    def __init__(self, router, shape, rank, requests, settings, listen):
        self.router, self.live = router, {}
        self.pool = Pool(shape, rank, requests, settings.pop("alloc", False))
        try:
            self.agent = kvferry.Agent(self.pool.layout, listen=listen, **settings)
        except kvferry.Error:  # Another connection may have taken the old port.
            self.agent = kvferry.Agent(self.pool.layout, **settings)
        router.send((self.agent.card(), self.agent.address, self.agent.identity))
        self.agent.join(router.recv())

    def serve(self):
        while True:
            wait([self.router, self.agent.fileno()], timeout=1)
            while self.router.poll():
                for call, *arguments in self.router.recv():
                    getattr(self, call)(*arguments)
            if endings := [self.end(event) for event in self.agent.poll()]:
                self.router.send(endings)
            number, (_, _, started) = next(iter(self.live.items()), (None, (0, 0, time.monotonic())))
            assert time.monotonic() < started + LOST_AFTER, f"request {number} has no ending"

    def offer(self, number, tokens):
        table = self.pool.take(tokens)
        for cache, contents in self.pool.contents(number, table, range(tokens)):
            cache[table] = contents
        self.live[number] = (table, range(tokens), time.monotonic())
        self.agent.offer(str(number), {"attn": table}, tokens, timeout=TIMEOUT)

    def receive(self, number, source, tokens):
        table = self.pool.take(tokens.stop)
        self.live[number] = (table, tokens, time.monotonic())
        self.agent.receive(str(number), source, {"attn": table}, tokens, timeout=TIMEOUT)

    def cancel(self, number, is_offer):
        self.agent.cancel(str(number))
        if is_offer and number in self.live:
            table, _, started = self.live[number]
            self.pool.give_back(table)
            self.live[number] = ([], range(0), started)

    def end(self, event):
        number = int(event.request)
        assert number in self.live, f"request {number} has a second ending"
        table, tokens, _ = self.live.pop(number)
        if event.kind in ("received", "released", "expired"):
            for cache, contents in self.pool.contents(number, table, tokens):
                assert np.array_equal(cache[table], contents), f"request {number} has a wrong byte"
        self.pool.give_back(table)
        return number, event.code or event.kind, event.error

    def cut(self):
        """Shuts one of the agent's connections down."""
        for descriptor in random.sample(found := os.listdir("/proc/self/fd"), len(found)):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket"):
                    with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                        if connection.family == socket.AF_INET and connection.getpeername():
                            return connection.shutdown(socket.SHUT_RDWR)

    def measure(self):
        self.pool.check_all_free()
        with open("/proc/self/status") as file:
            status = dict(line.split(":", 1) for line in file)
        # Peers' pools that it has mapped are not its memory.
        usage = {"MiB": int(status["RssAnon"].split()[0]) >> 10, "threads": int(status["Threads"])}
        with open("/proc/self/maps") as file:
            usage["shared mappings"] = sum("memfd:" in line for line in file)
        self.router.send(usage | {"descriptors": len(os.listdir("/proc/self/fd"))})


def main(*arguments):
    with contextlib.suppress(EOFError, ConnectionError):
        Rank(*arguments).serve()
