"""Pass@k, coverage@k and the other outcomes of each problem."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.estimators import found_within_strata, label_entropies, predicted_found, strata
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import UNITS

POOLED = "found_by_samples"
"""A column of pooled solutions: whether only the samples make one known."""
LEAST_LISTED = 0.95
"""Exact sums miss a correct sample in an unlisted spelling. They decide only if they count this share of them."""
MEASURES = ("pass", *UNITS, "any_order")
"""`any_order` counts a family as covered once a solution that it can write is found, whatever its opening."""
COVERAGE, PASS_AT_1, PASS_AT_K, LENGTH, CUT_OFF = "coverage", "pass_at_1", "pass_at_k", "length", "cut_off"
MEAN_OUTCOMES = {PASS_AT_1: "correct", LENGTH: "tokens", CUT_OFF: "truncated"}
"""The outcomes that are the mean of a column."""
Outcome = str | Callable[[Any, str], float]
"""A name, or the user's function of a problem and a completion's text."""


def coverage_curves(samples: pd.DataFrame, solutions: pd.DataFrame, by: str = "checkpoint") -> pd.DataFrame:
    """Keyed by `by`, problem and k, for every k up to the samples drawn; one column for each of `MEASURES`.

    Coverage is a share of the problem's listed solutions, and a problem with none has pass@k alone. Where the members
    of a thicket (a set of adapters) took turns to write the samples, each member gets an equal share of the k.

    Where the solutions are pooled from samples, one from outside the pool counts too, or the checkpoints that made the
    pool would be favoured. It is still a share of the pool, so it can exceed 1.
    """
    listed: dict[str, set[tuple[str, str, str]]] = {}
    for problem, *units in solutions.reindex(columns=["problem", *UNITS]).itertuples(index=False):
        listed.setdefault(problem, set()).add(tuple(units))
    correct = samples["correct"].to_numpy()
    labels = {unit: pd.factorize(samples[unit].fillna("")) for unit in UNITS}
    names = {unit: labels[unit][1].to_numpy(object) for unit in UNITS}
    groups = samples.groupby([by, "problem"], sort=False).indices
    curves = []
    by_member = strata(samples)

    def hits(rows: np.ndarray, units: set[tuple[str, str, str]]) -> list[list[int]]:
        """For each of `MEASURES`, how many of these samples found each thing that it counts."""
        right = rows[correct[rows]]
        found = {unit: Counter(names[unit][labels[unit][0][right]]) for unit in UNITS}
        each = [
            [found[u][label] for label in sorted({labels_of_one[i] for labels_of_one in units} - {""})]
            for i, u in enumerate(UNITS)
        ]
        any_order: Counter[str] = Counter()
        for family, distinct in sorted({(family, distinct) for family, _, distinct in units if family}):
            any_order[family] += found["distinct"][distinct]
        return [[len(right)], *each, list(any_order.values())]

    for (_, problem), rows in groups.items():
        members = by_member(rows)
        pool = listed.get(problem, set())
        units = pool
        if pool and POOLED in solutions:
            units = pool | set(zip(*(names[unit][labels[unit][0][rows[correct[rows]]]] for unit in UNITS), strict=True))
        measures = zip(*(hits(of_member, units) for of_member in members), strict=True)
        found = np.stack([_mean_found(hits_by_member, members.shape[1]) for hits_by_member in measures], 1)
        if units is not pool:
            times_the_pool = {unit: _label_count(units, unit) / (_label_count(pool, unit) or np.nan) for unit in UNITS}
            times_the_pool |= {"pass": 1, "any_order": times_the_pool["family"]}
            found *= [times_the_pool[measure] for measure in MEASURES]
        curves.append(np.column_stack([np.arange(len(rows)) + 1, found]))
    keys = pd.DataFrame(list(groups), columns=[by, "problem"])
    keys = keys.loc[keys.index.repeat(list(map(len, curves)))].reset_index(drop=True)
    return keys.join(pd.DataFrame(np.concatenate(curves), columns=["k", *MEASURES]).astype({"k": int}))


def _label_count(solutions: set[tuple[str, str, str]], unit: str) -> int:
    """How many there are in this unit. Each has a label for each of `UNITS`, which may be empty."""
    return len({labels[UNITS.index(unit)] for labels in solutions} - {""})


def pooled_solutions(known: Collection[str], samples: pd.DataFrame) -> list[dict[str, Any]]:
    """One problem's rows of the table `solutions`, where its task names solutions and cannot list their texts."""
    found = samples.loc[samples["canonical"].notna() & samples["correct"], ["family", "canonical"]].fillna("")
    pairs = set(found.itertuples(index=False, name=None))
    pairs |= {("", name) for name in set(known) - set(found["canonical"])}
    return [
        {"text": name, "family": family, "canonical": name, "distinct": name, POOLED: name not in known}
        for family, name in sorted(pairs)
    ]


def _mean_found(hits: Sequence[list[int]], samples_a_member: int) -> np.ndarray:
    """For each k, the share of the solutions that k samples are expected to find. `hits` is [member, solution]."""
    if not hits[0]:
        return np.full(len(hits) * samples_a_member, np.nan)
    return found_within_strata(np.transpose(hits), samples_a_member).mean(axis=0)


def at_all_samples(samples: pd.DataFrame, solutions: pd.DataFrame) -> pd.DataFrame:
    """[problem, measure] for one model's samples: pass@1, pass@k, each coverage and first-calculation entropy."""
    curves = coverage_curves(samples.assign(checkpoint=""), solutions).rename(columns={"pass": "pass_at_k"})
    last = curves.groupby("problem", sort=False)[[*UNITS, "pass_at_k"]].last()
    accuracy = samples.groupby("problem")["correct"].mean()
    return last.assign(
        pass_at_1=accuracy, entropy=label_entropies(samples, ["problem"], "first_calculation")["corrected"]
    )


def verified(run: Run) -> bool:
    """Whether the task has a verifier, so that accuracy is defined."""
    return not (run.table("samples")["reason"] == Reason.NOT_VERIFIED).any()


def enumerated(run: Run) -> bool:
    """Whether coverage is defined. If not, the study's unit is the entropy of the first calculation."""
    return run.manifest["study"]["unit"] != "entropy"


def has_texts(run: Run) -> bool:
    """Whether the task lists its solutions as texts, which can be forced and scored."""
    return enumerated(run) and not run.manifest["study"].get("pooled")


def solutions(run: Run) -> pd.DataFrame:
    return run.table("solutions") if enumerated(run) else pd.DataFrame()


@derived
def is_a_count(run: Run) -> bool:
    """Whether coverage is a number of solutions. A share of only those that the samples found would mean nothing."""
    known = solutions(run) if "solutions" in run.tables else pd.DataFrame()
    return POOLED in known and bool(known.empty or known[POOLED].any())


def by_problem(samples: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """[problem, checkpoint]: the mean of a value that each sample has."""
    return values.groupby([samples["problem"], samples["checkpoint"]]).mean().unstack()


def in_its_units(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """Tables store coverage as a share of each problem's known solutions. This gives the counts, where it is one."""
    if not is_a_count(run):
        return table
    known = solutions(run).replace("", None).groupby("problem")[list(UNITS)].nunique()
    unsolved = table.get("pass", table.get("pass_at_1")) == 0
    counts = {unit: table[unit] * table["problem"].map(known[unit]) for unit in UNITS if unit in table}
    return table.assign(**{unit: count.mask(count.isna() & unsolved, 0.0) for unit, count in counts.items()})


@derived
def curves(run: Run) -> pd.DataFrame:
    return in_its_units(run, coverage_curves(run.table("samples"), solutions(run)))


@derived
def sampled(run: Run, measure: str, k: int | None = None) -> pd.DataFrame:
    """[problem, checkpoint]: a measure at k, which is the number of samples drawn unless it is given."""
    if measure == "entropy":
        entropies = label_entropies(run.table("samples"), ["problem", "checkpoint"], "first_calculation")
        return entropies["corrected"].unstack()
    table = curves(run)
    at_k = table[table["k"] == (k or run.manifest["study"]["samples"])]
    return at_k.pivot(index="problem", columns="checkpoint", values=measure).reindex(
        columns=table["checkpoint"].unique()
    )


def sampled_outcome(run: Run, measure: str) -> pd.DataFrame:
    """As `sampled`, by the names that an intervention's measures have."""
    if measure in ("pass_at_1", "pass_at_k"):
        return sampled(run, "pass", 1) if measure == "pass_at_1" else sampled(run, "pass")
    return sampled(run, measure)


@derived
def predicted(run: Run, unit: str) -> pd.DataFrame:
    """[problem, checkpoint]: coverage from exact probabilities, with the same settings as the samples."""
    table = run.table("unit_probabilities").query("unit == @unit")
    table["covered"] = predicted_found(table["probability"], run.manifest["study"]["samples"])
    return table.pivot_table(index="problem", columns="checkpoint", values="covered")


def paired(by_checkpoint: pd.DataFrame) -> pd.DataFrame:
    """The problems that have a value in both the base and RL."""
    return by_checkpoint[[BASE, RL]].dropna()


def gap(by_checkpoint: pd.DataFrame) -> pd.Series:
    """For each problem, base minus RL."""
    return by_checkpoint[BASE] - by_checkpoint[RL]


@derived
def has_exact_sums(run: Run) -> bool:
    """Whether exact probabilities are at hand, and account for the correct samples of both checkpoints."""
    if "unit_probabilities" not in run.tables or not {BASE, RL} <= set(run.table("unit_probabilities")["checkpoint"]):
        return False
    right = run.table("samples").query("correct and checkpoint in (@BASE, @RL)")
    return bool((right.groupby("checkpoint")["listed"].mean() >= LEAST_LISTED).all())


def judged(run: Run, measure: str) -> pd.DataFrame:
    """[problem, checkpoint]: what verdicts rest on. Coverage is exact if that can be had, and all else is sampled."""
    return predicted(run, measure) if measure in UNITS and has_exact_sums(run) else sampled_outcome(run, measure)


@derived
def always_solved(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]: coverage on the problems that every checkpoint solves.

    They are chosen on the even-numbered samples and judged on the odd ones, so this is coverage at half the samples.
    """
    samples = run.table("samples")
    chooses = samples["sample"] % 2 == 0
    solved = samples[chooses].groupby(["problem", "checkpoint"])["correct"].any().groupby("problem").all()
    judges = samples[~chooses & samples["problem"].map(solved)]
    if set(judges["checkpoint"].unique()) != set(samples["checkpoint"].unique()) or not enumerated(run):
        return pd.DataFrame(columns=samples["checkpoint"].unique(), dtype=float)
    table = in_its_units(run, coverage_curves(judges, run.table("solutions")))
    last = table[table["k"] == max(1, run.manifest["study"]["samples"] // 2)]
    values = last.pivot(index="problem", columns="checkpoint", values=run.manifest["study"]["unit"])
    return values.reindex(columns=samples["checkpoint"].unique())


def solving_outcomes(run: Run) -> dict[str, str]:
    """The outcomes of solving the problems that this task has, with the measure of each."""
    covered = {COVERAGE: run.manifest["study"]["unit"]} if enumerated(run) else {}
    return covered | ({PASS_AT_1: PASS_AT_1, PASS_AT_K: PASS_AT_K} if verified(run) else {})


def sampled_gap(run: Run, measure: Outcome) -> pd.Series:
    """For each problem, base minus RL, from the two checkpoints' samples alone.

    The measure is an outcome's name or function. Coverage goes by the name of its unit, such as `distinct`.
    """
    if isinstance(measure, str) and measure not in (LENGTH, CUT_OFF):
        return gap(sampled_outcome(run, measure))
    samples = run.table("samples")
    return gap(by_problem(samples, sample_values(run, measure, samples)))


def sample_values(run: Run, measure: Outcome, samples: pd.DataFrame) -> pd.Series:
    """Each sample's, for an outcome that is their mean. A user's function gets the problem's row, as attributes."""
    if isinstance(measure, str):
        return samples[MEAN_OUTCOMES[measure]].astype(float)
    problems = {}
    for row in run.table("problems").to_dict("records"):
        fields = {
            name: tuple(value.tolist()) if isinstance(value, np.ndarray) else value for name, value in row.items()
        }
        problems[row["problem"]] = SimpleNamespace(**fields | {"key": row["problem"]})
    values = [measure(problems[key], text) for key, text in zip(samples["problem"], samples["completion"], strict=True)]
    for value in values:
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(f"An outcome must give each sample a finite number, and it gave {value!r}.")
    return pd.Series(values, samples.index, float)
