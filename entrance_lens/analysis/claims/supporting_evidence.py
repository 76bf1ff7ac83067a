"""What is shown beside a verdict and does not decide it: subsets, other directions, and matched baselines."""

import pandas as pd

from entrance_lens.analysis.claims import claims, conditions
from entrance_lens.analysis.measures import arms, baselines, coverage, entrances, equal_accuracy, families, sharpening
from entrance_lens.analysis.naming import UNIT_NAMES, words
from entrance_lens.analysis.statistics.intervals import Estimate, mean
from entrance_lens.runs.store import BASE, Run, derived

_EXPLAINED = {
    "entrance_explained": "share of the change at the entrance that the temperature explains",
    "loss_explained": "share of the lost {measure} that it explains",
    "pass_at_1_explained": "share of the change in pass@1 that it explains",
    "new_favourite": "share of problems where RL's favourite opening is not the base's",
    "new_favourite_by_temperature": "share where the temperature alone changes the favourite",
}


@derived
def beside(run: Run) -> dict[str, dict[str, Estimate]]:
    """By claim."""
    found = {claim: {name: mean(values) for name, values in own.items()} for claim, own in _by_problem(run).items()}
    wording = claims.wording(run)
    if "blend" in arms.kinds(run):
        leads = baselines.leads(run).items()
        found["late_layers"] |= {f"late minus {name}, at the same pass@1: {wording['measure']}": x for name, x in leads}
    if sharpening.is_measured(run):
        explained = sharpening.explained(run).items()
        found["beyond_sharpening"] = {_EXPLAINED[key].format(**wording): value for key, value in explained}
    return found


def _by_problem(run: Run) -> dict[str, dict[str, pd.Series]]:
    rows, unit = {}, run.manifest["study"]["unit"]
    if coverage.enumerated(run):
        rows["coverage_falls"] = {
            "at equal numbers of correct samples, base minus RL": equal_accuracy.coverage_gap(run, unit),
            **{
                f"{name}, base minus RL": coverage.gap(coverage.judged(run, other))
                for other, name in UNIT_NAMES.items()
                if other != unit and coverage.has_texts(run)
            },
            "always-solved problems, at half the samples": coverage.gap(coverage.always_solved(run)),
        }
        if coverage.is_exact(run):
            sampled = coverage.sampled(run, unit)
            rows["coverage_falls"]["sampled coverage, base minus RL"] = coverage.gap(sampled)
    if "access" in run.tables and coverage.has_texts(run):
        rates, parts = families.low_access(run), families.loss_split(run)
        rows["access_not_execution"] = {f"{name}'s part of the loss": parts[name] for name in ("access", "execution")}
        rows["access_not_execution"]["the part of samples with no entrance"] = parts["no entrance"]
        rows["open_inside"] = {name: rates[key] for key, name in families.RATE_NAMES.items()}
    if "likelihood" in run.tables:
        shift = entrances.shift_by_group(run)["per_token"]
        rows["entrance_shift"] = {
            f"nats a token, entrance minus {words(group)}": shift["entrance"] - shift[group]
            for group in ("second_opening", "all_later")
        }
    if "blend" in arms.kinds(run):
        rows["late_layers"] = _simpler_remedies(run) | (_other_windows(run) if "induce" in arms.kinds(run) else {})
    if "base_logits" in arms.kinds(run) and "arm_samples" in run.tables:
        reached = conditions.reached(run).items()
        rows["entrance_beats_midway"] = {f"share of samples rewound to the {at}": own for at, own in reached}
    return rows


def _simpler_remedies(run: Run) -> dict[str, pd.Series]:
    """As they were measured, whatever their accuracy."""
    alpha, rows = run.manifest["study"]["alpha"], {}
    measures = {arms.diversity_measure(run): claims.wording(run)["measure"], "pass_at_1": "pass@1"}
    for measure, label in measures.items():
        change = arms.complete(run, arms.change(run, measure))
        for kind, window, value in change:
            lead = change["blend", "late", alpha] - change[kind, window, value]
            if (kind, window, value) == ("blend", "all", alpha):
                rows[f"late minus the all-layers blend at the same alpha: {label}"] = lead
            elif kind == sharpening.FITTED_ARM:
                rows[f"late minus the base at its best-fitting temperature: {label}"] = lead
    return rows


def _other_windows(run: Run) -> dict[str, pd.Series]:
    gains = arms.change(run, arms.diversity_measure(run))
    late, rows = gains["blend", "late", run.manifest["study"]["alpha"]], claims.paper_window(run)
    for (window, alpha), rival in gains.get("equal_distance", pd.DataFrame()).items():
        rows[f"late minus {window} third at equal weight distance (alpha {alpha:.2f})"] = late - rival
    taken = gains["induce"].droplevel("value", axis=1).rsub(gains[BASE, "", 0.0], axis=0)
    return rows | {f"induce: late minus {name} third": taken["late"] - taken[name] for name in ("early", "middle")}
