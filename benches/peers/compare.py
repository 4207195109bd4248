"""Moves scattered pieces between two processes with kvferry, NIXL, Mooncake and the ceilings, in turn."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import report
from job import Job, Timing
from sides import HOST, Settings
from workloads import WORKLOADS

PATIENCE_SECONDS = 60
CORES = min(4, len(os.sched_getaffinity(0)))
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "NIXL_", "MC_"))} | {
    "OPENBLAS_NUM_THREADS": "1",
    "UCX_NET_DEVICES": "lo",
    "MC_TCP_BIND_ADDRESS": HOST,
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
}
BOTH: list[Settings] = [{"op": "read"}, {"op": "write"}]
THREADED: list[Settings] = [op | {"threads": CORES} for op in BOTH]
NIXL: list[Settings] = [*BOTH, {"op": "read", "stock": True}, *(op | {"nap": 0.001} for op in THREADED)]

# Each row's side, and the settings of which it gets the best. kvferry gets only its defaults.
ROWS: dict[str, tuple[str, list[Settings]]] = {
    report.MEMCPY: ("Memcpy", [{"op": "read", "threads": threads} for threads in {1, CORES}]),
    report.ALLOC: ("Kvferry", [{"op": "read", "agent": {"transport": "loopback"}, "alloc": True}]),
    report.ORDINARY: ("Kvferry", [{"op": "read", "agent": {"transport": "loopback"}}]),
    report.NIXL: ("Nixl", NIXL),
    report.STREAM: ("Stream", [{"op": "write"}]),
    report.TCP: ("Kvferry", [{"op": "read", "agent": {"transport": "tcp"}}]),
    report.NIXL_TCP: ("Nixl", [settings | {"env": {"UCX_TLS": "tcp"}} for settings in NIXL]),
    report.MOONCAKE: ("Mooncake", [*(op | {"threads": 1} for op in BOTH), *THREADED]),
}


def run(job: Job) -> Timing | None:
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as log:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, sys.executable, str(Path(__file__).with_name("job.py")), json.dumps(job), result.name]
        environment = ENVIRONMENT | job.settings.get("env", {})
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as child:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(PATIENCE_SECONDS + job.seconds)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        outcome = json.loads(result.read() or json.dumps(f"no result: {log.read()[-400:]}"))
    timing = None if isinstance(outcome, str) else Timing(*outcome)
    words = f"{timing.median * 1e3:.3f} ms" if timing else outcome
    print(f"{job.workload}, {job.side} {job.settings}: {words}", file=sys.stderr)
    return timing


def measure(workload: str, rows: list[str], rounds: int, seconds: float) -> dict[str, list[Timing]]:
    """The first round tries all of a row's settings, and the others its best."""
    jobs = {row: [Job(ROWS[row][0], settings, workload, seconds) for settings in ROWS[row][1]] for row in rows}
    timings: dict[str, list[Timing]] = {row: [] for row in rows}
    for row in rows * rounds:
        tried = [(timing, job) for job in jobs[row] if (timing := run(job))]
        if not tried:
            sys.exit(f"{row} cannot move the workload {workload}")
        timing, job = min(tried, key=lambda pair: pair[0])
        jobs[row] = [job]
        timings[row].append(timing)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workload", nargs="+", type=str.lower, choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", type=str.lower, default=[""], metavar="WORD", help="in a row's name")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3, help="runs of each cell")
    parser.add_argument("--seconds", type=float, default=1, help="of timed requests in a run")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    options = parser.parse_args()
    rows = [row for row in ROWS if any(word in row.lower() for word in options.only)]
    if not rows:
        parser.error(f"--only matches none of: {'; '.join(ROWS)}")
    results = {workload: measure(workload, rows, options.rounds, options.seconds) for workload in options.workload}
    print(report.tables(results))
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
