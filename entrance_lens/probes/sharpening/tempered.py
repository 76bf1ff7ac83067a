"""RL's entrance beside the base's at many temperatures. Mere sharpening would make one of them equal to it.

In free reasoning both checkpoints are read after RL's preambles, so a change in the preamble alone counts for nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special

from entrance_lens.analysis.arms import FITTED_ARM
from entrance_lens.analysis.conditions import too_few_correct
from entrance_lens.engine.scorer import score_variants
from entrance_lens.engine.tree import Scored
from entrance_lens.hooks import Sampling, Temperature, score
from entrance_lens.measuring.batch import Batch, Step, arms_step, unedited_step
from entrance_lens.measuring.cases import Case, Tables, without_top_p
from entrance_lens.measuring.free_cases import OTHER, FreeCase
from entrance_lens.measuring.interventions import Arm
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.sharpening import sharpening_results
from entrance_lens.tasks.format import MIN_TEMPERATURE

FACTORS = 2 ** (np.arange(-16, 5) / 4)
"""Multiples of the study's temperature, from a sixteenth to two. One of them is 1."""


@torch.no_grad()
def tempered(base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Iterator[dict[str, Any]]:
    """For each problem and temperature of the base: the KL `divergence` of RL's entrance from it, without top-p.

    `same_favourite` says whether its likeliest opening is RL's, and `keeps_favourite` whether it is the one that the
    base has at the study's temperature. A problem in which RL writes no entrance has no rows.
    """
    trees = [case.entrance_tree for case in cases]
    plain = without_top_p(sampling)
    temperatures = [value for value in (sampling.temperature * FACTORS).tolist() if value >= MIN_TEMPERATURE]
    variants = [[Temperature(value)] for value in temperatures]
    of_base = {
        (temperatures[variant], index): _openings(cases[index], scored)
        for variant, index, scored in score_variants(base, trees, plain, variants)
    }
    for index, (case, scored) in enumerate(zip(cases, score(rl, trees, plain), strict=True)):
        if (of_rl := _openings(case, scored)) is None:
            continue
        usual = of_base[sampling.temperature, index]
        for temperature in temperatures:
            of_tempered = of_base[temperature, index]
            assert of_tempered is not None and usual is not None
            yield {
                "problem": case.key,
                "temperature": temperature,
                "divergence": float(special.rel_entr(of_rl, of_tempered.clip(min=1e-300)).sum()),
                "same_favourite": bool(of_tempered.argmax() == of_rl.argmax()),
                "keeps_favourite": bool(of_tempered.argmax() == usual.argmax()),
            }


def _openings(case: Case, scored: Scored) -> np.ndarray | None:
    """The probability of each candidate, given that one is written."""
    if isinstance(case, FreeCase) and not case.weights[-1].any():
        return None
    access = case.access(scored.logprobs.clamp(min=-600))[-1].numpy()
    access = access[np.array(case.entrances.labels) != OTHER]
    return access / access.sum()


def steps(batch: Batch) -> Iterator[Step]:
    """The best temperature is fitted at the entrance, and the base is then measured at it."""
    yield Step("tempered", _fit, title="the base at other temperatures")
    run = batch.results
    if not sharpening_results.is_measured(run):
        batch.skip("sharpening", sharpening_results.NO_ENTRANCE)
    elif not too_few_correct(run):
        best = sharpening_results.best_temperature(run)
        yield unedited_step(batch)
        yield arms_step(
            batch,
            FITTED_ARM,
            f"the base at temperature {best:.2g}",
            lambda base, _: [Arm(FITTED_ARM, "", best, base, [Temperature(best)])],
            draws=1,
            temperature=best,
        )


def _fit(batch: Batch) -> Tables:
    return {"tempered": pd.DataFrame(tempered(batch.base, batch.rl, batch.cases, batch.sampling))}
