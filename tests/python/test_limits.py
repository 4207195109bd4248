"""What is past a limit is refused before it is copied, and a process that is short of memory or forks survives."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kvferry
from ranks import blank, joined, numbered, transfer


def start(program, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize("table", [range(10**12), range(10**30), np.broadcast_to(np.int64(1), 10**12)], ids=type)
def test_a_table_past_the_limit_is_refused_without_being_copied(table):
    agent = joined(blank())
    for call in (lambda: agent.offer("r", {"g": table}, 4), lambda: agent.publish("r", 4, {"g": table})):
        with pytest.raises(kvferry.Error, match="the limit is 16777216") as refusal:
            call()
        assert refusal.value.code == "limit"


def test_a_forked_child_does_not_keep_its_parents_port_or_links():
    parent = start("""
        import os, sys, time
        from ranks import joined, numbered
        prefill = joined(numbered(), transport="tcp")
        prefill.offer("r", {"g": [0, 1]}, 8)
        print(prefill.address, flush=True)
        input()
        if child := os.fork():
            print(child, flush=True)
        time.sleep(60)
    """)
    address, decode = parent.stdout.readline().strip(), joined(blank(), transport="tcp", peer_timeout=3600)
    decode.receive("r", address, {"g": [0, 1]}, 8)
    assert decode.poll(timeout=30)[0].kind == "received"
    print(file=parent.stdin, flush=True)
    child = int(parent.stdout.readline())
    try:
        decode.receive("never offered", address, {"g": [0, 1]}, 8)
        parent.kill()
        parent.wait()
        assert decode.poll(timeout=30)[0].code in ("peer_lost", "unreachable")
        assert transfer(joined(numbered(), listen=address, transport="tcp"), decode).kind == "received"
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_link_that_finds_no_address_space_fails_and_its_process_lives():
    program = """
        import os, resource, sys
        from ranks import joined, numbered
        prefill = joined(numbered(), transport="tcp")
        prefill.offer("r", {"g": [0, 1]}, 8)
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[1]),) * 2)
        print(prefill.address, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    for spare in range(4000 << 10, 16001 << 10, 250 << 10):
        prefill, decode = start(program, spare), joined(blank(), transport="tcp")
        decode.receive("r", prefill.stdout.readline().strip(), {"g": [0, 1]}, 8, timeout=0.1)
        assert decode.poll(timeout=30)
        prefill.communicate("")
        assert prefill.returncode == 0, spare
