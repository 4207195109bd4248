"""A benchmark: what the connector's calls add to an engine step in which no transfer starts or ends."""

import logging
import pickle
import statistics
import timeit
from types import SimpleNamespace

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.v1.outputs import KVConnectorOutput

import conftest  # noqa: F401
from weightless import models
from weightless.engine import Engine, kvferry_config, prompt

_SCHEDULED, _OUTPUT = SimpleNamespace(preempted_req_ids=None, num_scheduled_tokens={}), KVConnectorOutput()


class Nothing(KVConnectorBase_V1):
    """The least that a connector can be."""

    def _nothing(self, *args):
        pass

    get_num_new_matched_tokens = update_state_after_alloc = start_load_kv = _nothing
    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()


def step(scheduler, worker):
    """Every call of one step, and the orders' trip between processes."""
    scheduler.has_pending_push_work()
    orders = pickle.loads(pickle.dumps(scheduler.build_connector_meta(_SCHEDULED)))
    worker.handle_preemptions(orders)
    worker.bind_connector_metadata(orders)
    worker.finish_forward()
    worker.start_load_kv(None)
    worker.wait_for_save()
    worker.get_transfer_results(set())
    worker.get_block_ids_with_load_errors()
    worker.build_connector_worker_meta()
    worker.get_kv_connector_stats()
    worker.get_kv_connector_kv_cache_events()
    worker.clear_connector_metadata()
    scheduler.update_connector_output(_OUTPUT)
    scheduler.get_kv_connector_stats()
    scheduler.take_events()


def microseconds(*sides):
    return statistics.median(timeit.repeat(lambda: step(*sides), number=1000, repeat=21)) * 1000


def main():
    logging.disable(logging.WARNING)
    engine = Engine(models.LLAMA, kvferry_config("kv_both"))
    ours, nothing = (engine.scheduler.connector, engine.ranks[0].connector), Nothing(engine.config, None, None)
    times = {"a connector that does nothing": microseconds(nothing, nothing), "kvferry": microseconds(*ours)}
    for _ in range(32):
        engine.ticket(prompt(20))
    times["kvferry, with 32 offers waiting"] = microseconds(*ours)
    for name, time in times.items():
        print(f"{name:32} {time:5.1f} microseconds a step, {time / times['a connector that does nothing']:.1f} times")
    engine.close()


if __name__ == "__main__":
    main()
