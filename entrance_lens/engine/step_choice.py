"""Which decoding step runs. The fixed one is on trial beside the plain one at first, and gives way if it ever fails."""

import os
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from entrance_lens.engine.budget import is_out_of_memory
from entrance_lens.engine.cache import PAGE, Feed, PlainStep, PromptCache
from entrance_lens.engine.edits import ActivationPatch, Edit, Hook, OtherPrompt
from entrance_lens.engine.fixed_step import FEW_ROWS, FixedStep
from entrance_lens.engine.forward import Pass
from entrance_lens.errors import InputError
from entrance_lens.models.sites import FINAL_NORM, UNEMBEDDING, Site
from entrance_lens.progress import say

VARIABLE = "ENTRANCE_LENS_STEP"
LEAST_BLOCK_STEPS = 384
"""The blocks times the length limit, to which the plain step's launches are proportional. With fewer, compiling takes
longer than it saves."""
TRIAL_STEPS = PAGE + 8
TOLERANCES = {2: 0.1, 4: 1e-3, 8: 1e-3}
"""By the bytes of the dtype: how far a row's last stream may always be from the plain one, over that one's norm."""
TIMES_ROUNDING = 3
"""In half precision it is enough that the median row is within so many times what other rounding does to the prompts'
streams. Single rows may be far off, as where rounding picks another expert or key."""
_agreed: Counter[tuple[object, ...]] = Counter()
"""The steps on which the two have agreed in this process, for each kind of model and edits."""
_failed: set[tuple[object, ...]] = set()


class GaveWay(Exception):
    """The cache went with the fixed step, so the rows must be computed again."""


def choose_step(prefill: Pass, prompts: PromptCache, most_pages: int, max_new_tokens: int) -> Callable[[Feed], Pass]:
    plain = PlainStep(prefill, prompts, most_pages)
    if not wants_fixed(prefill, max_new_tokens):
        return plain
    return _OnTrial(FixedStep(prefill, prompts, most_pages), plain)


def wants_fixed(prefill: Pass, max_new_tokens: int) -> bool:
    asked = os.environ.get(VARIABLE, "").strip().lower()
    network = prefill.network
    if asked not in ("", "plain", "compiled"):
        raise InputError(f"{VARIABLE} may be 'plain' or 'compiled', not '{asked}'.")
    if (
        any(map(_needs_the_host, prefill.plan.edits))
        or network.is_spread
        or network.short_context
        or _kind(prefill) in _failed
    ):
        return False
    pays = network.device.type == "cuda" and network.blocks * max_new_tokens >= LEAST_BLOCK_STEPS
    return asked == "compiled" if asked else pays


def _needs_the_host(edit: Edit) -> bool:
    """The readout comes after the step, so a hook there does not."""
    if isinstance(edit, ActivationPatch):
        return edit.subspace is not None or isinstance(edit.donor, OtherPrompt)
    if isinstance(edit, Hook):
        return isinstance(edit.donor, OtherPrompt) or not set(edit.sites) <= {FINAL_NORM, UNEMBEDDING}
    return False


def _kind(prefill: Pass) -> tuple[object, ...]:
    plan = prefill.plan
    network = prefill.network
    config = plan.checkpoint.model.config
    return config.model_type, config.hidden_size, network.dtype, network.device, frozenset(map(type, plan.edits))


class _OnTrial:
    """Tokens are always drawn from the fixed step, so a result does not depend on when the trial ended."""

    def __init__(self, fixed: FixedStep, plain: PlainStep) -> None:
        self.fixed = fixed
        self.kind = _kind(fixed.prefill)
        self.plain: PlainStep | None = plain

    def __call__(self, feed: Feed) -> Pass:
        try:
            self.fixed.cache.advance(feed.parents)
            done = self._of_few_rows(feed) or self.fixed.run(feed)
        except Exception as error:
            raise self._gave_way(_failure(error)) from error
        if self.plain is None or _agreed[self.kind] >= TRIAL_STEPS:
            self.plain = None
            return done
        off = _distances(done.stream, self.plain(feed).stream)
        if not self._is_rounding(off, done.network.dtype):
            raise self._gave_way(f"differs from the plain one by {off.max():.2g} of the stream's norm")
        _agreed[self.kind] += 1
        return done

    def _of_few_rows(self, feed: Feed) -> Pass | None:
        """By the decoding kernel, which has its own trial beside the usual one. None if that one is to run."""
        kind = (*self.kind, FEW_ROWS)
        if len(feed.parents) > FEW_ROWS or kind in _failed:
            return None
        if _agreed[kind] >= TRIAL_STEPS:
            return self.fixed.run(feed, few_rows=True)
        expected = self.fixed.run(feed).stream[: len(feed.parents)].clone()
        try:
            done = self.fixed.run(feed, few_rows=True)
        except Exception as error:
            reason = _failure(error)
        else:
            if self._is_rounding(_distances(done.stream, expected), done.network.dtype):
                _agreed[kind] += 1
                return done
            reason = "differs from the usual one"
        _failed.add(kind)
        say(f"note: the decoding step for the last few rows {reason}. They take the usual step, which is slower.")
        return None

    def _is_rounding(self, off: Tensor, dtype: torch.dtype) -> bool:
        if off.max() <= TOLERANCES[dtype.itemsize]:
            return True
        return bool(dtype.itemsize == 2 and off.isfinite().all() and off.median() <= TIMES_ROUNDING * self._by_rounding)

    @cached_property
    def _by_rounding(self) -> float:
        prefill = self.fixed.prefill
        forest = self.fixed.cache.prompts.forest
        otherwise = _RoundedOtherwise(prefill.plan, prefill.network, forest.tokens, forest.attend)
        return float(_distances(otherwise.stream, prefill.stream).max())

    def _gave_way(self, reason: str) -> GaveWay:
        _failed.add(self.kind)
        say(f"note: the compiled decoding step {reason}. The plain step takes over, and is slower on a GPU.")
        return GaveWay()


def _failure(error: Exception) -> str:
    """In words. Running out of memory is no fault of a step, and is raised again."""
    if is_out_of_memory(error):
        raise error
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"failed ({type(error).__name__}: {first_line})"


def _distances(streams: Tensor, expected: Tensor) -> Tensor:
    """Each row's, over its expected norm."""
    expected = expected.float()
    return (streams[: len(expected)] - expected).norm(dim=1) / expected.norm(dim=1)


class _RoundedOtherwise(Pass):
    """Half of each branch's output values move to a neighbour, as if their sums had been taken in another order."""

    def _finish(self, site: Site, output: Tensor) -> Tensor:
        if site.part in ("attention", "mlp"):
            turns = torch.arange(output.shape[1], device=output.device) % 4
            toward = torch.where(turns == 0, torch.inf, -torch.inf).to(output.dtype)
            output = output.nextafter(toward).where(turns < 2, output)
        return super()._finish(site, output)
