"""Carries what each worker's agent reports to vLLM's log and its Prometheus page."""

from __future__ import annotations

import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from .. import Agent, Event

# How often the rails of an agent with no other news are looked at.
_LOOK_SECONDS = 1.0
_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class Stats(KVConnectorStats):
    """`data` has a list of `endings`, and the latest state of some `ranks`."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {"endings": [], "ranks": {}}

    def is_empty(self) -> bool:
        return not (self.data["endings"] or self.data["ranks"])

    def aggregate(self, other: Stats) -> Stats:
        self.data["endings"] += other.data["endings"]
        self.data["ranks"].update(other.data["ranks"])
        return self

    def reduce(self) -> dict[str, int | float]:
        endings = self.data["endings"]
        return {
            "transfers": len(endings),
            "failed": sum(ending["kind"] == "failed" for ending in endings),
            "expired": sum(ending["kind"] == "expired" for ending in endings),
            "MiB": round(sum(ending.get("bytes", 0) for ending in endings) / 2**20, 1),
        }


class Recorder:
    """Collects one worker's news. A step without any costs one look at the clock."""

    def __init__(self, rank: int) -> None:
        self._rank, self._next_look = str(rank), 0.0
        self._endings: list[dict[str, Any]] = []
        self._state: dict[str, Any] = {}

    def touch(self) -> None:
        self._next_look = 0.0

    def ended(self, side: str, event: Event) -> None:
        moved = {name: event.report[name] for name in ("bytes", "operations", "seconds", "queued_seconds")}
        self._endings.append({"side": side, "kind": event.kind, "cause": event.code, **moved})

    def refused(self, side: str, cause: str) -> None:
        self._endings.append({"side": side, "kind": "failed", "cause": cause})

    def take(self, agent: Agent) -> Stats | None:
        if not self._endings and time.monotonic() < self._next_look:
            return None
        self._next_look, stats = time.monotonic() + _LOOK_SECONDS, agent.stats()
        state = {
            "blocks": {"offer": stats["offers"]["blocks"], "receive": stats["receives"]["blocks"]},
            "rails": stats["rails"],
        }
        if not self._endings and state == self._state:
            return None
        endings, self._endings, self._state = self._endings, [], state
        return Stats({"endings": endings, "ranks": {self._rank: state}})


class PromMetrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: dict[int, list[object]]
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)

        def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(name=f"vllm:kvferry_{name}", documentation=text, labelnames=[*labelnames, *labels], **options)

        counter, histogram, gauge = self._counter_cls, self._histogram_cls, self._gauge_cls
        latest, rail = {"multiprocess_mode": "mostrecent"}, ("rank", "adapter")
        self._transfers = metric(counter, "transfers", "Ended transfers, once for each rank.", "side", "ending")
        self._failures = metric(counter, "failures", "Failed transfers, once for each rank.", "side", "cause")
        self._bytes = metric(counter, "bytes", "Bytes of cache moved.", "side")
        self._operations = metric(counter, "operations", "Operations that moved them.", "side")
        self._queued = metric(histogram, "queued_seconds", "Wait before bytes could move.", "side", buckets=_BUCKETS)
        self._moving = metric(histogram, "transfer_seconds", "From then to the ending.", "side", buckets=_BUCKETS)
        self._blocks = metric(gauge, "blocks_held", "Blocks that live transfers list.", "side", "rank", **latest)
        self._rail_up = metric(gauge, "rail_up", "Whether an RDMA adapter carries traffic.", *rail, **latest)
        self._rail_counters = {
            name: metric(counter, f"rail_{name}", f"The {name} of an RDMA adapter.", *rail)
            for name in ("bytes", "operations", "failures")
        }
        self._rail_counts: dict[tuple[object, ...], int] = {}
        # An alert on a rate needs the series to be there before its first event.
        for engine in per_engine_labelvalues.values():
            self._transfers.labels(*engine, "offer", "expired")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for ending in transfer_stats_data["endings"]:
            self._count([*engine, ending["side"]], ending)
        for rank, state in transfer_stats_data["ranks"].items():
            for side, blocks in state["blocks"].items():
                self._blocks.labels(*engine, side, rank).set(blocks)
            for rail in state["rails"]:
                self._show_rail([*engine, rank, rail["adapter"]], rail)

    def _count(self, labels: list[object], ending: dict[str, Any]) -> None:
        self._transfers.labels(*labels, ending["kind"]).inc()
        if ending["cause"]:
            self._failures.labels(*labels, ending["cause"]).inc()
        if ending.get("bytes"):
            self._bytes.labels(*labels).inc(ending["bytes"])
            self._operations.labels(*labels).inc(ending["operations"])
            self._queued.labels(*labels).observe(ending["queued_seconds"])
            self._moving.labels(*labels).observe(ending["seconds"] - ending["queued_seconds"])

    def _show_rail(self, labels: list[object], rail: dict[str, Any]) -> None:
        self._rail_up.labels(*labels).set(int(rail["up"]))
        for name, counter in self._rail_counters.items():
            count, last = rail[name], self._rail_counts.get((name, *labels), 0)
            # After a sleep, a new agent counts from 0.
            counter.labels(*labels).inc(count - last if count >= last else count)
            self._rail_counts[(name, *labels)] = count
