"""A TP2 decode of this interpreter's kvferry, against a TP3 prefill of another's. Usage: meet.py OTHER_PYTHON"""

import itertools
import os
import subprocess
import sys

import numpy as np

import kvferry

CACHE = np.arange(1, 1 + 2 * 96 * 6 * 512, dtype=np.int32).reshape(2, 96, 6, 512)
MODES_AND_PATHS = list(itertools.product(["read", "write"], ["direct", "packed"]))
# Under tests/fabrics.sh, the simulated adapters are used too.
TRANSPORTS = ["loopback", "tcp", *(["efa", "roce"] if "KVFERRY_TEST_FABRICS" in os.environ else [])]
# The kernel has no routes to those, and the first release left UCX to look for some.
os.environ["UCX_IB_ROCE_REACHABILITY_MODE"] = "all"


def ways(transport):
    return [("read", "mapped"), ("read", "packed"), ("write", "packed")] if transport == "loopback" else MODES_AND_PATHS


def deployment(tp, block_tokens, **settings):
    """The agents, and for each its pool and what that holds when it has the cache."""
    agents, pools = [], []
    for rank, share in enumerate(np.split(CACHE, tp, axis=2)):
        pool = np.frombuffer(kvferry.alloc(share.nbytes), np.int32).reshape(2, -1, block_tokens, 6 // tp, 512)
        heads = {"heads": range(rank * 6 // tp, (rank + 1) * 6 // tp), "total_heads": 6}
        layout = kvferry.Layout()
        layout.paged_group("attn", block_tokens)
        layout.tensor("layers.0", pool, "kv block token head dim", group="attn", **heads)
        agents.append(kvferry.Agent(layout, secret="a sample, and no real secret", staging_bytes="64KiB", **settings))
        pools.append((pool, share.reshape(pool.shape)))
    for agent in agents:
        agent.join([agent.card() for agent in agents])
    return agents, pools


def prefill(transport):
    agents, pools = deployment(3, 16, transport=transport)
    for pool, full in pools:
        pool[:] = full
    for request in map(str, ways(transport)):
        for agent in agents:
            agent.offer(request, {"attn": range(6)}, 96, ready=40, tag=b"tag")
        print(agents[0].identity, flush=True)
        input()
        for agent in agents:
            agent.publish(request, 96)
        assert [agent.poll(30)[0].kind for agent in agents] == ["released"] * 3


def decode(python, transport):
    command = [python, __file__, transport]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        for way in ways(transport):
            agents, pools = deployment(2, 32, transport=transport, mode=way[0], path=way[1])
            source = other.stdout.readline()
            for agent in agents:
                agent.receive(str(way), source, {"attn": range(3)}, 96, tag=b"tag")
            print(file=other.stdin, flush=True)
            events = [agent.poll(30)[0] for agent in agents]
            assert [event.kind for event in events] == ["received"] * 2, events
            assert all(np.array_equal(*pair) for pair in pools), way
            print(transport, *way, "verified")
    assert other.returncode == 0


if __name__ == "__main__":
    if sys.argv[1] in TRANSPORTS:
        prefill(sys.argv[1])
    else:
        for transport in TRANSPORTS:
            decode(sys.argv[1], transport)
