"""Runs 2 prefills and 3 decodes of different shapes, a process a rank, while it kills, stops and cuts them at random.

It fails on a wrong byte, a lost or second ending, a request that fails once the faults pause, a quarter of all
endings being no success, or growing usage.
"""

import argparse
import contextlib
import heapq
import itertools
import json
import multiprocessing
import os
import random
import select
import signal
import sys
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import rank
from rank import Shape

PREFILLS = [Shape(2, 16, "kv block token head dim"), Shape(1, 64, "block kv token head dim")]
DECODES = [
    Shape(1, 32, "block kv token head dim"),
    Shape(2, 8, "block head token kv dim"),
    Shape(4, 16, "block kv head token dim"),
]
PEER_TIMEOUT = 4
CHECKPOINTS = 4
# What may be added after the first checkpoint. A sender remembers its last 65,536 endings.
SLACK = {"MiB": 32, "threads": 4, "descriptors": 4, "shared mappings": 4}


class Engine:
    def __init__(self, shape, options):
        self.shape, self.options, self.addresses = shape, options, ["127.0.0.1:0"] * shape.ranks
        self.start()

    def start(self):
        spawn, self.pipes, self.processes = multiprocessing.get_context("spawn"), [], []
        settings = {"peer_timeout": PEER_TIMEOUT, "staging_bytes": "512KiB"} | self.options.agent
        for number, listen in enumerate(self.addresses):
            ours, theirs = spawn.Pipe()
            arguments = (theirs, self.shape, number, self.options.in_flight, settings, listen)
            self.processes.append(spawn.Process(target=rank.main, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        cards, self.addresses, self.identities = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        for pipe in self.pipes:
            pipe.send(cards)


class Router:
    def __init__(self, options):
        self.options, self.counts, self.endings, self.numbers = options, Counter(), Counter(), itertools.count()
        self.prefills, self.decodes = ([Engine(shape, options) for shape in shapes] for shapes in [PREFILLS, DECODES])
        self.engines = self.prefills + self.decodes
        # For each request, the pipes of the ranks that have yet to end it.
        self.waiting, self.agenda, self.tasks = {}, [], itertools.count()
        self.killed, self.stopped, self.must_succeed, self.outboxes = set(), set(), False, defaultdict(list)

    def later(self, delay, task):
        heapq.heappush(self.agenda, (time.monotonic() + delay, next(self.tasks), task))

    def send(self, pipe, *call):
        self.outboxes[pipe].append(call)

    def flush(self):
        """Never waits, since only this process can wake a rank that it has stopped."""
        for pipe in self.killed & self.outboxes.keys():
            del self.outboxes[pipe]
        for pipe in select.select([], self.outboxes, [], 0)[1]:
            with contextlib.suppress(ConnectionError):
                pipe.send(self.outboxes.pop(pipe))

    def begin(self, prefill, decode, delay):
        number, tokens = next(self.numbers), random.randint(1, rank.MOST_TOKENS)
        source, first = random.choice(prefill.addresses + prefill.identities), random.choice([0, 0, tokens // 2])
        calls = [("offer", number, tokens), ("receive", number, source, range(first, tokens))]
        self.waiting[number] = set(prefill.pipes + decode.pipes) - self.killed
        self.counts["requests"] += 1
        # One side calls first. The other's call starts the transfer, which a cancel races with.
        for engine, call, at in zip([prefill, decode], calls, random.sample([0, delay], 2), strict=True):
            for pipe in engine.pipes:
                self.later(at, lambda pipe=pipe, call=call: self.send(pipe, *call))
                if not self.must_succeed and random.random() < 0.01:
                    cancel = ("cancel", number, engine is prefill)
                    self.later(delay + random.random() / 200, lambda pipe=pipe, call=cancel: self.send(pipe, *call))
        self.forget(number, None)

    def forget(self, number, pipe):
        self.waiting[number].discard(pipe)
        if not self.waiting[number]:
            del self.waiting[number]

    def pump(self):
        while self.agenda and self.agenda[0][0] <= time.monotonic():
            heapq.heappop(self.agenda)[2]()
        self.flush()
        for pipe in wait([pipe for engine in self.engines for pipe in engine.pipes if pipe not in self.killed], 0.005):
            for number, ending, error in self.hear(pipe):
                assert not self.must_succeed or ending in ("received", "released"), f"{ending} with no fault: {error}"
                self.endings[ending] += 1
                self.forget(number, pipe)

    def hear(self, pipe):
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            (process,) = (engine.processes[engine.pipes.index(pipe)] for engine in self.engines if pipe in engine.pipes)
            process.join()
            sys.exit(f"a rank has died by itself, with status {process.exitcode}")

    def kill(self, engine, number):
        engine.processes[number].kill()
        engine.processes[number].join()
        self.killed.add(engine.pipes[number])
        for request in list(self.waiting):
            self.forget(request, engine.pipes[number])

    def restart(self, engine):
        for number in range(engine.shape.ranks):
            self.kill(engine, number)
        for pipe in engine.pipes:
            pipe.close()
        engine.start()

    def strike(self):
        engine, fault = random.choice(self.engines), random.choice(["kills", "stops", "cuts", "dead rails"])
        number = random.randrange(engine.shape.ranks)
        process, pipe = engine.processes[number], engine.pipes[number]
        if self.killed.intersection(engine.pipes) or process in self.stopped:
            return
        # The first prefill and the first decode live through the run, so that a leak adds up.
        if fault == "kills" and engine not in (self.prefills[0], self.decodes[0]):
            self.kill(engine, number)
            self.later(random.random(), lambda: self.restart(engine))
        elif fault == "stops":
            os.kill(process.pid, signal.SIGSTOP)
            self.stopped.add(process)
            self.later(random.random() ** 3 * 1.5 * PEER_TIMEOUT, lambda: self.resume(process))
        elif fault == "cuts":
            self.send(pipe, "cut")
        elif fault == "dead rails" and self.options.agent.get("transport") == "efa" and "EFA_SIM_DIR" in os.environ:
            down = Path(os.environ["EFA_SIM_DIR"], f"down.0.{random.randrange(2)}")
            down.touch()
            self.later(random.random(), lambda: down.unlink(missing_ok=True))
        else:
            return
        self.counts[fault] += 1

    def resume(self, process):
        self.stopped.remove(process)
        if process.is_alive():
            os.kill(process.pid, signal.SIGCONT)

    def storm(self, seconds):
        end, strike_at = time.monotonic() + seconds, 0
        while (now := time.monotonic()) < end:
            while len(self.waiting) < self.options.in_flight:
                delay = random.random() * 2 * self.options.delay
                self.begin(random.choice(self.prefills), random.choice(self.decodes), delay)
            if strike_at <= now:
                self.strike()
                strike_at = now + random.expovariate(1 / self.options.fault_every)
            self.pump()

    def drain(self):
        while self.waiting or self.agenda or self.outboxes:
            self.pump()

    def checkpoint(self):
        """Has every prefill serve every decode, and returns what the ranks that are never killed use."""
        self.later(PEER_TIMEOUT + 1, lambda: None)
        self.drain()
        self.must_succeed = True
        for prefill, decode in itertools.product(self.prefills, self.decodes):
            self.begin(prefill, decode, 0)
        self.later(1, lambda: None)
        self.drain()
        self.must_succeed = False
        usage = {}
        for pipe in (pipe for engine in self.engines for pipe in engine.pipes):
            pipe.send([["measure"]])
            usage[pipe] = self.hear(pipe)
        return [usage[pipe] for pipe in self.prefills[0].pipes + self.decodes[0].pipes]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--agent", type=json.loads, default={}, help='settings, and "alloc": true for kvferry.alloc')
    parser.add_argument("--minutes", type=float, default=30, help="of faults, apart from the checkpoints")
    parser.add_argument("--in-flight", type=int, default=512, help="live requests")
    parser.add_argument("--delay", type=float, default=2, help="the mean seconds between the two sides' calls")
    parser.add_argument("--fault-every", type=float, default=3, help="the mean seconds between faults")
    options = parser.parse_args()
    router, usages = Router(options), []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [process.kill() for engine in router.engines for process in engine.processes])
        for _ in range(CHECKPOINTS):
            router.storm(options.minutes * 60 / CHECKPOINTS)
            usages.append(router.checkpoint())
            print(dict(router.counts), dict(router.endings), usages[-1], sep="\n    ", flush=True)
    for first, last in zip(usages[0], usages[-1], strict=True):
        assert all(last[what] <= first[what] + slack for what, slack in SLACK.items()), f"{first} has grown to {last}"
    succeeded = router.endings["received"] + router.endings["released"]
    assert succeeded > router.endings.total() * 0.75, "the faults do not explain so many failures"
    print("passed")


if __name__ == "__main__":
    main()
