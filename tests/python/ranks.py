"""One-rank deployments in this process."""

import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np

import kvferry

AXES = "block token dim"
COMMAND = Path(sysconfig.get_path("scripts"), "kvferry")
SHAPE = (8, 4, 6)
WAIT = 30


def numbered(shape=SHAPE) -> np.ndarray:
    """A pool whose elements all differ, and none is 0."""
    return np.arange(1, 1 + np.prod(shape), dtype=np.int16).reshape(shape).copy()


def blank(shape=SHAPE) -> np.ndarray:
    return np.zeros(shape, np.int16)


def layout_of(*pools, **options) -> kvferry.Layout:
    """Tensors t0, t1, ... in the group g."""
    layout = kvferry.Layout()
    layout.paged_group("g", block_tokens=4)
    for index, pool in enumerate(pools):
        layout.tensor(f"t{index}", pool, AXES, group="g", **options)
    return layout


def joined(cache, **settings) -> kvferry.Agent:
    layout = cache if isinstance(cache, kvferry.Layout) else layout_of(cache)
    agent = kvferry.Agent(layout, **{"transport": "loopback"} | settings)
    agent.join([agent.card()])
    return agent


def ending(agent: kvferry.Agent) -> kvferry.Event:
    (event,) = agent.poll(timeout=WAIT)
    return event


def transfer(sender, receiver, offered=(0, 1), wanted=(0, 1), tokens=8, **options) -> kvferry.Event:
    sender.offer("r", {"g": offered}, tokens)
    receiver.receive("r", sender.address, {"g": wanted}, tokens, **options)
    return ending(receiver)


def run_python(program: str) -> subprocess.CompletedProcess:
    """Runs a program in a new interpreter, which can import this module."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=2 * WAIT)
