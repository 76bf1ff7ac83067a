"""Work on a GPU that is recorded once it has been repeated a few times, and is then replayed with no Python."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

RUNS_BEFORE_RECORDING = 2
"""The first run compiles. Recording costs about as much as a run, and many sizes of batch last only a step or two."""
LEAST_FREE_BYTES = 4 << 30
"""While it records, torch cannot hand its idle memory back to make room. With less free, that is done beforehand."""

T = TypeVar("T")


class Replayed(Generic[T]):
    """`work` must read its inputs from the same tensors each time. Its result lasts until any such work runs again."""

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        self.work, self.device, self.runs = work, device, 0
        self.recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self) -> T:
        self.runs += 1
        if self.runs <= RUNS_BEFORE_RECORDING:
            return self.work()
        with torch.cuda.device(self.device):
            self.recorded = self.recorded or _recorder(self.device).record(self.work)
            graph, result = self.recorded
            graph.replay()
        return result


class _Recorder:
    """A device's graphs share one pool of memory, which lasts as long as one of them does."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.newest: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """`torch.cuda.graph` would empty torch's cache every time, and the next step would ask for it all again."""
        torch.cuda.synchronize()
        if torch.cuda.mem_get_info()[0] < LEAST_FREE_BYTES:
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.newest.pool() if self.newest else None)
            try:
                result = work()
            finally:
                graph.capture_end()
        self.newest = graph
        return graph, result


@cache
def _recorder(device: torch.device) -> _Recorder:
    with torch.cuda.device(device):
        return _Recorder()
