"""Sampling under edits.

Each prompt is computed once. After it, one token is computed for each distinct live prefix, however many
samples share it, and a sample that has finished costs nothing more.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from entrance_lens.engine.budget import GPU_SAMPLING_SHARE, Budget
from entrance_lens.engine.cache import PAGE, PromptCache, Room
from entrance_lens.engine.decoding import Decoding, Draws, Row, Sample
from entrance_lens.engine.edits import Edit, ForcedPrefix, Record, differs_by_prompt, on_device
from entrance_lens.engine.forest import Forest, common_start, pack
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.own_pass import OwnPass, OwnStep, Rows
from entrance_lens.engine.plan import Plan, check_draw, check_length, check_use
from entrance_lens.engine.prompts import Prompt, Question, as_prompt
from entrance_lens.engine.step_choice import choose_step, wants_fixed
from entrance_lens.engine.tree import Tree
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, Thicket, as_checkpoint
from entrance_lens.models.codec import check_context
from entrance_lens.models.own_forward import OwnNetwork
from entrance_lens.models.parts import Network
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
    plan = Plan(checkpoint, [on_device(edit, checkpoint.network.device) for edit in edits], prompts)
    with plan.networks() as (network, _):
        return _Sampling(plan, network, numbers, sampling, seed, record).samples()


class _Sampling:
    def __init__(
        self,
        plan: Plan,
        network: Network,
        numbers: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int,
        record: Record,
    ) -> None:
        self.plan = plan
        self.network = network
        self.numbers = numbers
        self.sampling = sampling
        self.seed = seed
        self.record = record
        self.budget = Budget(plan.checkpoint, GPU_SAMPLING_SHARE)
        self.token_bytes = plan.attention_modules * self.budget.costs.keys_and_values
        self.by_place = any(map(differs_by_prompt, plan.edits))
        wanted = {place: prompt for place, prompt in enumerate(plan.prompts) if numbers[place]}
        self.groups = _alike(wanted, self.by_place)
        self.trees = [Tree(plan.prompts[group[0]]) for group in self.groups]

    def samples(self) -> list[list[Sample]]:
        in_tokens = self._prompt_tokens() / (WAITING * self._room().rows_of(PAGE))
        sizes = [
            max(len(tree), int(sum(len(self.numbers[place]) for place in group) * in_tokens))
            for tree, group in zip(self.trees, self.groups, strict=True)
        ]
        samples: list[list[Sample]] = [[] for _ in self.plan.prompts]
        reached = []
        for draws in self.budget.run(sizes, self._prompt_tokens, self._draw):
            places = np.array([row.place for row in draws.rows])
            reached.append(self.plan.reached(draws.roles, draws.prompt_lengths - 1, places))
            for index, is_missed in enumerate(self.plan.missed(reached[-1], places).tolist()):
                samples[places[index]].append(draws.result(index, is_missed))
        self.plan.require_fired(reached)
        return samples

    def _room(self) -> Room:
        budget = self.budget
        return Room(
            budget.allowed, self.token_bytes, budget.costs.sampled_logits, budget.fit(1), self.sampling.max_new_tokens
        )

    def _prompt_tokens(self) -> int:
        """Their keys stay for the whole batch, so they get an eighth of the memory."""
        return self.budget.fit(8 * self.token_bytes + 4 * self.budget.costs.block)

    def _draw(self, batch: range) -> Draws:
        rows = [
            Row(tree, place, number)
            for tree, group in enumerate(batch)
            for place in self.groups[group]
            for number in self.numbers[place]
        ]
        draws = Draws(rows, self.plan, self.sampling, self.seed, self.record)
        trees = [self.trees[index] for index in batch]
        places = [self.groups[index][0] for index in batch]
        shared = 0 if self.by_place else common_start(trees)
        for are_long in (False, True):
            if not draws.ended.all():
                self._decode(draws, *pack(trees, places, self.network.device, shared, are_long=are_long))
        return draws

    def _decode(self, draws: Draws, forest: Forest, nodes: Sequence[np.ndarray]) -> None:
        room = self._room()
        roots = np.array([of_prompt[-1] for of_prompt in nodes])
        if isinstance(self.network, OwnNetwork):
            rows = Rows.of(nodes, forest.device, cached=True)
            step = OwnStep(OwnPass(self.plan, self.network, forest.tokens, rows, self.record.sites))
            room = replace(room, row_overhead=room.row_overhead + step.prompt_bytes, refills=False)
            Decoding(draws, step.prefill, lambda: step, roots, room).run()
            return
        prompts = PromptCache(forest, nodes)
        prefill = Pass(self.plan, self.network, forest.tokens, prompts.attend, self.record.sites)
        copies = 1 + wants_fixed(prefill, room.max_new_tokens)  # The fixed step has the prompts in its own pages too.
        room = replace(room, bytes=room.bytes - copies * prompts.bytes)
        most_pages = min(room.most_pages, len(draws.rows) * math.ceil(room.max_new_tokens / PAGE))
        Decoding(
            draws, prefill, partial(choose_step, prefill, prompts, most_pages, room.max_new_tokens), roots, room
        ).run()


def _alike(prompts: Mapping[int, Prompt], by_place: bool) -> list[list[int]]:
    """The places of each distinct prompt. It is computed once, whatever its keys and forced prefixes, unless an edit
    differs by place."""
    places: dict[object, list[int]] = {}
    for place, prompt in prompts.items():
        places.setdefault(place if by_place else (prompt.ids, prompt.reading), []).append(place)
    return list(places.values())
