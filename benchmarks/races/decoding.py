"""The engine against itself: what edits, a high length limit and the choice of step cost."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np
import torch

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.analysis.maps.groups import holds
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.sampling.step_choice import VARIABLE
from entrance_lens.hooks import ENTRANCE, ROLES, Gates, ModuleSwap, Role, Sampling, branches, sample
from entrance_lens.tasks.countdown.generator import held_out
from races import subjects
from races.sampling import endless
from races.subjects import BASE, RL
from races.track import Result, Run, race

ENTRANCE_CHARACTERS, PROMPTS = 32, 4


def _size() -> tuple[int, int]:
    """Rows, and the tokens of each."""
    return (64, 96) if subjects.device() == "cpu" else (256, 512)


def _writer(role_before: Role) -> Callable[..., Run]:
    """As in a map, each prompt has many samples. They are hot, so that they part at once and share nothing."""
    (prompt, _), (rows, length) = endless(), _size()
    prompt = dataclasses.replace(
        prompt,
        role_after=lambda text: Role.OTHER if len(text) > ENTRANCE_CHARACTERS else role_before,
        is_settled=lambda text: len(text) > ENTRANCE_CHARACTERS,
    )
    prompts = [dataclasses.replace(prompt, key=str(number)) for number in range(PROMPTS)]

    def timed(name: str, edits: Sequence[Edit] = ()) -> Run:
        def work(_: int) -> None:
            sample(
                subjects.ours(RL), prompts, rows // PROMPTS, Sampling(temperature=3, max_new_tokens=length), edits=edits
            )

        if subjects.device() != "cpu" or os.environ.get(VARIABLE) == "compiled":
            work(0)  # Compiles.
        return race(name, work, 1, counts_products=False)

    return timed


def _speeds(*runs: Run) -> str:
    return "; ".join(f"{run.name}: {np.prod(_size()) / run.seconds:,.0f} tokens a second" for run in runs)


def edited() -> dict[str, Result]:
    base, blocks = subjects.ours(BASE), subjects.ours(RL).network.blocks
    thirds, sites = [tuple(third.tolist()) for third in np.array_split(np.arange(blocks), 3)], branches(range(blocks))
    at_entrance, in_text = _writer(Role.FIRST_OPERAND), _writer(Role.PREAMBLE)
    plain = at_entrance("no edit")
    runs = {"swapped_sampling": at_entrance("swap", [ModuleSwap(base, branches(thirds[2]), [Role.PROMPT, *ENTRANCE])])}

    chosen = torch.rand(PROMPTS, 3, len(ROLES), generator=torch.manual_seed(0)) < 0.5
    gates = chosen[:, [next(n for n, third in enumerate(thirds) if holds(third, site.block)) for site in sites]].float()
    runs["map_step_mixed"] = in_text("each prompt its own gates", [Gates(base, sites, gates)])
    gates[:, :, ROLES.index(Role.OTHER)] = torch.tensor([float(holds(thirds[1], site.block)) for site in sites])
    runs["map_step"] = in_text("alike after the entrance", [Gates(base, sites, gates)])
    return {name: Result(run, [plain], _speeds(run, plain)) for name, run in runs.items()}


def compiled() -> dict[str, Result]:
    runs = []
    for step in ("compiled", "plain"):
        with mock.patch.dict(os.environ, {VARIABLE: step}):
            runs.append(_writer(Role.FIRST_OPERAND)(f"the {step} step"))
    return {"compiled_step": Result(runs[0], runs[1:], _speeds(*runs))}


def high_limit() -> dict[str, Result]:
    """The organism writes about 20 tokens, whatever the limit."""
    model, task = el.load_checkpoint("organism:base", device="cpu"), el.Countdown(el.load_format("steps"))
    prompts = [hooks.make_prompt(task, problem, model) for problem in held_out(task, 32, seed=0)]

    def under(limit: int) -> Run:
        def work(_: int) -> list[tuple[int, ...]]:
            with hooks.memory_budget(0.2):
                return [
                    one.ids[:40] for own in sample(model, prompts, 64, Sampling(max_new_tokens=limit)) for one in own
                ]

        return race(f"a limit of {limit:,}", work, 3)

    high, tight = under(16_000), under(40)
    same = np.mean([ours == theirs for ours, theirs in zip(high.outputs[0], tight.outputs[0], strict=True)])
    return {"high_limit": Result(high, [tight], f"{same:.1%} of the samples are the same")}
