"""Accuracy, coverage and the majority vote in a study of training methods."""

from collections.abc import Mapping

import pandas as pd

from entrance_lens.analysis.naming import coverage_name, sampling_words, trained_coverage_name
from entrance_lens.drawing.panels import READING, Plot, figure, panel
from entrance_lens.probes.methods import method_estimates
from entrance_lens.probes.methods.method_estimates import estimates
from entrance_lens.probes.votes import vote_results
from entrance_lens.probes.votes.vote_results import CORRELATION, RELIABILITY_CAPTION, VOTE, reliability_panel
from entrance_lens.runs.manifest import BASE
from entrance_lens.runs.store import Run


def _votes(run: Run) -> bool:
    return bool(run.manifest["study"]["votes"])


def study_line(run: Run, samples: int | None = None) -> str:
    study = run.manifest["study"]
    sampling = run.manifest["experiment"]["sampling"]
    return (
        f"{len(study['seeds'])} seeds, {run.manifest['problems']['studied']} problems, "
        f"n = {samples or study['samples']}, {sampling_words(sampling)}"
    )


def by_arm(run: Run, name: str) -> pd.DataFrame:
    """A row for every arm, which is empty where the arm lacks the measure."""
    table = estimates(run)
    return table[table["measure"] == name].set_index("arm").reindex(method_estimates.arms(run)).reset_index()


def arm_rows(run: Run, quantities: Mapping[str, str]) -> pd.DataFrame:
    tables = {quantity: by_arm(run, name) for name, quantity in quantities.items()}
    parts = [
        panel("row", table, "arm", quantity) for quantity, table in tables.items() if table["estimate"].notna().any()
    ]
    return figure(*parts, note=study_line(run))


def levels(run: Run) -> pd.DataFrame:
    names = {"pass@1": "pass@1", "coverage": trained_coverage_name(run), "entrance entropy": "entrance entropy (nats)"}
    return arm_rows(run, {f"{key} against the base": f"change in {name}" for key, name in names.items()})


def frontier(run: Run) -> pd.DataFrame:
    numbered = {arm: f"{n} {arm}" for n, arm in enumerate(method_estimates.arms(run), 1)}
    paths = list[pd.DataFrame]()
    for arm, name in numbered.items():
        x, y = (
            method_estimates.along(run, arm, key).mean(axis=(1, 2)) for key in ("pass_at_1", method_estimates.unit(run))
        )
        if x[-1] >= 0.75 * x[0] or not paths:
            paths.append(pd.DataFrame({"x": x, "estimate": y, "series": name, "look": "numbered"}))
    starts = pd.concat([path[:1] for path in paths]).drop_duplicates("x").assign(series="base", look="ring")
    level = method_estimates.matched_level(run, next(iter(numbered)))
    both = pd.concat(paths)
    line = pd.DataFrame(
        {"x": level, "estimate": both["estimate"].agg(["min", "max"]), "series": "matched pass@1", "look": "guide"}
    )
    matched = by_arm(run, "matched coverage")
    matched["arm"] = matched["arm"].map(numbered) + matched["estimate"].isna().map({True: " (not reached)", False: ""})
    return figure(
        panel("point", pd.concat([both, starts, line]), "x", trained_coverage_name(run), "pass@1"),
        panel("row", matched, "arm", f"{trained_coverage_name(run)} at matched pass@1"),
        note=study_line(run),
    )


def layers(run: Run) -> pd.DataFrame:
    table = estimates(run)
    table = table[table["measure"].str.startswith("gap in ")]
    table = table.assign(y=table["arm"], layer=table["measure"].str.removeprefix("gap in "), scale="downward")
    of_coverage = "solutions" in run.tables and run.manifest["experiment"]["finite"]
    gap = f"predicted {coverage_name(run)}" if of_coverage else "entrance entropy"
    cells = panel("cell", table, "layer", f"{gap}, base minus the arm", "layer")
    return figure(cells, note=f"{len(run.manifest['study']['seeds'])} seeds, {table['n'].max()} problems, no top-p")


def expansion(run: Run) -> pd.DataFrame:
    kind = "families" if "solutions" in run.tables else "problems"
    return arm_rows(
        run, {f"{kind} {way} beyond chance": f"share of {kind} {way}, beyond chance" for way in ("gained", "lost")}
    )


def reliability(run: Run) -> pd.DataFrame:
    tables = {
        arm: stated
        for arm in method_estimates.arms(run)
        if len(stated := method_estimates.rows_at(run, arm, "confidence"))
    }
    samples = int(run.table("confidence")["sample"].max()) + 1
    bins = [vote_results.reliability(stated).assign(series=arm) for arm, stated in tables.items()]
    of_base = method_estimates.rows_at(run, next(iter(tables)), "confidence", 0)
    before = vote_results.reliability(of_base).assign(series="base", look=BASE)
    return figure(reliability_panel(pd.concat([before, *bins])), note=study_line(run, samples))


PLOTS = (
    Plot(
        "methods_frontier",
        "Coverage against pass@1",
        "Left: each arm's mean path through its kept checkpoints, from the base to its number. Up and to the right "
        "is better. Right: its coverage where it first makes half of its control's gain in pass@1, which for the "
        "first control is the grey line. Differences from the control are paired, and surer than these intervals. "
        "An arm that loses over a quarter of its pass@1 has no path.",
        (),
        frontier,
        applies=lambda run: not _votes(run),
    ),
    Plot(
        "methods",
        "What each arm changed",
        "The last checkpoint minus the arm's own base. An interval that is "
        "clear of the zero line shows a change; to the right is more.",
        (),
        levels,
    ),
    Plot(
        "expansion",
        "Expansion or sharpening?",
        "What only the trained model finds, and what only its base finds, on half of the samples, less what two "
        "draws from the base would differ by. A method that only sharpens gains nothing, or less than nothing.",
        (),
        expansion,
    ),
    Plot(
        "methods_layers",
        "Where each arm's loss sits",
        "Each row is an attribution map summed over positions. Orange is diversity that comes back when the layer "
        f"takes the base's modules. 'Outside' is the embedding, the final norm and the unembedding. {READING}",
        ("attribution",),
        layers,
    ),
    Plot("reliability", "Stated confidence", RELIABILITY_CAPTION, ("confidence",), reliability),
)


def vote_curves(run: Run) -> pd.DataFrame:
    counts = sorted(run.manifest["study"]["votes"])
    arms = run.manifest["study"]["arms"]
    parts = []
    base, trained = (
        pd.concat(by_arm(run, f"{whose}vote of {n}").assign(votes=n) for n in counts) for whose in ("base's ", "")
    )
    kinds = {
        arm: f"thickets, {r['thicket']['shards']} shards" if "thicket" in r else "one model" for arm, r in arms.items()
    }
    for kind in dict.fromkeys(kinds.values()):
        shown = [base[base["arm"] == next(iter(arms))].assign(series="base", look=BASE)]
        shown += [trained[trained["arm"] == arm].assign(series=arm) for arm in arms if kinds[arm] == kind]
        parts.append(panel("curve", pd.concat(shown), "votes", VOTE, "votes", panel=kind))
    return figure(*parts, note=study_line(run))


def vote_contrasts(run: Run) -> pd.DataFrame:
    most = max(run.manifest["study"]["votes"])
    rivals = ("base", "control", "step-matched control")
    return arm_rows(run, {f"vote against the {rival}": f"vote of {most}, against the {rival}" for rival in rivals})


def votes_over_training(run: Run) -> pd.DataFrame:
    most = max(run.manifest["study"]["votes"])
    parts = []
    kept = [arm for arm in method_estimates.arms(run) if method_estimates.checkpoints(run, arm).shape[1] > 2]
    quantities = {"pass_at_1": "pass@1", f"votes {most}": f"{VOTE} of {most}", "errors all": CORRELATION}
    for measure, quantity in quantities.items():
        table = pd.concat(
            [method_estimates.over_training(run, arm, measure).assign(series=arm) for arm in kept], ignore_index=True
        )
        if measure.startswith("votes"):
            for arm, peak in table.loc[table.groupby("series")["estimate"].idxmax()].groupby("series"):
                table = pd.concat([table, peak[["step", "estimate"]].assign(series="the peak", look="ring", y=arm)])
        parts.append(panel("curve", table, "step", quantity, "step"))
    return figure(*parts, note=study_line(run))


def correlations(run: Run) -> pd.DataFrame:
    names = {"all pairs": "", "within members": " within members", "between members": " between members"}
    tables = (by_arm(run, f"error correlation{end}").assign(series=series) for series, end in names.items())
    return figure(panel("row", pd.concat(tables).dropna(subset="estimate"), "arm", CORRELATION), note=study_line(run))


def members(run: Run) -> pd.DataFrame:
    n = int(run.table("members")["n"].min())
    table = arm_rows(
        run,
        {
            "members' entrance divergence": "what the entrance tells of the member (nats)",
            f"lead over a member at {n}": f"the thicket's lead over a member, coverage@{n}",
            f"entrances' share of it at {n}": "the entrances' share of that lead",
        },
    )
    table.attrs["note"] = (
        f"{len(run.manifest['study']['seeds'])} seeds, {table['n'].max():.0f} problems, exact, no top-p"
    )
    return table[table["x"].isin(table.dropna(subset="estimate")["x"])]


VOTE_PLOTS = (
    Plot(
        "votes",
        "Against the number of votes",
        "A curve that levels off early has errors that its samples share. Ties are split evenly, and a thicket's "
        "members vote in equal shares.",
        (),
        vote_curves,
        applies=_votes,
    ),
    Plot(
        "vote_contrasts",
        "Paired differences",
        "The control is the first arm. Its checkpoint at one member's step count is the step-matched control.",
        (),
        vote_contrasts,
        applies=_votes,
    ),
    Plot(
        "votes_over_training",
        "Over training",
        "A ring marks each arm's best vote among its kept checkpoints, which leans high.",
        (),
        votes_over_training,
        applies=lambda run: _votes(run) and run.table("checkpoints").groupby("arm")["step"].nunique().max() > 2,
    ),
    Plot(
        "error_correlation",
        "Shared errors",
        "Across problems, for two samples of one arm. A thicket helps the vote as far as errors are less alike "
        "between its members than within one.",
        (),
        correlations,
        applies=_votes,
    ),
    Plot(
        "members",
        "Do members take different entrances?",
        "Left: zero if all members open alike. Right: the part of the thicket's lead that one member would get by "
        "opening as the whole thicket does.",
        ("members",),
        members,
    ),
)
