"""Did the entrance change more than later choices?"""

import pandas as pd

from entrance_lens.analysis import conditions
from entrance_lens.analysis.claim import Claim, Contrasts, Effects, means_of
from entrance_lens.analysis.conditions import worded
from entrance_lens.analysis.naming import words
from entrance_lens.drawing.panels import Plot, by_role_and_step
from entrance_lens.probes.probe import LAYERS_IN_FREE_TEXT, LISTED_SOLUTIONS, ONE_SET_OF_LAYERS, Deferred, Probe
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived, is_compared
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate, mean, ratio
from entrance_lens.tasks.roles import ENTRANCE, LATER_CHOICES, Role


@derived
def shift(run: Run) -> pd.DataFrame:
    """Keyed by problem, step and role: tokens per solution, and RL minus base NLL summed over them."""
    table = run.table("likelihood").set_index(["checkpoint", "problem", "step", "role"]).sort_index()
    return table.loc[RL].assign(shift=table.loc[RL, "nll"] - table.loc[BASE, "nll"]).drop(columns="nll").reset_index()


def shift_by_group(run: Run) -> pd.DataFrame:
    """[problem, (`shift` or `per_token`, group)] for the entrance and for sets of later tokens."""
    table = shift(run)
    groups = {
        "entrance": table["role"].isin(ENTRANCE),
        "later_choices": table["role"].isin(LATER_CHOICES),
        "second_opening": table["role"] == Role.SECOND_OPENING,
        "first_retry": table["role"] == Role.RETRY,
        "all_later": ~table["role"].isin([*ENTRANCE, Role.RETRY]),
    }
    columns = pd.MultiIndex.from_product([["shift", "per_token"], list(groups)])
    sums = pd.concat({name: table[rows].groupby("problem")[["shift", "tokens"]].sum() for name, rows in groups.items()})
    return sums.assign(per_token=sums["shift"] / sums["tokens"]).unstack(0).reindex(columns=columns)


def shift_ratios(run: Run) -> dict[str, Estimate]:
    table = shift_by_group(run)
    per_token = table["per_token"]
    summed = table["shift"]
    retry = ratio(per_token["entrance"], per_token["first_retry"])
    return {
        "per_token_against_all_later": ratio(per_token["entrance"], per_token["all_later"]),
        "summed_against_all_later": ratio(summed["entrance"], summed["all_later"]),
        "per_token_against_later_choices": ratio(per_token["entrance"], per_token["later_choices"]),
        "per_token_against_second_opening": ratio(per_token["entrance"], per_token["second_opening"]),
    } | ({"per_token_against_first_retry": retry} if retry.n else {})


def entrance_shift(run: Run) -> Contrasts:
    shift = shift_by_group(run)["per_token"]
    controls = {"later choices": shift["later_choices"]}
    if shift["first_retry"].count() >= MIN_PROBLEMS:
        controls["first retry"] = shift["first_retry"]
    return {f"nats a token, entrance minus {name}": shift["entrance"] - later for name, later in controls.items()}


def _shifts(run: Run) -> Effects:
    shift = shift_by_group(run)["per_token"]
    found = {"nats a token at the entrance": shift["entrance"], "at later choices": shift["later_choices"]}
    return means_of(found | ({"at the first retry": shift["first_retry"]} if shift["first_retry"].count() else {}))


def _finding(run: Run) -> str:
    per_token = shift_by_group(run)["per_token"]
    retry = mean(per_token["first_retry"])
    against_all_later = shift_ratios(run)["per_token_against_all_later"]
    return (
        f"The log-probability of the listed solutions, base minus RL, is "
        f"{mean(per_token['entrance']):+.2f} nats a token at the entrance, {mean(per_token['later_choices']):+.2f} at "
        f"later choices, and {mean(per_token['all_later']):+.2f} over all later tokens."
        + (f" The first is {against_all_later:.1f} times the last." if against_all_later.excludes_zero else "")
        + (f" At the first retry's opening it is {retry:+.2f}." if retry.n else "")
    )


def shift_figure(run: Run) -> pd.DataFrame:
    table = shift(run).rename(columns={"shift": "total"}).assign(checkpoint="")
    table["step"] = table["step"].mask(table["role"] == Role.RETRY, -1)  # A retry is no step of a solution.
    note = f"{run.manifest['problems']['studied']} problems, all enumerated solutions, temperature 1"
    return by_role_and_step(run, table, "log-probability, base minus RL (nats a token)", lambda means: means, note)


SHIFT = Plot(
    "shift",
    "Likelihood shift by position",
    "Above zero, RL finds the enumerated solutions less likely than the base does. Computed and other tokens "
    "are forced and can hardly shift, so the fair comparison for the entrance is with the later choices.",
    ("likelihood",),
    shift_figure,
    applies=is_compared,
)


def _beside(run: Run) -> Effects:
    per_token = shift_by_group(run)["per_token"]
    return {
        f"nats a token, entrance minus {words(group)}": mean(per_token["entrance"] - per_token[group])
        for group in ("second_opening", "all_later")
    }


ENTRANCE_SHIFT = Claim(
    "entrance_shift",
    worded("Where {entrance_unit} are lost, the likelihood shifts more a token at the entrance than at later choices."),
    entrance_shift,
    probe="likelihood",
    unless=conditions.no_lost_entrances,
    figure="shift",
    question="Did the entrance change more than later choices?",
    effects=_shifts,
    beside=_beside,
    caveats=conditions.caveats_on_entrances,
)
MEASURE = Deferred("entrance_lens.probes.likelihood.likelihood_measure")
LIKELIHOOD = Probe(
    "likelihood",
    lambda batch: MEASURE.likelihood(batch.model, batch.cases),
    tables={"likelihood": "problem step role tokens nll"},
    settings=(),
    requires=(LISTED_SOLUTIONS, LAYERS_IN_FREE_TEXT),
    section="The entrance",
    plots=[SHIFT],
    claims=[ENTRANCE_SHIFT],
    tells=lambda run: is_compared(run) and "likelihood" in run.tables,
    finding=_finding,
    summary=lambda run: {"shift_ratios": {name: vars(found) for name, found in shift_ratios(run).items()}},
)
EXAMPLES = Probe(
    "examples",
    lambda batch: MEASURE.examples(batch.base, batch.rl, batch.cases, MEASURE.first_samples(batch.results)),
    of="pair",
    tables={"examples": "checkpoint problem sample tokens shift"},
    reads_trees=False,
    requires=(ONE_SET_OF_LAYERS,),
    shifts=lambda run: run.table("examples"),
)
PROBES = [LIKELIHOOD, EXAMPLES]
