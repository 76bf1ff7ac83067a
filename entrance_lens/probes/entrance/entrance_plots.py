"""The entrance's distribution, access and execution, and the preamble's part, base beside RL."""

import pandas as pd

from entrance_lens.analysis import attempts
from entrance_lens.analysis.naming import as_measured, coverage_name, is_free, settings_line
from entrance_lens.drawing.panels import PAIR_NAMES, Plot, by_checkpoint, estimates, figure, panel
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, is_compared
from entrance_lens.stats.intervals import mean, means_by, share

RANKS = 8
ACCESS_FLOOR = 1e-4


def distributions(run: Run) -> pd.DataFrame:
    access = run.table("access")
    mass = entrance_results.entrance_mass(run).melt(["checkpoint", "problem"], var_name="kind")
    access["rank"] = (
        access.groupby(["checkpoint", "problem"])["access"].rank(method="first", ascending=False).astype(int)
    )
    names = {"feasible": "feasible", "infeasible": "infeasible", "other_text": "other text"}
    names = names if "solutions" in run.tables else {"infeasible": "an entrance", "other_text": "none"}
    means = {
        "rank": means_by(access[access["rank"] <= RANKS].sort_values("rank"), ["checkpoint", "rank"], "access"),
        "kind": means_by(mass.assign(kind=mass["kind"].map(names)), ["checkpoint", "kind"], "value"),
    }
    over = {"rank": "entrance, by its rank in each checkpoint and problem", "kind": "kind of opening"}
    parts = (
        panel("bar", by_checkpoint(run, means[x], pair_only=True), x, "access (probability)", over[x]) for x in over
    )
    return figure(*parts, note=settings_line(run))


def access_and_execution(run: Run) -> pd.DataFrame:
    table = run.table("access").query("feasible")
    parts = []
    for column, floor in (("access", ACCESS_FLOOR), ("execution", 0)):
        values = table.pivot(index=["problem", "family"], columns="checkpoint", values=column).clip(lower=floor)
        dots = pd.DataFrame({"x": values[BASE], "estimate": values[RL], "series": "a family", "look": "dots"})
        line = pd.DataFrame({"x": [floor, 1], "estimate": [floor, 1], "series": "no change", "look": "guide"})
        labels = (f"{column} after RL (probability)", f"{column} in the base (probability)")
        title = f"{column} of {len(values)} feasible families"
        parts.append(
            panel("point", pd.concat([dots, line]), "x", *labels, panel=title, scale="log-log" if floor else "")
        )
    return figure(*parts, note=settings_line(run))


def first_token(run: Run) -> pd.DataFrame:
    table = entrance_results.by_rank(run).query(f"rank <= {RANKS}").sort_values("rank")
    quantities = {"logit": "logit, less the problem's mean", "probability": "probability"}
    parts = []
    for column, quantity in quantities.items():
        means = by_checkpoint(run, means_by(table, ["checkpoint", "rank"], column))
        parts.append(panel("bar", means, "rank", quantity, "token, by its rank in the base"))
    return figure(*parts, note=settings_line(run, top_p=False))


FIRST_TOKEN = Plot(
    "first_token",
    "The first token's logits",
    "The tokens that can begin an entrance, in the base's order in each problem. If RL had only grown surer, its "
    "logits would be the base's, stretched. Where it prefers other tokens, its bars are flatter.",
    (),
    first_token,
    applies=entrance_results.are_compared,
)

DISTRIBUTIONS = Plot(
    "entrances",
    "Entrance distributions",
    "Teacher-forced probabilities of each way to open. Left: the likeliest entrance, the "
    "next, and so on, as means over problems. Right: where the probability goes.",
    ("access",),
    distributions,
    applies=is_compared,
)

ACCESS_AND_EXECUTION = Plot(
    "access_execution",
    "Access and execution",
    "One dot is one family of one problem. Access is the chance that the checkpoint opens with the family; execution "
    "is the chance that it then finishes correctly when the opening is forced. Dots under the line fell during RL. "
    "Access under 0.0001 is drawn there.",
    ("access", "families"),
    access_and_execution,
    applies=is_compared,
)


def split(run: Run) -> pd.DataFrame:
    parts = estimates(dict(entrance_results.loss_split(run).items()), mean)
    rates = entrance_results.low_access(run)
    name = coverage_name(run, attempts.entrance_unit(run))
    panels = [panel("row", parts, "name", f"{as_measured(run, name)}, base minus RL", panel="The loss, by factor")]
    if len(rates):
        forced = estimates({name: rates[key] for key, name in entrance_results.RATE_NAMES.items()}, share)
        title = f"Low-access families ({len(rates)} problems)"
        panels.append(panel("row", forced, "name", "completion rate (probability)", panel=title))
    return figure(*panels, note=settings_line(run))


def staircase(run: Run) -> pd.DataFrame:
    table = run.table("staircase")
    last = {"whole solution": 1, "infeasible entrance": 2}
    rates = table.groupby(["checkpoint", "stair", "problem"], sort=False)[["correct", "chance"]].mean().reset_index()
    rates = rates.sort_values("stair", key=lambda stairs: stairs.map(last).fillna(0), kind="stable")
    chance = means_by(rates[rates["checkpoint"] == RL], ["stair"], "chance", share)
    finished = by_checkpoint(run, means_by(rates, ["checkpoint", "stair"], "correct", share), pair_only=True)
    means = pd.concat([finished, chance.assign(series="chance", look="muted")])
    bars = panel("bar", means, "stair", "completion rate (share of samples)", "what the model is given")
    return figure(bars, note=settings_line(run, samples=int(table["sample"].max()) + 1))


SPLIT = Plot(
    "split",
    "Locked out, or unable?",
    "Left: the two-factor Shapley split of the gap in coverage, between starting a solution (access) and finishing "
    "it (execution). Right: the families that get under 5% of RL's access to feasible ones. Forcing raises the rate "
    "by construction, so the test is against chance, the base, and RL's own frequent families. A success that took a "
    "retry does not count.",
    ("access", "families"),
    split,
    ((is_free, "Access includes the text before the entrance."),),
    applies=is_compared,
)

STAIRCASE = Plot(
    "staircase",
    "The prefix staircase",
    "Each problem's model is given more and more of one solution. Chance is blind play with correct arithmetic. After "
    "an infeasible entrance only a model that starts again can finish.",
    ("staircase",),
    staircase,
)


def crossed(run: Run) -> pd.DataFrame:
    entropy = entrance_results.crossed_entropy(run)
    parts = entrance_results.entropy_split(run)
    bars = []
    for label, name in PAIR_NAMES.items():
        means = estimates({f"after {PAIR_NAMES[whose]}'s preambles": entropy[label, whose] for whose in PAIR_NAMES})
        bars.append(panel("bar", means, "name", "entrance entropy (nats)", series=f"{name} chooses", look=label))
    shares = estimates(dict(parts.items()) | {"in all": parts.sum(axis=1)})
    title = f"The gap, split ({len(parts)} problems)"
    rows = panel("row", shares, "name", "part of the gap in entrance entropy (nats)", panel=title)
    return figure(*bars, rows, note=settings_line(run) + attempts.note_on_missing(run))


def endings_figure(run: Run) -> pd.DataFrame:
    ways = {"stays": "solves it in that family", "switches": "solves it another way", "fails": "fails"}
    parts = []
    feasible_first = entrance_results.endings(run).sort_values("feasible", ascending=False)
    for feasible, table in feasible_first.groupby("feasible", sort=False):
        by_label = {label: table[table["checkpoint"] == label] for label in PAIR_NAMES}
        problems = min(map(len, by_label.values()))
        title = f"After {'a feasible' if feasible else 'an infeasible'} opening ({problems} problems)"
        for label, name in PAIR_NAMES.items():
            means = estimates({ways[way]: by_label[label][way] for way in ways}, share)
            parts.append(panel("bar", means, "name", "share of forced samples", panel=title, series=name, look=label))
    return figure(*parts, note=settings_line(run, samples=int(run.table("forced_samples")["sample"].max()) + 1))


CROSSED = Plot(
    "preambles",
    "The preamble or the entrance?",
    "Left: each model chooses an entrance after each model's sampled preambles. A difference within a pair of bars is "
    "made at the entrance; one between the pairs was already made in the preamble. Right: Shapley values over whose "
    "preambles and whose choice of entrance.",
    ("crossed_access",),
    crossed,
    applies=lambda run: is_compared(run) and not entrance_results.entropy_split(run).empty,
)

ENDINGS = Plot(
    "endings",
    "From the opening to the final solution",
    "A trace can open one way, fail, and end in another solution. Each opening is forced after the checkpoint's own "
    "preambles, and the rest is sampled.",
    ("forced_samples",),
    endings_figure,
    applies=is_compared,
)
