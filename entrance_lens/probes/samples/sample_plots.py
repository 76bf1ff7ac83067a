"""Coverage and pass@k against k, over training and against the length limit, and entropy along a sample."""

import numpy as np
import pandas as pd

from entrance_lens.analysis import attempts, coverage, unknown
from entrance_lens.analysis.naming import (
    UNIT_NAMES,
    coverage_name,
    is_free,
    is_one_training,
    labels_by_pattern,
    outcome_name,
    settings_line,
    unit_name,
)
from entrance_lens.drawing.panels import (
    MAX_STEPS,
    PAIR_NAMES,
    Plot,
    by_checkpoint,
    by_role_and_step,
    checkpoint_names,
    estimates,
    figure,
    panel,
)
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, is_compared, kind_of, lacks_texts
from entrance_lens.stats.intervals import mean, means_by, share
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.text.answers import through_last_whole_answer

LIMITS_SHOWN = 7
_ENDINGS = {"if the base's cut-off samples end well": BASE, "if RL's cut-off samples end well": RL}


def against_k(run: Run) -> pd.DataFrame:
    curves = coverage.curves(run)
    listed = coverage.enumerated(run)
    curves = curves[curves["k"].isin(np.geomspace(1, run.manifest["study"]["samples"], 16).round())]
    titles = {"pass": "pass@k"} | {
        unit: name for unit, name in UNIT_NAMES.items() if listed and unit_name(run, unit) == name
    }
    found = "number found" if coverage.is_a_count(run) else "coverage (share found)"
    quantities = {title: "share of problems" if key == "pass" else found for key, title in titles.items()}
    means = {
        title: by_checkpoint(run, means_by(curves, ["checkpoint", "k"], key, share)) for key, title in titles.items()
    }
    if run.manifest["study"]["samples"] == 1:  # There is no curve to draw.
        parts = [
            panel("row", table, "series", quantities[name], panel=f"{name}, k = 1").assign(series="", look="")
            for name, table in means.items()
        ]
    else:
        parts = [
            panel("curve", table, "k", quantities[name], "k (samples)", panel=name, scale="log")
            for name, table in means.items()
        ]
    return figure(*parts, note=settings_line(run))


def trajectory(run: Run) -> pd.DataFrame:
    unit = run.manifest["study"]["unit"]
    names = checkpoint_names(run)
    sampled = attempts.label_entropy(run).pivot(index="problem", columns="checkpoint", values="corrected")
    series: dict[str, dict[str, pd.DataFrame]] = {
        "entropy (nats)": {"entrance (sampled)" if labels_by_pattern(run) else "first calculation (sampled)": sampled}
    }
    if coverage.verified(run):
        series = {"pass@1 (share of samples)": {"pass@1": coverage.sampled(run, "pass", 1)}} | series
    if coverage.enumerated(run):
        covered = {coverage_name(run, counted): coverage.sampled(run, counted) for counted in (unit, "distinct")}
        series = {"number found" if coverage.is_a_count(run) else "coverage (share found)": covered} | series
    if "access" in run.tables:
        series["entropy (nats)"]["entrance (teacher-forced)"] = attempts.exact_entropy(run)
    parts = (
        panel(
            "curve" if is_one_training(run) else "row",
            estimates({names[k]: levels[k] for k in names}, share),
            "name",
            quantity,
            "checkpoint",
            series=name,
            scale="names" if is_one_training(run) else "",
        )
        for quantity, lines in series.items()
        for name, levels in lines.items()
    )
    return figure(*parts, note=settings_line(run) + attempts.note_on_missing(run))


AGAINST_K = Plot(
    "coverage",
    "Accuracy and coverage against the number of samples",
    "Unbiased estimates from the samples drawn. pass@k is the share of problems that k samples solve.",
    (),
    against_k,
    (
        (
            "families",
            "One solution has several spellings, and several ways to begin, which the paper calls families. A gap in "
            "those, with none in distinct solutions, is a change of habit and not of what gets solved.",
        ),
    ),
    applies=coverage.verified,
)

TRAJECTORY = Plot(
    "trajectory",
    "Checkpoint by checkpoint",
    "Checkpoints in the order given, each on all of its own problems. Sampled entropy has the Miller-Madow correction "
    "and leaves out samples with no entrance.",
    (),
    trajectory,
    (("access", "The teacher-forced one is over all candidate openings, without top-p."),),
    applies=lambda run: not lacks_texts(run) and (is_compared(run) or kind_of(run) == "scored"),
)


def always_solved(run: Run) -> pd.DataFrame:
    study = run.manifest["study"]
    names = checkpoint_names(run)
    half = study["samples"] // 2
    parts = []
    quantity = f"coverage@{half} of {unit_name(run, study['unit'])}"
    groups = {"all problems": coverage.sampled(run, study["unit"], half), "always solved": coverage.always_solved(run)}
    for group, table in groups.items():
        means = estimates({names[k]: table[k] for k in names}, share)
        parts.append(panel("bar", means, "name", quantity, "checkpoint", series=f"{group} ({len(table)})"))
    return figure(*parts, note=settings_line(run))


ALWAYS_SOLVED = Plot(
    "always_solved",
    "Problems that every checkpoint solves",
    "A fall on these problems cannot come from problems that were lost altogether. They are chosen on half of the "
    "samples and judged on the other half.",
    (),
    always_solved,
    applies=lambda run: is_compared(run) and not coverage.always_solved(run).empty,
)


def _has_lengths(run: Run) -> bool:
    return is_compared(run) and coverage.verified(run) and is_free(run) and "tokens" in run.table("samples")


def _within(run: Run, limit: int) -> Run:
    """The run under a lower limit. A sample that ran on after its answer needed only the tokens up to there."""
    samples = run.table("samples")
    needed = samples["tokens"].astype(float)
    for row in samples[samples["truncated"] & samples["correct"]].itertuples():
        answered = through_last_whole_answer(row.completion, starts_in_a_thought=False) or row.completion
        needed[row.Index] *= len(answered) / len(row.completion)
    cut = needed > limit
    reasons = samples["reason"].mask(cut, Reason.TRUNCATED.value)
    return run.with_tables({"samples": samples.assign(correct=samples["correct"] & ~cut, reason=reasons)})


def against_the_limit(run: Run) -> pd.DataFrame:
    lengths = run.table("samples")["tokens"]
    limits = np.unique(np.geomspace(max(1, lengths.quantile(0.1)), lengths.max(), LIMITS_SHOWN).round().astype(int))
    measures = {name: measure for name, measure in coverage.solving_outcomes(run).items() if name != coverage.PASS_AT_K}
    measures = measures if len(measures) > 1 else coverage.solving_outcomes(run)
    rows = []
    for limit in limits.tolist():
        within = _within(run, limit)
        for outcome, measure in measures.items():
            keys = {"limit": limit, "panel": outcome_name(run, outcome), "y_axis": "gap, base minus RL"}
            gap = mean(coverage.sampled_gap(within, measure))
            rows.append(keys | {"series": "within the limit", "look": "muted"} | vars(gap))
            for series, label in _ENDINGS.items():
                gap = mean(coverage.sampled_gap(unknown.at_best(within, label), measure))
                rows.append(keys | {"series": series, "look": label, "estimate": gap.estimate, "n": gap.n})
        samples = within.table("samples")
        cut_off = coverage.by_problem(samples, unknown.flags(samples))
        keys = {"limit": limit, "panel": "cut off", "y_axis": "share of the samples"}
        rows += [
            keys | {"series": name, "look": label} | vars(share(cut_off[label])) for label, name in PAIR_NAMES.items()
        ]
    panels = pd.DataFrame(rows).groupby(["panel", "y_axis"], sort=False)
    curves = (
        panel("curve", table, "limit", y_axis, "length limit (tokens)", scale="log") for (_, y_axis), table in panels
    )
    return figure(*curves, note=settings_line(run))


AGAINST_THE_LIMIT = Plot(
    "length_limit",
    "The gap against the length limit",
    "What the same samples give under lower limits. The coloured curves bound the gap: they let one checkpoint's "
    "cut-off samples end in its rarest solutions. Where they lie on both sides of zero, the limit decides the result.",
    (),
    against_the_limit,
    applies=_has_lengths,
)


def entropy(run: Run) -> pd.DataFrame:
    table = run.table("entropy").eval("total = entropy * tokens")
    quantity = "next-token entropy (nats)"
    return by_role_and_step(
        run, table, quantity, lambda means: by_checkpoint(run, means, pair_only=True), settings_line(run), share
    )


ENTROPY = Plot(
    "entropy",
    "Entropy by position",
    f"The entropy that each token was drawn from, along each checkpoint's own samples (the first {MAX_STEPS} tokens on "
    "the right). A role or step is averaged over the problems that reach it.",
    ("entropy",),
    entropy,
)
