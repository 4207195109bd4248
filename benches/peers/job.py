"""Times one side's settings on one workload, between two processes. `compare.py` runs it in a network namespace."""

import json
import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sides import SIDES, Settings, Side
from workloads import WORKLOADS, Pool, Request

FEWEST_REQUESTS = 3


class Job(NamedTuple):
    side: str
    settings: Settings
    workload: str
    seconds: float


class Timing(NamedTuple):
    """Seconds a request. The CPU's are those of both processes."""

    median: float
    p99: float
    cpu: float


def meet(job: Job, pipe: Connection, initiates: bool) -> Side:
    is_source = initiates == (job.settings["op"] == "write")
    pool = Pool(WORKLOADS[job.workload], is_source, alloc=job.settings.get("alloc", False))
    side = SIDES[job.side](pool, job.settings, initiates)
    pipe.send(side.hello())
    side.connect(pipe.recv())
    pipe.send("ready")
    pipe.recv()
    return side


def serve(job: Job, pipe: Connection) -> None:
    side = meet(job, pipe, initiates=False)
    side.serve(pipe)
    requests = pipe.recv()
    pipe.send(job.settings["op"] == "write" and side.has_received(requests))
    pipe.poll(None)


def cpu_seconds(processes: list[int]) -> float:
    # Linux derives the id of a process's CPU clock from its own.
    return sum(time.clock_gettime((~process << 3) | 2) for process in processes)


def measure(job: Job) -> Timing:
    pipe, far = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=serve, args=(job, far))
    other.start()
    far.close()
    side, writes = meet(job, pipe, initiates=True), job.settings["op"] == "write"
    planned, processes = side.workload.requests(), [os.getpid(), other.pid or 0]
    requests: list[Request] = []

    def move() -> float:
        requests.append(next(planned))
        ours, theirs = requests[-1] if writes else reversed(requests[-1])
        start = time.perf_counter()
        side.move(ours, theirs)
        return time.perf_counter() - start

    def move_for(seconds: float, fewest: int) -> list[float]:
        deadline, times = time.monotonic() + seconds, list[float]()
        while len(times) < fewest or time.monotonic() < deadline:
            times.append(move())
        return times

    move_for(job.seconds / 4, 1)
    before = cpu_seconds(processes)
    times = move_for(job.seconds, FEWEST_REQUESTS)
    cpu = cpu_seconds(processes) - before
    pipe.send(requests)
    if not (pipe.recv() if writes else side.has_received(requests)):
        raise RuntimeError("the destination holds wrong bytes")
    return Timing(float(np.median(times)), float(np.percentile(times, 99)), cpu / len(times))


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Mooncake listens on every interface, so this needs a network namespace of its own; use compare.py")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # For this namespace only. A host's default may be BBR, whose pacing makes a stream on loopback erratic.
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        outcome: object = measure(Job(*json.loads(sys.argv[1])))
    except Exception as error:
        outcome = repr(error)
    Path(sys.argv[2]).write_text(json.dumps(outcome))
    # The libraries' own exits may hang, and are not measured.
    os._exit(0)
