"""Timing, peak memory and a count of matrix products, taken in the same way for every contender."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from races import subjects


@dataclass(frozen=True)
class Run:
    name: str
    times: list[float]
    peak_bytes: int
    """How far the process's resident memory rose, or on a GPU torch's allocations."""
    flops: float
    """In linear layers."""
    outputs: list[Any]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


@dataclass(frozen=True)
class Result:
    ours: Run
    peers: Sequence[Run]
    check: str

    @property
    def peer(self) -> Run:
        return min(self.peers, key=lambda run: run.seconds)

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds

    def details(self, peak: float) -> dict[str, Any]:
        return {
            "peer": self.peer.name,
            "low": min(self.peer.times) / max(self.ours.times),
            "high": max(self.peer.times) / min(self.ours.times),
            "ceiling": self.peer.flops / self.ours.flops if self.ours.flops else None,
            "share_of_peak": self.ours.flops / self.ours.seconds / peak,
            "seconds": {run.name: run.times for run in (self.ours, *self.peers)},
            "peak_bytes": {run.name: run.peak_bytes for run in (self.ours, *self.peers)},
            "check": self.check,
        }


def race(name: str, work: Callable[[int], Any], repeats: int, scale: float = 1, *, counts_products: bool = True) -> Run:
    """`work` gets the repeat's number. If it does a part of the job each time, `scale` is the whole over that part.

    Products are counted by a hook on every module, which a compiled step cannot have. So a GPU counts none. There a
    first call compiles kernels or picks them, and is not timed.
    """
    times, outputs = [], []
    if torch.cuda.is_initialized():
        counts_products = False
        work(0)
        torch.cuda.synchronize()
    with _watching(counts_products) as seen:
        for number in range(repeats):
            start = time.perf_counter()
            outputs.append(work(number))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(scale * (time.perf_counter() - start))
    return Run(name, times, seen["peak"], scale * seen["flops"] / repeats, outputs)


@contextmanager
def _watching(counts_products: bool) -> Iterator[dict[str, int]]:
    gc.collect()
    process, seen, over = psutil.Process(), {"peak": 0, "flops": 0}, threading.Event()
    before = process.memory_info().rss

    def watch() -> None:
        while not over.wait(0.02):
            seen["peak"] = max(seen["peak"], process.memory_info().rss - before)

    def count(module: Any, _: Any, output: Any) -> None:
        if isinstance(module, torch.nn.Linear):
            seen["flops"] += 2 * output.numel() * module.in_features

    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        threading.Thread(target=watch, daemon=True).start()
    with torch.nn.modules.module.register_module_forward_hook(count) if counts_products else nullcontext():
        yield seen
    over.set()
    if on_gpu:
        seen["peak"] = torch.cuda.max_memory_allocated() - before


def agree(ours: torch.Tensor, *theirs: torch.Tensor) -> str:
    """Of sums of log-probabilities. In half precision each token's is off by rounding, on both sides."""
    error = max(float((ours - other.cpu()).abs().max()) for other in theirs)
    limit = 2e-3 if subjects.is_float32() else 0.02 * float(ours.abs().max())
    if not error < limit:
        raise SystemExit(f"The results differ by {error:.1e}, and the limit is {limit:g}.")
    return f"the results agree to {error:.1e}"


def matrix_peak(device: str) -> float:
    """The best of many tries at a linear layer's product by the best kernel, in operations a second."""
    tokens, width, inner = (512, 576, 1536) if device == "cpu" else (8192, 8192, 8192)
    rows, weight, out = (
        torch.randn(shape, device=device, dtype=getattr(torch, subjects.CHOSEN["dtype"]))
        for shape in ((tokens, width), (inner, width), (tokens, inner))
    )
    kernels = [lambda _: torch.mm(rows, weight.T, out=out)]
    if device == "cpu" and subjects.is_float32():
        kernels.append(lambda _: torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "").shape)
    return 2 * out.numel() * width / min(min(race("", kernel, 200).times) for kernel in kernels)
