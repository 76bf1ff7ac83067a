"""How much goes into one batch: what a budget of working memory allows, and half of that after running out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.progress import say

LOGIT_COPIES = 16
"""A quarter of the budget goes to logits, which take up to four copies."""
CPU_BYTES = 1 << 30
GPU_SHARE = 0.25
MAX_CPU_TOKENS = 2048
"""For one thread. Far beyond this, activations leave the processor's cache and a pass gets slower."""
MAX_GPU_TOKENS = 32_768
T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    """In bytes."""

    config: Any
    itemsize: int

    @property
    def keys_and_values(self) -> int:
        """Of one token in one block."""
        heads = self.config.num_attention_heads
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return 2 * width * getattr(self.config, "num_key_value_heads", heads) * self.itemsize

    @property
    def block(self) -> int:
        """What one block makes of one token."""
        inner = getattr(self.config, "intermediate_size", None) or 4 * self.config.hidden_size
        return (3 * inner + 8 * self.config.hidden_size) * self.itemsize + 3 * self.keys_and_values

    @property
    def scored_token(self) -> int:
        """A sweep keeps the stream and the keys of each block, and a donor's two outputs."""
        kept = 3 * self.config.hidden_size * self.itemsize + self.keys_and_values
        return 2 * self.block + self.config.num_hidden_layers * kept

    def gradient_token(self, *, recomputed: bool) -> int:
        """With both checkpoints' modules. Recomputing keeps one stream a block, and one block's activations."""
        blocks = self.config.num_hidden_layers
        if recomputed:
            return 4 * self.block + blocks * self.config.hidden_size * self.itemsize
        return 2 * blocks * self.block + 3 * 4 * self.config.vocab_size

    @property
    def sampled_logits(self) -> int:
        """One row's in a step of sampling, with their copies."""
        return self.logit_row // 4

    @property
    def logit_row(self) -> int:
        return 4 * LOGIT_COPIES * self.config.vocab_size


@dataclass
class _Allowance:
    given: float | None = None
    share: float = 1.0


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def memory_budget(gigabytes: float | None) -> Iterator[None]:
    """The working memory of `sample` and `score` inside it, beside the weights. Once halved, it stays so inside it.

    Args:
        gigabytes: With None, 1 GB on a CPU, and a quarter of a GPU's free memory.
    """
    if gigabytes is not None and not gigabytes > 0:
        raise InputError(f"A memory budget must be above 0 GB, not {gigabytes}.")
    with _allowed(_Allowance(gigabytes and gigabytes * 1e9)):
        yield


@contextmanager
def _allowed(allowance: _Allowance) -> Iterator[None]:
    token = _allowance.set(allowance)
    try:
        yield
    finally:
        _allowance.reset(token)


class Budget:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.network = checkpoint.network
        self.costs = Costs(checkpoint.model.config, self.network.dtype.itemsize)
        self.allowance = _allowance.get() or _Allowance()
        self.bytes = self.allowance.given or default_bytes(self.network.device)

    def shared(self) -> AbstractContextManager[None]:
        """Engine calls inside it have this budget, with its halvings."""
        return _allowed(self.allowance)

    @property
    def allowed(self) -> float:
        """In bytes, after any halving."""
        return self.allowance.share * self.bytes

    def fit(self, bytes_each: int) -> int:
        most = most_tokens(self.network.device, torch.get_num_threads())
        return max(1, int(self.allowance.share * min(most, self.bytes // bytes_each)))

    def recomputes(self, tokens: int) -> bool:
        """Whether so many tokens' activations are too large to keep for the backward pass."""
        return tokens * self.costs.gradient_token(recomputed=False) > self.allowed

    def run(self, sizes: Sequence[int], limit: Callable[[], int], work: Callable[[range], T]) -> Iterator[T]:
        """The work on consecutive items whose sizes fit the limit. An item over the limit goes alone."""
        start = 0
        while start < len(sizes):
            stop = start + 1
            room = limit() - sizes[start]
            while stop < len(sizes) and (room := room - sizes[stop]) >= 0:
                stop += 1
            try:
                result = work(range(start, stop))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                yield result
                start = stop
                continue
            self._halve()  # Outside the handler, whose traceback holds the tensors.

    def _halve(self) -> None:
        if self.fit(1) == 1:
            raise InputError(
                f"{self.network.device} ran out of memory on one problem at the smallest batch size. Lower "
                "--max-new-tokens or --traces, use --dtype bfloat16, or spread the models with --device-map."
            )
        self.allowance.share /= 2
        say(f"Out of memory on {self.network.device}: batches are halved.")
        gc.collect()
        torch.cuda.empty_cache()


def most_tokens(device: torch.device, threads: int) -> int:
    """In one batch, whatever the memory. Several threads get twice as many each, since every operation wakes them."""
    if device.type == "cuda":
        return MAX_GPU_TOKENS
    return MAX_CPU_TOKENS if threads == 1 else min(2 * threads * MAX_CPU_TOKENS, MAX_GPU_TOKENS)


def default_bytes(device: torch.device, weights: float = 0) -> int:
    """On a GPU, a share of what no process uses, beside `weights` that are yet to be loaded."""
    if device.type != "cuda":
        return CPU_BYTES
    unclaimed, _ = torch.cuda.mem_get_info(device)
    held_and_idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(1, int(GPU_SHARE * (unclaimed + held_and_idle - weights)))


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
