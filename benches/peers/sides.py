"""One end of a link, in each library and in each ceiling. The initiator calls `move`, and the other end `serve`."""

import ctypes
import itertools
import socket
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

import kvferry
from workloads import Pool, Request, Slots

HOST = "127.0.0.1"
# `op` says whether the initiator reads or writes. The rest is each side's own.
Settings = dict[str, Any]


class Side(ABC):
    def __init__(self, pool: Pool, settings: Settings, initiates: bool) -> None:
        self.pool, self.workload, self.settings, self.initiates = pool, pool.workload, settings, initiates

    def hello(self) -> Any:
        return None

    def connect(self, hello: Any) -> None:
        self.peer = hello

    def serve(self, pipe: Connection) -> None:
        """Returns once the pipe is readable."""
        pipe.poll(None)

    @abstractmethod
    def move(self, ours: Slots, theirs: Slots) -> None: ...

    def has_received(self, requests: list[Request]) -> bool:
        return self.pool.holds(requests)


class Kvferry(Side):
    def hello(self) -> Any:
        layout = kvferry.Layout()
        layout.paged_group("attn", block_tokens=1)
        for number, region in enumerate(self.pool.words):
            layout.tensor(f"layers.{number}", region.view(np.uint8)[:, None], "block token dim", group="attn")
        self.agent, self.ids = kvferry.Agent(layout, **self.settings["agent"]), map(str, itertools.count())
        self.agent.join([self.agent.card()])
        return self.agent.address

    def serve(self, pipe: Connection) -> None:
        """Keeps a few offers ahead, as a prefill does."""
        requests, ended = self.workload.requests(), 4
        while not pipe.poll():
            for source, _ in itertools.islice(requests, ended):
                self.agent.offer(next(self.ids), {"attn": source}, self.workload.blocks)
            ended = len(self.agent.poll(timeout=0.05))

    def move(self, ours: Slots, theirs: Slots) -> None:
        self.agent.receive(next(self.ids), self.peer, {"attn": ours}, self.workload.blocks)
        (event,) = self.agent.poll(timeout=None)
        if event.kind != "received":
            raise RuntimeError(event.error)


class Nixl(Side):
    """With descriptors that are prepared once, as in vLLM's connector."""

    def hello(self) -> Any:
        from nixl import nixl_agent, nixl_agent_config

        stock, threads = self.settings.get("stock", False), self.settings.get("threads", 0) * self.initiates
        self.agent = nixl_agent(str(self.initiates), nixl_agent_config(enable_prog_thread=stock, backends=[]))
        errors = "peer" if stock else "none"
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": errors, "num_threads": str(threads)})
        self.agent.register_memory([(int(base), self.pool.region_bytes, 0, "") for base in self.pool.bases], "DRAM")
        self.firsts = np.arange(self.workload.regions)[:, None] * self.workload.slots
        return self.agent.get_agent_metadata(), self.pool.bases

    def connect(self, hello: Any) -> None:
        def prepare(name: str, bases: Slots) -> Any:
            piece, slots = self.workload.piece_bytes, self.workload.slots
            strided = np.array([(base, piece, 0, piece, slots) for base in bases], np.uint64)
            return self.agent.prep_xfer_dlist(name, strided, "DRAM")

        name = self.agent.add_remote_agent(hello[0])
        if self.initiates:
            self.ours, self.theirs = prepare("NIXL_INIT_AGENT", self.pool.bases), prepare(name, hello[1])

    def serve(self, pipe: Connection) -> None:
        # Without a progress thread, UCX answers only while the program polls.
        while not pipe.poll(None if self.settings.get("stock") else self.settings.get("nap", 0)):
            for _ in range(1 if "nap" in self.settings else 200):
                self.agent.get_new_notifs()

    def move(self, ours: Slots, theirs: Slots) -> None:
        here, there = ((self.firsts + slots).astype(np.int32).ravel() for slots in (ours, theirs))
        handle = self.agent.make_prepped_xfer(self.settings["op"].upper(), self.ours, here, self.theirs, there)
        state = self.agent.transfer(handle)
        while state == "PROC":
            if "threads" in self.settings:
                time.sleep(20e-6)
            state = self.agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"the transfer ended as {state}")
        handle.release()


class Mooncake(Side):
    BATCH = 1024

    def hello(self) -> Any:
        from mooncake.engine import TransferEngine

        self.engine, self.threads = TransferEngine(), ThreadPoolExecutor(self.settings["threads"])
        sizes = [self.pool.region_bytes] * self.workload.regions
        _succeeds(self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""))
        _succeeds(self.engine.batch_register_memory(self.pool.bases.tolist(), sizes))
        return f"{HOST}:{self.engine.get_rpc_port()}", self.pool.bases

    def move(self, ours: Slots, theirs: Slots) -> None:
        (peer, bases), piece = self.peer, self.workload.piece_bytes
        here, there = (
            (starts[:, None] + slots * piece).ravel().tolist()
            for starts, slots in [(self.pool.bases, ours), (bases, theirs)]
        )
        call = getattr(self.engine, f"batch_transfer_sync_{self.settings['op']}")

        def batch(first: int) -> int:
            part = slice(first, first + self.BATCH)
            return int(call(peer, here[part], there[part], [piece] * len(here[part])))

        firsts = range(0, len(here), self.BATCH)
        for code in self.threads.map(batch, firsts) if self.settings["threads"] > 1 else map(batch, firsts):
            _succeeds(code)


def _succeeds(code: int) -> None:
    if code:
        raise RuntimeError(f"Mooncake returned {code}")


class Ceiling(Side):
    """Moves as many bytes in one piece. It goes round the pool, so that no cache holds them."""

    def __init__(self, pool: Pool, settings: Settings, initiates: bool) -> None:
        super().__init__(pool, settings, initiates)
        self.starts = itertools.cycle(range(0, len(pool.memory), self.workload.nbytes))

    def has_received(self, requests: list[Request]) -> bool:
        return self.pool.starts_like_the_source(min(len(requests) * self.workload.nbytes, len(self.pool.memory)))


class Memcpy(Ceiling):
    def connect(self, hello: Any) -> None:
        if self.initiates:
            self.source, self.threads = Pool(self.workload, is_source=True, alloc=False), ThreadPoolExecutor()

    def move(self, ours: Slots, theirs: Slots) -> None:
        start, share = next(self.starts), self.workload.nbytes // self.settings["threads"]

        def copy(offset: int) -> None:
            ctypes.memmove(int(self.pool.bases[0]) + offset, int(self.source.bases[0]) + offset, share)

        others = self.threads.map(copy, range(start + share, start + self.workload.nbytes, share))
        copy(start)
        list(others)


class Stream(Ceiling):
    """One socket, and a receipt of one byte."""

    def hello(self) -> Any:
        self.listener = socket.create_server((HOST, 0))
        return self.listener.getsockname()

    def connect(self, hello: Any) -> None:
        self.socket = socket.create_connection(hello) if self.initiates else self.listener.accept()[0]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _next_bytes(self) -> memoryview:
        return self.pool.memory[next(self.starts) :][: self.workload.nbytes]

    def move(self, ours: Slots, theirs: Slots) -> None:
        self.socket.sendall(self._next_bytes())
        if not self.socket.recv(1):
            raise RuntimeError("the receiver hung up")

    def serve(self, pipe: Connection) -> None:
        while pipe not in wait([pipe, self.socket]):
            rest = self._next_bytes()
            while rest:
                rest = rest[self.socket.recv_into(rest, 0, socket.MSG_WAITALL) or len(rest) :]
            self.socket.sendall(b"k")


SIDES: dict[str, type[Side]] = {side.__name__: side for side in (Kvferry, Nixl, Mooncake, Memcpy, Stream)}
