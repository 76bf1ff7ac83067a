"""What a token costs on this machine, from a few real steps of the engine, and how many a sample has.

The steps run on random weights of the model's shape, which is timed with one block and with
a few, and the rest are added in proportion.
"""

import copy
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers

from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.step_choice import LEAST_TOKENS
from entrance_lens.hooks import ForcedPrefix, Tree, sample, score
from entrance_lens.models.checkpoint import Checkpoint, build_network
from entrance_lens.studies.resolve import Resolved

BLOCK_PARAMETERS = 30e6
"""So many are timed, or two blocks. It is more than a processor's cache holds."""
CPU_WORK = 4e10
"""At most about so many multiplications in one timed call, so that a large model is timed on fewer rows."""
CPU_STEPS, SCORED_LENGTH = 4, 16
LEAST_SECONDS = 0.3
TRIAL_ROWS, TRIAL_SECONDS = 32, 45
TRIAL_PARAMETERS = 1e9
"""A larger checkpoint is not loaded for a trial on a CPU."""


class Seconds(NamedTuple):
    sampled: float
    scored: float


class Trial(NamedTuple):
    tokens: float
    """Those that one sample adds to the work."""
    longest: float
    """The steps until all samples have ended."""


def time_a_token(resolved: Resolved, prompt: Prompt, rows: int) -> Seconds:
    """With so many rows at once."""
    config, skeleton = resolved.last.config, resolved.last.skeleton
    blocks, embedding = config.num_hidden_layers, skeleton.get_input_embeddings().weight.numel()
    block = (resolved.parameters - embedding * (1 if config.tie_word_embeddings else 2)) / blocks
    few = min(blocks, max(2, int(BLOCK_PARAMETERS / block)))
    most = int(CPU_WORK / (embedding + few * block)) if resolved.device.type == "cpu" else 16_384
    timed = np.array(_time(resolved, few, prompt, rows, most))
    if few < blocks:
        each = (timed - _time(resolved, 1, prompt, rows, most)) / (few - 1)
        timed += (blocks - few) * np.maximum(each, timed * block / (embedding + few * block) / 2)
    return Seconds(*timed.tolist())


def try_samples(resolved: Resolved, prompts: Sequence[Prompt], token: Seconds) -> Trial | None:
    """A few of the last checkpoint. None if most would take too long. One that is cut short counts as twice as long."""
    if resolved.device.type == "cpu" and resolved.parameters > TRIAL_PARAMETERS:
        return None
    count, limit = min(resolved.study.samples, TRIAL_ROWS // 2), resolved.sampling.max_new_tokens
    prompts = prompts[: TRIAL_ROWS // count]
    cap = max(1, min(limit, int(TRIAL_SECONDS / (token.sampled * count * len(prompts)))))
    sampling = resolved.sampling.model_copy(update={"max_new_tokens": cap})
    groups = sample(resolved.load(list(resolved.sources)[-1]), prompts, count, sampling)
    cut_short = np.mean([one.truncated for group in groups for one in group]) * (cap < limit)
    if cut_short > 0.5:
        return None
    computed = np.mean(
        [len(Tree(p, [one.ids for one in g])) - len(p.ids) for p, g in zip(prompts, groups, strict=True)]
    )
    unseen, longest = min(cap, limit - cap), max(len(one.ids) for group in groups for one in group)
    return Trial(float(computed / count + cut_short * unseen), longest + unseen * bool(cut_short))


def time_a_byte(device: torch.device) -> float:
    """To read one from the device's memory, as attention does with the keys and values."""
    held = torch.ones(1 << (25 if device.type == "cpu" else 27), device=device)
    return _best_time(lambda: held.sum().item()) / held.nbytes


def _time(resolved: Resolved, blocks: int, prompt: Prompt, rows: int, most_tokens: int) -> Seconds:
    model, steps = _random_twin(resolved, blocks), CPU_STEPS if resolved.device.type == "cpu" else LEAST_TOKENS
    steps = max(2, min(steps, resolved.sampling.max_new_tokens))
    prompt = dataclasses.replace(prompt, ids=prompt.ids[-1:], stop="")
    usable = np.setdiff1d(np.arange(len(prompt.codec.tokenizer)), prompt.codec.end_ids)

    def written(count: int, length: int) -> list[tuple[int, ...]]:
        return list(map(tuple, np.random.default_rng(0).choice(usable, (max(1, count), length)).tolist()))

    forced, sampling = written(min(rows, most_tokens // steps), steps), resolved.sampling
    short, edits = sampling.model_copy(update={"max_new_tokens": steps}), [ForcedPrefix(forced)]
    tree = Tree(prompt, written(min(most_tokens, 1024) // SCORED_LENGTH, SCORED_LENGTH))
    return Seconds(
        _best_time(lambda: sample(model, [prompt] * len(forced), 1, short, edits=edits)) / (len(forced) * (steps - 1)),
        _best_time(lambda: score(model, [tree], sampling)) / len(tree),
    )


def _random_twin(resolved: Resolved, blocks: int) -> Checkpoint:
    config = copy.deepcopy(resolved.last.config)
    config.num_hidden_layers, config.tie_word_embeddings = blocks, True
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:blocks]
    with torch.random.fork_rng([resolved.device] if resolved.device.type == "cuda" else []), resolved.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=resolved.dtype).eval().requires_grad_(False)
    model.get_output_embeddings().weight.mul_(10)  # Top-p is slow on a flat distribution, and a trained one is not.
    return Checkpoint("a twin with random weights", model, resolved.codec, build_network(model))


def _best_time(work: Callable[[], object]) -> float:
    """The first call also warms up. Short ones vary most, and are repeated more."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
