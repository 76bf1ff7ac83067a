"""How much goes into one batch: what a budget of working memory allows, and half of that after running out."""

import gc
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.progress import say

LOGIT_COPIES = 16
"""A quarter of the budget goes to logits, which take up to four copies."""
CPU_BYTES = 1 << 30
GPU_SHARE, GPU_SAMPLING_SHARE = 0.5, 0.8
"""Of a GPU's free memory. Sampling gets more, since what it holds is counted and not estimated."""
BLEND_SHARE = 0.5
"""A blend that would take more of a GPU's free memory is written over its recipient."""
SAVED_FOR_BACKWARD = 3.2
"""Times what a block makes of a token. It is twice that by the shapes, and 1.6 times as much again as measured."""
MAX_CPU_TOKENS = 2048
"""For one thread. Far beyond this, activations leave the processor's cache and a pass gets slower."""
MAX_GPU_TOKENS = 32_768
_OUT_OF_MEMORY = re.compile("can't allocate memory|CUDA (driver )?error: out of memory|_STATUS_ALLOC_FAILED")
"""In a plain RuntimeError: from the CPU's allocator, CUDA itself, and libraries such as cuBLAS and cuDNN."""
T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    """In bytes."""

    config: Any
    itemsize: int

    @cached_property
    def keys_and_values(self) -> int:
        """Of one token in one block."""
        stated = self.config.to_dict()  # A config whose blocks differ refuses these as attributes.
        heads = getattr(self.config, "num_attention_heads", 1)
        width = stated.get("head_dim") or self.config.hidden_size // heads
        return 2 * width * (stated.get("num_key_value_heads") or heads) * self.itemsize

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
        return int(SAVED_FOR_BACKWARD * blocks * self.block) + 3 * 4 * self.config.vocab_size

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
        gigabytes: With None, 1 GB on a CPU, and on a GPU four fifths of the free memory to sample, or half to score.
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
    """Make it after any blend, whose weights are then counted."""

    def __init__(self, checkpoint: Checkpoint, share: float = GPU_SHARE) -> None:
        self.network = checkpoint.network
        self.costs = Costs(checkpoint.model.config, self.network.dtype.itemsize)
        self.allowance = _allowance.get() or _Allowance()
        self.bytes = self.allowance.given or default_bytes(self.network.device, share)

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
                "--max-new-tokens, use --dtype bfloat16, or spread the models with --device-map."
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


def free_bytes(device: torch.device) -> float:
    """What no process uses on a GPU. A CPU's memory is not counted."""
    if device.type != "cuda":
        return math.inf
    unclaimed, _ = torch.cuda.mem_get_info(device)
    return unclaimed + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def default_bytes(device: torch.device, share: float) -> int:
    return max(1, int(share * free_bytes(device))) if device.type == "cuda" else CPU_BYTES


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
