"""What is moved, and the pools that it moves between."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvferry

Slots = NDArray[np.int64]
# The source's slots, and the destination's.
Request = tuple[Slots, Slots]


class Workload(NamedTuple):
    regions: int
    blocks: int
    piece_bytes: int
    slots: int

    @property
    def nbytes(self) -> int:
        return self.regions * self.blocks * self.piece_bytes

    def requests(self) -> Iterator[Request]:
        """The same in every process. They use even slots alone, so no two pieces can be merged."""
        random = np.random.default_rng(1)
        while True:
            source, destination = (2 * random.choice(self.slots // 2, self.blocks, replace=False) for _ in range(2))
            yield source, destination


WORKLOADS = {
    "dense": Workload(64, 128, 32768, slots=512),
    "tp-slice": Workload(160, 512, 2048, slots=2048),
    "mla": Workload(61, 64, 36864, slots=256),
    "dcp": Workload(61, 1910, 576, slots=7640),
    "small": Workload(64, 1, 32768, slots=256),
}


class Pool:
    """One side's cache. A source has a value of its own in each word, and a destination starts with zeros."""

    def __init__(self, workload: Workload, is_source: bool, alloc: bool) -> None:
        self.workload, self.region_bytes = workload, workload.slots * workload.piece_bytes
        size = workload.regions * self.region_bytes
        self.memory = kvferry.alloc(size) if alloc else _ordinary(size)
        self.words = np.frombuffer(self.memory, np.uint64).reshape(workload.regions, workload.slots, -1)
        self.bases = self.words.ctypes.data + np.arange(workload.regions) * self.region_bytes
        self._first_region = np.arange(1, self.words[0].size + 1, dtype=np.uint64).reshape(workload.slots, -1)
        for region in range(workload.regions):
            self.words[region] = self._source(region) if is_source else 0

    def _source(self, region: int) -> NDArray[np.uint64]:
        return (self._first_region + np.uint64(region << 32)) * np.uint64(0x9E3779B97F4A7C15)

    def holds(self, requests: list[Request]) -> bool:
        """Whether each slot has the bytes that were last sent to it, or else still has zeros."""
        origins = np.full(self.workload.slots, -1)
        for source, destination in requests:
            origins[destination] = source
        written = (origins >= 0)[:, None]
        return all(np.array_equal(own, self._source(at)[origins] * written) for at, own in enumerate(self.words))

    def starts_like_the_source(self, nbytes: int) -> bool:
        counts = range(nbytes // 8, 0, -self.words[0].size)
        return all(
            np.array_equal(self.words[at].ravel()[:count], self._source(at).ravel()[:count])
            for at, count in enumerate(counts)
        )


def _ordinary(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
