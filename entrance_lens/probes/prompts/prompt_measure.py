"""RL under each of the format's diversity prompts, and whether it does as an instruction says.

If it does not, a diversity prompt that fails shows nothing. So each problem is also sampled under two instructions,
which differ only in the opening that they name. A model that ignores them, or is merely disturbed by a line of text,
writes each opening as often under both.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from entrance_lens.analysis.arms import best_prompt
from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, sample
from entrance_lens.measuring.batch import Batch, Step, unedited_step
from entrance_lens.measuring.cases import Case, Tables
from entrance_lens.measuring.interventions import Arm
from entrance_lens.models.checkpoint import Checkpoint

INSTRUCTION = "Start with {opening}"


def steps(batch: Batch) -> Iterator[Step]:
    """Where arms are sampled, rival prompts get the selection problems, and only the best gets the others."""
    texts = batch.cases[0].task.format.diversity_prompts
    instructions = {f"prompt {number}": text for number, text in enumerate(texts, 1)}
    selection, judges = batch.split()

    def prompt_step(name: str, cases: Sequence[Case]) -> Step:
        return Step(
            "prompt",
            partial(_under_an_instruction, name, instructions[name]),
            depends={"samples": batch.samples, "prompt": name},
            title=name,
            cases=cases,
            completions=None if batch.is_exact else batch.samples,
        )

    yield unedited_step(batch)
    if not instructions:
        return
    yield from (prompt_step(name, batch.cases if batch.is_exact else selection) for name in instructions)
    if not batch.is_exact:
        yield prompt_step(best_prompt(batch.results)[0], judges)
    yield Step(
        "steering",
        lambda some: {"steering": steering(some.rl, some.cases, some.samples, some.sampling, some.seed)},
        depends={"samples": batch.samples},
        title="instructions that name an opening",
        completions=batch.samples,
    )


def _under_an_instruction(name: str, instruction: str, batch: Batch) -> Tables:
    instructed = [Case(case.task, case.problem, case.prompt.codec, instruction, case.room) for case in batch.cases]
    return replace(batch, cases=instructed).measure_arms([Arm("prompt", name, 0.0, batch.rl)])


def steering(
    model: Checkpoint, cases: Sequence[Case], samples: int, sampling: Sampling, seed: int
) -> Iterator[dict[str, Any]]:
    """`obeyed` is how much more often an opening is written when it is named. A problem needs two feasible ones.

    There are no rows for a model whose tokenizer lacks the instruction's words, as the organisms' do.
    """
    named = {case: openings for case in cases if len(openings := _two_openings(case)) == 2}
    try:
        told = [
            Case(case.task, case.problem, model.codec, _instruction(case, opening))
            for case, openings in named.items()
            for opening in openings
        ]
    except InputError:
        return
    groups = sample(model, [case.prompt for case in told], max(1, samples // 2), sampling, seed=seed) if told else []
    for (case, (first, second)), *pair in zip(named.items(), groups[::2], groups[1::2], strict=True):
        written = ([case.task.verify(case.problem, one.text).entrance for one in group] for group in pair)
        lead_of_first = [np.mean([(label == first) - (label == second) for label in openings]) for openings in written]
        yield {"problem": case.key, "obeyed": float(lead_of_first[0] - lead_of_first[1]) / 2}


def _two_openings(case: Case) -> list[str]:
    """Chosen by a hash, so that neither is more often the model's favourite."""
    feasible = [label for label in case.units["family"].labels if label in case.task.entrances(case.problem)]
    return sorted(feasible, key=lambda label: zlib.crc32(f"{case.key} {label}".encode()))[:2]


def _instruction(case: Case, opening: str) -> str:
    usual_spelling, *_ = case.task.entrances(case.problem)[opening]
    return INSTRUCTION.format(opening=usual_spelling.strip())
