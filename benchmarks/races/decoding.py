"""The engine against itself: what edits, a high length limit and the choice of step cost."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.analysis.groups import thirds
from entrance_lens.engine.edits import Edit
from entrance_lens.engine.step_choice import VARIABLE
from entrance_lens.hooks import ENTRANCE, ModuleSwap, Role, Sampling, branches, sample
from entrance_lens.tasks.countdown.puzzles import held_out
from entrance_lens.tasks.roles import WholeText
from races import subjects
from races.sampling import endless
from races.subjects import BASE, RL
from races.track import Result, Run, race

ENTRANCE_CHARACTERS, PROMPTS = 32, 4


def _size() -> tuple[int, int]:
    """Rows, and the tokens of each."""
    return (64, 96) if subjects.device() == "cpu" else (256, 512)


def _writer() -> Callable[..., Run]:
    """Each prompt has many samples. They are hot, so that they part at once and share nothing."""
    (prompt, _), (rows, length) = endless(), _size()
    reading = WholeText(lambda text: Role.OTHER if len(text) > ENTRANCE_CHARACTERS else Role.FIRST_OPERAND)
    prompt = dataclasses.replace(prompt, reading=reading)
    prompts = [dataclasses.replace(prompt, key=str(number)) for number in range(PROMPTS)]

    def timed(name: str, edits: Sequence[Edit] = ()) -> Run:
        def work(_: int) -> None:
            sample(
                subjects.ours(RL), prompts, rows // PROMPTS, Sampling(temperature=3, max_new_tokens=length), edits=edits
            )

        if subjects.device() == "cpu" and os.environ.get(VARIABLE) == "compiled":
            work(0)  # Compiles.
        return race(name, work, 1, counts_products=False)

    return timed


def _speeds(*runs: Run) -> str:
    return "; ".join(f"{run.name}: {np.prod(_size()) / run.seconds:,.0f} tokens a second" for run in runs)


def edited() -> dict[str, Result]:
    base, blocks = subjects.ours(BASE), subjects.ours(RL).network.blocks
    timed, late = _writer(), branches(thirds(blocks)["late"])
    plain, swapped = timed("no edit"), timed("swap", [ModuleSwap(base, late, [Role.PROMPT, *ENTRANCE])])
    return {"swapped_sampling": Result(swapped, [plain], _speeds(swapped, plain))}


def compiled() -> dict[str, Result]:
    runs = []
    for step in ("compiled", "plain"):
        with mock.patch.dict(os.environ, {VARIABLE: step}):
            runs.append(_writer()(f"the {step} step"))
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
