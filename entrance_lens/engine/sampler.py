"""Sampling under edits.

Each prompt is computed once. After it, one token is computed for each distinct live prefix, however many
samples share it, and a sample that has finished costs nothing more.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from entrance_lens.engine.budget import Budget
from entrance_lens.engine.cache import PAGE, PromptCache, Room
from entrance_lens.engine.decoding import Decoding, Draws, Row, Sample
from entrance_lens.engine.edits import Edit, ForcedPrefix, Record, differs_by_prompt, on_device
from entrance_lens.engine.forest import common_start, pack
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.plan import Plan, check_draw, check_length, check_use
from entrance_lens.engine.prompts import Prompt, Question, as_prompt
from entrance_lens.engine.tree import Tree
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, Thicket, as_checkpoint
from entrance_lens.models.codec import check_context
from entrance_lens.tasks.format import Sampling

WAITING = 4
"""A batch of prompts has up to this many times the short rows that can run at once."""


def sample(
    checkpoint: Model,
    prompts: Sequence[Question],
    count: int,
    sampling: Sampling,
    *,
    seed: int = 0,
    edits: Sequence[Edit] = (),
    record: Record | None = None,
    first: int = 0,
) -> list[list[Sample]]:
    """Draw `count` completions of each prompt, or those of them from the index `first` on.

    A token's random number depends on the seed, the prompt's key, the sample's index and the step alone, so
    batching does not change a result, and two checkpoints or edits are compared on the same numbers.
    A thicket's members take turns. If they do not divide `count`, who begins depends on the prompt.

    Args:
        checkpoint: A loaded checkpoint, or anything that `load_checkpoint` takes.
        prompts: Each from `make_prompt`, or plain text, or a list of chat messages.
        count: Completions of each prompt.
        sampling: The temperature, top-p and length limit.
        seed: For the random numbers.
        edits: What to change, in any number and combination.
        record: The activations to keep.
        first: To add to earlier samples: the index of the first one to draw.

    Returns:
        For each prompt, its samples. Each has `text`, `ids`, `truncated`, `logprobs`, `entropies`, `roles` and
        `recorded`.

    Example:
        (drawn,) = sample(model, [[{"role": "user", "content": "What is 6 * 7?"}]], 8, Sampling(temperature=0.7))
        [one.text for one in drawn]
    """
    if isinstance(prompts, str | Prompt) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise InputError("`sample` takes a list of prompts. Put a single one in brackets.")
    checkpoint = as_checkpoint(checkpoint)
    record = record or Record()
    asked = [as_prompt(prompt, checkpoint) for prompt in prompts]
    check_use(checkpoint, edits, record)
    check_draw(asked, count, first, edits, record)
    check_context(checkpoint.name, checkpoint.model.config, {prompt.key: prompt.ids for prompt in asked})
    check_length(checkpoint, max((len(prompt.ids) for prompt in asked), default=0) + sampling.max_new_tokens - 1)
    return _in_turns(checkpoint, asked, [range(first, count)] * len(asked), count, sampling, seed, edits, record)


def continue_samples(
    checkpoint: Checkpoint,
    starts: Sequence[tuple[Prompt, int, tuple[int, ...]]],
    count: int,
    sampling: Sampling,
    seed: int,
) -> list[Sample]:
    """Go on with each (prompt, sample's index, tokens so far), as a draw of `count` with this length limit would."""
    prompts = [prompt for prompt, _, _ in starts]
    numbers = [[number] for _, number, _ in starts]
    check_length(checkpoint, max(len(prompt.ids) for prompt in prompts) + sampling.max_new_tokens - 1)
    written = ForcedPrefix([ids for _, _, ids in starts])
    return [one for (one,) in _in_turns(checkpoint, prompts, numbers, count, sampling, seed, [written], Record())]


def _in_turns(
    checkpoint: Checkpoint,
    prompts: Sequence[Prompt],
    numbers: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
    seed: int,
    edits: Sequence[Edit],
    record: Record,
) -> list[list[Sample]]:
    """For each prompt, the samples with these indices among `count`. A thicket's members take turns."""
    if not isinstance(checkpoint, Thicket):
        return _sample(checkpoint, prompts, numbers, sampling, seed, edits, record)
    size = checkpoint.size
    drawn = [dict[int, Sample]() for _ in prompts]
    offsets = [zlib.crc32(prompt.key.encode()) if count % size else 0 for prompt in prompts]
    for turn, member in enumerate(checkpoint.members()):
        of_member = [
            [number for number in wanted if (number - offset) % size == turn]
            for wanted, offset in zip(numbers, offsets, strict=True)
        ]
        groups = _sample(member, prompts, of_member, sampling, seed, edits, record)
        for by_number, wanted, group in zip(drawn, of_member, groups, strict=True):
            by_number.update(zip(wanted, group, strict=True))
    return [[by_number[number] for number in wanted] for by_number, wanted in zip(drawn, numbers, strict=True)]


@torch.no_grad()
def _sample(
    checkpoint: Checkpoint,
    prompts: Sequence[Prompt],
    numbers: Sequence[Sequence[int]],
    sampling: Sampling,
    seed: int,
    edits: Sequence[Edit],
    record: Record,
) -> list[list[Sample]]:
    edits = [on_device(edit, checkpoint.network.device) for edit in edits]
    plan = Plan(checkpoint, edits, prompts)
    budget = Budget(checkpoint)
    network = plan.network()
    costs = budget.costs
    per_token = plan.attention_modules * costs.keys_and_values

    by_place = any(map(differs_by_prompt, edits))
    groups = _alike({place: prompt for place, prompt in enumerate(prompts) if numbers[place]}, by_place)
    trees = [Tree(prompts[group[0]]) for group in groups]

    def room() -> Room:
        return Room(budget.allowed, per_token, costs.sampled_logits, budget.fit(1), sampling.max_new_tokens)

    def prompt_tokens() -> int:
        return budget.fit(4 * (per_token + costs.block))

    def work(batch: range) -> tuple[list[Row], list[Sample], np.ndarray]:
        batch_trees = [trees[index] for index in batch]
        forest, nodes = pack(
            batch_trees, [groups[i][0] for i in batch], network.device, 0 if by_place else common_start(batch_trees)
        )
        cache = PromptCache(forest, nodes)
        prefill = Pass(plan, network, forest.tokens, cache.attend, record.sites)
        rows = [
            Row(tree, place, n) for tree, group in enumerate(batch) for place in groups[group] for n in numbers[place]
        ]
        draws = Draws(rows, plan, sampling, seed, record)
        Decoding(draws, prefill, cache, np.array([place[-1] for place in nodes]), room()).run()
        reached = plan.reached(draws.roles, draws.prompt_lengths - 1, draws.prompt_lengths)
        return rows, [draws.result(row, not fired.all()) for row, fired in enumerate(reached)], reached

    in_tokens = prompt_tokens() / (WAITING * room().rows_of(PAGE))
    sizes = [
        max(len(tree), int(sum(len(numbers[place]) for place in group) * in_tokens))
        for tree, group in zip(trees, groups, strict=True)
    ]
    samples: list[list[Sample]] = [[] for _ in prompts]
    reached = []
    for rows, drawn, fired in budget.run(sizes, prompt_tokens, work):
        reached.append(fired)
        for row, one in zip(rows, drawn, strict=True):
            samples[row.place].append(one)
    plan.require_fired(reached)
    return samples


def _alike(prompts: Mapping[int, Prompt], by_place: bool) -> list[list[int]]:
    """The places of each distinct prompt. It is computed once, whatever its keys and forced prefixes, unless an edit
    differs by place."""
    places: dict[object, list[int]] = {}
    for place, prompt in prompts.items():
        places.setdefault(place if by_place else (prompt.ids, prompt.reading), []).append(place)
    return list(places.values())
