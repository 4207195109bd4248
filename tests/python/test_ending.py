"""A process may end its agents, or itself, in the middle of transfers. Nothing hangs, crashes or is left behind."""

import json
import os
import signal

import pytest

from ranks import run_python

WAYS = json.loads(os.environ.get("KVFERRY_TEST_AGENTS", "[]")) or [
    {"transport": "loopback", "alloc": True},
    {"transport": "loopback", "mode": "write"},
    {"transport": "tcp"},
]

# The requests can move 8 GiB and then wait for a publish, and `busy` returns as soon as the first bytes are there.
PRELUDE = """
import gc, os, signal, sys, threading, time
from ranks import *

REQUESTS, SHAPE = 512, (64, 4, 65536)

def busy():
    settings = dict(way)
    memory = kvferry.alloc if settings.pop("alloc", False) else bytearray
    theirs, ours = (np.frombuffer(memory(32 << 20), np.int16).reshape(SHAPE) for _ in range(2))
    theirs[...] = 1
    sender, receiver = joined(theirs, **settings), joined(ours, **settings)
    for request in range(REQUESTS):
        receiver.receive(str(request), sender.address, {"g": range(64)}, 256)
    for request in range(REQUESTS):
        sender.offer(str(request), {"g": range(64)}, 256, ready=128)
    while not ours[0, 0, 0]:
        time.sleep(0.001)
    return sender, receiver

def usage():
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:kvferry" in line for line in maps)
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), shared

def assert_returns_to(before):
    deadline = time.monotonic() + WAIT
    while any(now > then for now, then in zip(usage(), before)):
        assert time.monotonic() < deadline, (before, usage())
        time.sleep(0.01)

# A library may keep a thread or a descriptor from its first use on.
joined(blank(), **{name: value for name, value in way.items() if name != "alloc"}).close()
"""

ENDINGS = {
    "close": (
        """
before = usage()
for first in (0, 1):
    agents = busy()
    agents[first].close()
    agents[1 - first].close()
    assert [len(agent.poll()) for agent in agents] == [REQUESTS] * 2
del agents
assert_returns_to(before)
""",
        0,
    ),
    "collection": (
        """
before, cycle = usage(), list(busy())
cycle.append(cycle)
del cycle
gc.collect()
assert_returns_to(before)
""",
        0,
    ),
    "exit": ("agents = busy()", 0),
    "ctrl-c": (
        """
signal.signal(signal.SIGINT, signal.default_int_handler)
sender, receiver = busy()
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
receiver.poll(timeout=None)
""",
        -signal.SIGINT,
    ),
    "fork": (
        """
sender, receiver = busy()
for _ in range(5):
    if os.fork() == 0:
        sys.exit()
    assert os.wait()[1] == 0
for request in range(1, REQUESTS):
    sender.cancel(str(request))
sender.publish("0", 256)
endings = {}
while len(endings) < REQUESTS:
    endings |= {event.request: event.kind for event in receiver.poll(timeout=None)}
assert endings["0"] == "received"
""",
        0,
    ),
    "kill": ("agents = busy(); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
}


@pytest.mark.parametrize("way", WAYS, ids=lambda way: " ".join(map(str, way.values())))
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ending_in_the_middle_of_transfers_is_clean(ending, way, tmp_path, monkeypatch):
    if (way["transport"], way.get("provider")) == ("roce", "tcp"):
        pytest.skip("UCX's tcp aborts if a peer goes while it emulates an operation")
    program, status = ENDINGS[ending]
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = run_python(f"way = {way!r}\n{PRELUDE}{program}")
    assert result.returncode == status, result.stderr
    assert "KeyboardInterrupt" in result.stderr if ending == "ctrl-c" else not result.stderr
    assert not [*tmp_path.iterdir(), *(name for name in os.listdir("/dev/shm") if "kvferry" in name)]


def test_an_interrupt_in_poll_loses_no_event():
    result = run_python("""
import signal
from ranks import *

def interrupt(number, frame):
    if frame.f_back:
        raise KeyboardInterrupt

agent, requests, events, interrupts = joined(blank()), [str(number) for number in range(5000)], [], 0
for request in requests:
    agent.offer(request, {"g": [0]}, 1)
agent.close()
signal.signal(signal.SIGALRM, interrupt)
while interrupts < 20 and not events:
    signal.setitimer(signal.ITIMER_REAL, 0.0002)
    try:
        events += agent.poll()
    except KeyboardInterrupt:
        interrupts += 1
signal.setitimer(signal.ITIMER_REAL, 0)
assert interrupts and sorted(event.request for event in events + agent.poll()) == sorted(requests)
""")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("way", WAYS, ids=lambda way: " ".join(map(str, way.values())))
def test_a_forked_child_makes_agents_that_work_or_is_told_why_not(way):
    program = """
def forked():
    if os.fork() == 0:
        try:
            agents = busy()
            print("works", flush=True)
        except kvferry.Error as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

forked()
parents = joined(blank(), **{name: value for name, value in way.items() if name != "alloc"})
forked()
"""
    result = run_python(f"way = {way!r}\n{PRELUDE}{program}")
    with_none_open, with_one_open = result.stdout.splitlines()
    assert with_none_open == "works"
    assert ("UCX does not survive a fork" if way["transport"] == "roce" else "works") in with_one_open
