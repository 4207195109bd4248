"""Memory, threads and the interpreter: nothing is freed early, kept for ever, or left hanging."""

import logging
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import kvferry
from ranks import SHAPE, WAIT, blank, joined, layout_of, numbered, run_python, transfer


def is_shared_memory(address: int) -> bool:
    maps = Path("/proc/self/maps").read_text().splitlines()
    return any(line.startswith(f"{address:x}-") and "kvferry" in line for line in maps)


def test_alloc_gives_exactly_the_bytes_and_frees_them_with_their_last_user():
    memory = kvferry.alloc(1001)
    array, tensor = np.frombuffer(memory, np.uint8), torch.frombuffer(memory, dtype=torch.uint8)
    address = tensor.data_ptr()
    assert (len(memory), array.size, array.any()) == (1001, 1001, False)
    array[-1] = 7
    del memory, array
    assert is_shared_memory(address)
    assert tensor[-1] == 7
    del tensor
    assert not is_shared_memory(address)


@pytest.mark.parametrize("nbytes", [0, -1, 1.5, 2**62, 2**64 + 8])
def test_alloc_refuses_an_impossible_size(nbytes):
    with pytest.raises(kvferry.Error, match=str(nbytes)):
        kvferry.alloc(nbytes)


def test_an_agent_keeps_its_arrays_until_it_closes():
    pool = numbered()
    agent, alive = joined(pool), weakref.ref(pool)
    del pool
    assert alive() is not None
    agent.close()
    assert alive() is None


def test_an_agent_keeps_a_storage_that_its_tensor_lets_go_of():
    pool = numbered()
    tensor, alive = torch.from_numpy(pool), weakref.ref(pool)
    with joined(tensor):
        del pool
        tensor.data = torch.zeros(SHAPE, dtype=tensor.dtype)
        assert alive() is not None


def test_a_collected_agent_frees_its_port():
    address = joined(blank()).address
    assert joined(blank(), listen=address).address == address


def test_close_ends_every_request_and_later_calls_are_refused():
    agent = joined(numbered())
    agent.offer("r", {"g": [0]}, 4)
    agent.close()
    assert [(event.request, event.kind) for event in agent.poll(timeout=None)] == [("r", "cancelled")]
    for call in (
        lambda: agent.join([agent.card()]),
        lambda: agent.offer("s", {"g": [0]}, 4),
        lambda: agent.publish("r", 4),
        lambda: agent.receive("s", agent.address, {"g": [0]}, 4),
        lambda: agent.hold("s", agent.address),
        lambda: agent.release("s", agent.address),
    ):
        with pytest.raises(kvferry.Error) as refusal:
            call()
        assert refusal.value.code == "closed"
    agent.cancel("r")
    agent.close()
    assert agent.poll(timeout=None) == []
    assert not agent.stats()["healthy"]


def test_each_offer_that_races_with_close_is_refused_or_ends_once():
    agent, started = joined(numbered()), threading.Event()

    def offer_until_closed(thread: int) -> list[str]:
        accepted = []
        try:
            while True:
                agent.offer(request := f"{thread}/{len(accepted)}", {"g": [0]}, 4)
                accepted.append(request)
                started.set()
        except kvferry.Error:
            return accepted

    with ThreadPoolExecutor() as threads:
        offers = threads.map(offer_until_closed, range(3))
        assert started.wait(WAIT)
        list(threads.map(lambda _: agent.close(), range(2)))
        accepted = [request for requests in offers for request in requests]
    assert sorted(event.request for event in agent.poll()) == sorted(accepted)


@pytest.mark.parametrize(("wake", "kinds"), [("agent.cancel('r')", "['cancelled']"), ("idle.close()", "[]")])
def test_an_endless_poll_lets_other_threads_run_and_wake_it(wake, kinds):
    result = run_python(f"""
        import threading
        from ranks import *
        agent, idle = joined(blank()), joined(blank())
        agent.offer("r", {{"g": [0]}}, 4)
        threading.Timer(0.3, lambda: {wake}).start()
        print([event.kind for event in {wake.partition(".")[0]}.poll(timeout=None)])
    """)
    assert result.stdout.strip() == kinds, result.stderr


def test_ctrl_c_interrupts_poll():
    result = run_python("""
        import os, signal, threading
        from ranks import *
        signal.signal(signal.SIGINT, signal.default_int_handler)
        agent = joined(blank())
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        agent.poll(timeout=None)
    """)
    assert result.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in result.stderr


def test_exit_closes_agents_with_live_requests_a_polling_thread_and_a_log():
    result = run_python("""
        import atexit, threading, time
        atexit.register(lambda: print(sender.stats()["healthy"], receiver.stats()["healthy"]))
        from ranks import *
        kvferry.set_log(lambda level, message: time.sleep(0.01), level=0)
        sender, receiver = joined(numbered()), joined(blank())
        transfer(sender, receiver)
        receiver.receive("late", sender.address, {"g": [0]}, 4)
        threading.Thread(target=receiver.poll, args=(None,), daemon=True).start()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "False False\n", "")


def test_a_forked_child_is_refused_and_exits_without_harming_its_parent():
    result = run_python("""
        import os, sys
        from ranks import *
        kvferry.set_log(lambda level, message: None)
        sender, receiver = joined(numbered()), joined(blank())
        if os.fork() == 0:
            try:
                sender.offer("r", {"g": [0]}, 4)
            except kvferry.Error as error:
                print(error.code)
            sys.exit()
        print(os.wait()[1], transfer(sender, receiver).kind)
    """)
    assert result.stdout == "closed\n0 received\n", result.stderr


def test_the_log_reaches_a_logger_until_it_is_taken_away(caplog):
    caplog.set_level(logging.DEBUG)
    kvferry.set_log(logging.getLogger("kvferry").log, logging.INFO)
    transfer(joined(numbered()), joined(blank()))
    kvferry.set_log(None)
    assert min(record.levelno for record in caplog.records) == logging.INFO
    caplog.clear()
    transfer(joined(numbered()), joined(blank()))
    assert caplog.records == []


def test_a_stuck_log_holds_up_neither_a_transfer_nor_close():
    result = run_python("""
        import threading
        from ranks import *
        entered, free = threading.Event(), threading.Event()
        kvferry.set_log(lambda level, message: (entered.set(), free.wait()), level=0)
        with joined(numbered()) as sender, joined(blank()) as receiver:
            print(transfer(sender, receiver).kind, entered.wait(WAIT))
        # This waits in the library for a callback that needs the GIL.
        threading.Timer(0.2, free.set).start()
        kvferry.set_log(None)
    """)
    assert (result.returncode, result.stdout) == (0, "received True\n"), result.stderr


def test_declarations_after_an_agent_is_made_do_not_reach_it():
    layout = layout_of(blank())
    receiver = joined(layout)
    layout.tensor("later", blank(), "block token dim", group="g")
    assert transfer(joined(numbered()), receiver).kind == "received"
