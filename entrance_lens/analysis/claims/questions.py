"""Each built-in claim as a question, with the effects that a reader expects beside its answer.

A verdict rests on contrasts, which are differences from a bar. These are the plain quantities behind them.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd

from entrance_lens.analysis.claims.claims import whole_solution_unit, wording
from entrance_lens.analysis.maps.groups import group_name
from entrance_lens.analysis.measures import arms, coverage, entrances, families, judgement, sharpening
from entrance_lens.analysis.statistics.intervals import Estimate, mean, share
from entrance_lens.analysis.windows import paper_windows, thirds
from entrance_lens.runs.store import BASE, Run

ANSWERS = {
    "supported": "yes",
    "contradicted": "no",
    "inconclusive": "unclear",
    "not_applicable": "does not apply",
    "not_measured": "not measured",
}
Effects = Mapping[str, Estimate]


class Question(NamedTuple):
    text: str
    """With slots, which `question` fills."""
    effects: Callable[[Run], Effects]
    """The first is the main one."""


def window_names(run: Run) -> dict[str, str]:
    """The blocks of `early`, `middle`, `late` and `paper`, where the model is known."""
    if "model" not in run.manifest:
        return {"late": "the last third"}
    blocks = run.manifest["model"]["blocks"]
    windows = thirds(blocks) | {"paper": paper_windows(blocks)["paper"]}
    return {name: group_name(tuple(window)) for name, window in windows.items()}


def _means(values: Mapping[str, pd.Series]) -> Effects:
    return {name: mean(own) for name, own in values.items()}


def _coverage_change(run: Run) -> Effects:
    name = "solutions found" if coverage.is_a_count(run) else "predicted " * coverage.is_exact(run) + "coverage"
    return {f"{name}, base minus RL": judgement.loss(run).gap}


def _starting_or_finishing(run: Run) -> Effects:
    parts = families.loss_split(run)
    return _means({"coverage lost by not starting": parts["access"], "by not finishing": parts["execution"]})


def _shifts(run: Run) -> Effects:
    shift = entrances.shift_by_group(run)["per_token"]
    found = {"nats a token at the entrance": shift["entrance"], "at later choices": shift["later_choices"]}
    return _means(found | ({"at the first retry": shift["first_retry"]} if shift["first_retry"].count() else {}))


def _forced(run: Run) -> Effects:
    rates = families.low_access(run)
    columns = {"finished by RL, once started": "rl_forced", "by the base": "base_forced", "by chance": "chance"}
    return {name: share(rates[column]) for name, column in columns.items()}


def _best_prompt(run: Run) -> Effects:
    _, gains = arms.split(run, arms.change(run, run.manifest["study"]["unit"]))
    best = gains["prompt", *arms.best_prompt(run)]
    return _means({"coverage from the best prompt": best, "from the base": gains[BASE, "", 0.0]})


def _windows(run: Run) -> Effects:
    alpha, names = run.manifest["study"]["alpha"], window_names(run)
    gains = arms.change(run, arms.diversity_measure(run))["blend"].xs(alpha, axis=1, level="value")
    found = {f"{wording(run)['measure']} from {names['late']}": gains["late"]}
    found |= {f"from the {window} third": gains[window] for window in ("middle", "early")}
    found |= {f"from the paper's window, {names['paper']}": gains["paper"]} if "paper" in gains else {}
    return _means(found | {"pass@1 gained by the late blend": arms.change(run, "pass_at_1")["blend", "late", alpha]})


def _by_temperature(run: Run) -> Effects:
    return {"share that a temperature explains": sharpening.explained(run)["entrance_explained"]}


def _one_choice(run: Run) -> Effects:
    gains = arms.change(run, whole_solution_unit(run))["base_logits"]
    _, control = gains.columns.get_level_values("window")
    return _means({"coverage from the entrance": gains["entrance", 1.0], f"from the {control}": gains[control, 1.0]})


def _repair(run: Run) -> Effects:
    measures = {"coverage gained over RL": run.manifest["study"]["unit"], "pass@1 gained over RL": "pass_at_1"}
    chosen = ("blend", *arms.best_blend(run))
    return _means({name: arms.split(run, arms.change(run, own))[1][chosen] for name, own in measures.items()})


QUESTIONS = {
    "coverage_falls": Question("Does RL find fewer {solutions}?", _coverage_change),
    "access_not_execution": Question("Are {entrance_unit} lost mostly by not starting?", _starting_or_finishing),
    "entrance_shift": Question("Did the entrance change more than later choices?", _shifts),
    "open_inside": Question("Can RL still finish the ways to begin it lost?", _forced),
    "prompting_fails": Question("Does asking for variety fail to help?", _best_prompt),
    "late_layers": Question("Does blending the late blocks restore most?", _windows),
    "beyond_sharpening": Question("Is RL more than the base at a lower temperature?", _by_temperature),
    "entrance_beats_midway": Question("Does mending the entrance beat a later choice?", _one_choice),
    "free_repair": Question("Can a blend restore coverage and keep accuracy?", _repair),
}


def question(run: Run, claim: str) -> str:
    words = wording(run)
    return QUESTIONS[claim].text.format(**words, solutions=str(words["unit"]).removeprefix("distinct "))
