"""Whether access or execution carries the loss, what RL can still finish, and the preamble's part."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from entrance_lens.analysis import coverage
from entrance_lens.analysis.attempts import GIVEN_UP, entrance_change_in_words, entrance_unit, exact_entropy
from entrance_lens.analysis.claim import Contrasts, Effects, means_of
from entrance_lens.analysis.judgement import as_it_stands, change_in_words
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived, is_alone
from entrance_lens.stats.contrasts import tested
from entrance_lens.stats.estimators import plug_in_entropy, predicted_found, shapley_weights
from entrance_lens.stats.intervals import mean, ratio, share
from entrance_lens.tasks.task import UNITS

LOW_ACCESS = 0.05
LEAST_BEGUN = 0.01
RATE_NAMES = {
    "rl_free": "RL, not forced",
    "rl_forced": "RL, forced",
    "base_forced": "base, forced",
    "rl_frequent": "RL, forced into its frequent families",
    "chance": "chance",
}
PAIR = (RL, BASE)


@derived
def feasible(run: Run) -> pd.DataFrame:
    """[(problem, family), (measure, checkpoint)]."""
    table = run.table("access")
    columns = ["access", "access_no_top_p", "execution"]
    return table[table["feasible"]].pivot(index=["problem", "family"], columns="checkpoint", values=columns).fillna(0)


@derived
def loss_split(run: Run) -> pd.DataFrame:
    """[problem, part]: the gap in coverage, with a two-factor Shapley split into `access` and `execution`.

    A finite format gives predicted family coverage. Free reasoning gives sampled coverage in the `entrance_unit`, from
    each checkpoint's samples up to the end of the entrance, finished by either checkpoint. A sample with no entrance
    belongs to neither factor. So the split is made at equal numbers of samples with one, and the rest of the gap is
    the part `no entrance`.
    """
    if "crossed_samples" in run.tables:
        covered = _sampled
        gap = coverage.gap(coverage.sampled(run, entrance_unit(run)))
    else:
        covered = _predicted
        gap = _predicted(run, BASE, BASE, equal=False) - _predicted(run, RL, RL, equal=False)
    whole = covered(run, BASE, BASE) - covered(run, RL, RL)
    crossed = covered(run, BASE, RL) - covered(run, RL, BASE)
    parts = pd.DataFrame({"access": (whole + crossed) / 2, "execution": (whole - crossed) / 2})
    parts = parts.reindex(gap.index, fill_value=0.0)
    return parts.assign(**{"no entrance": gap - parts["access"] - parts["execution"]})


def _predicted(run: Run, access: str, execution: str, *, equal: bool = True) -> pd.Series:
    chance = feasible(run)["access", access] * feasible(run)["execution", execution]
    if equal:
        opens = run.table("access").pivot_table("access", "problem", "checkpoint", "sum")[[BASE, RL]]
        chance = chance.mul((opens.min(axis=1) / opens[access]).fillna(0), level="problem")
    return predicted_found(chance, run.manifest["study"]["samples"]).groupby("problem").mean()


def _sampled(run: Run, access: str, execution: str) -> pd.Series:
    """A problem in which one checkpoint writes no entrance at all has no value."""
    opened = run.table("samples").dropna(subset="entrance")
    counts = opened.groupby(["problem", "checkpoint"]).size().unstack().reindex(columns=[BASE, RL]).fillna(0)
    samples = run.table("samples" if access == execution else "crossed_samples").query("checkpoint == @execution")
    samples = samples.merge(opened.loc[opened["checkpoint"] == access, ["problem", "sample"]])
    if samples.empty:
        return pd.Series(dtype=float)
    curves = coverage.coverage_curves(samples, run.table("solutions"))
    at_the_fewer = curves[curves["k"] == curves["problem"].map(counts.min(axis=1))]
    return at_the_fewer.set_index("problem")[entrance_unit(run)]


@derived
def low_access(run: Run) -> pd.DataFrame:
    """For each problem that has any, means over the families with under 5% of RL's access to feasible ones.

    Access comes from teacher forcing, so choosing by it borrows no noise from the execution that is then judged.
    `rl_frequent` is RL's execution in the problem's other families. Chance is that of one attempt, so in free reasoning
    a forced sample counts only if it succeeds with no retry.
    """
    table = feasible(run)
    access = table["access_no_top_p", RL]
    execution = _first_attempts(run)
    low = access < LOW_ACCESS * access.groupby("problem").transform("sum")
    rates = {
        "rl_free": table["access", RL] * execution[RL],
        "rl_forced": execution[RL],
        "base_forced": execution[BASE],
        "chance": run.table("families").set_index(["problem", "family"])["chance"].reindex(table.index),
    }
    means = pd.DataFrame(rates)[low].groupby("problem").mean()
    return means.assign(rl_frequent=execution.loc[~low, RL].groupby("problem").mean().reindex(means.index))


def _first_attempts(run: Run) -> pd.DataFrame:
    """[(problem, family), checkpoint]: execution, without the successes that took a retry."""
    if "forced_samples" not in run.tables:
        return feasible(run)["execution"]
    forced = run.table("forced_samples")
    at_once = (forced["family"] == forced["forced"]).fillna(False).astype(bool) & (forced["retries"] == 0)
    rates = at_once.groupby([forced["problem"], forced["forced"].rename("family"), forced["checkpoint"]]).mean()
    return rates.unstack().reindex(feasible(run).index).fillna(0)


def entrance_mass(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint and problem: the probability of a feasible opening, an infeasible one, or other text."""
    mass = run.table("access").pivot_table("access", ["checkpoint", "problem"], "feasible", "sum", fill_value=0)
    mass = mass.reindex(columns=[True, False], fill_value=0).set_axis(["feasible", "infeasible"], axis=1)
    return mass.assign(other_text=(1 - mass.sum(axis=1)).clip(lower=0)).reset_index()


@derived
def crossed_entropy(run: Run) -> pd.DataFrame:
    """[problem, (checkpoint, preambles)]: entrance entropy of each model after each one's preambles."""
    groups = run.table("crossed_access").groupby(["problem", "checkpoint", "preambles"])["access_no_top_p"]
    return groups.agg(plug_in_entropy).unstack(["checkpoint", "preambles"])


def entropy_split(run: Run) -> pd.DataFrame:
    """[problem, part]: the Shapley split of the gap in entrance entropy, where both checkpoints have entrances."""
    corners = list(itertools.product((False, True), repeat=2))
    values = crossed_entropy(run)[[(PAIR[model], PAIR[preambles]) for preambles, model in corners]].dropna()
    return pd.DataFrame(values.to_numpy() @ shapley_weights(corners).T, values.index, ["preamble", "entrance"])


def preamble_split(run: Run) -> pd.DataFrame:
    """[problem, part]. Where solutions are listed it is of sampled coverage, and `entrance` includes the preamble."""
    if "crossed_samples" not in run.tables:
        return entropy_split(run)
    return loss_split(run).rename(columns={"access": "entrance", "execution": "what follows"})


def endings(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint, problem and whether the forced opening is feasible: the share of each kind of ending."""
    forced = run.table("forced_samples").query("checkpoint in @PAIR")
    feasible = pd.MultiIndex.from_frame(run.table("families")[["problem", "family"]])
    stays = (forced["family"] == forced["forced"]).fillna(False).astype(bool)
    shares = pd.DataFrame({"stays": stays, "switches": forced["correct"] & ~stays, "fails": ~forced["correct"]})
    kind = pd.Series(
        pd.MultiIndex.from_frame(forced[["problem", "forced"]]).isin(feasible), forced.index, name="feasible"
    )
    return shares.groupby([forced["checkpoint"], forced["problem"], kind]).mean().reset_index()


@derived
def by_rank(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint, problem and the token's `rank` in the base. A problem with only one such token is left out.

    Only differences of logits mean anything, so each `logit` is taken from the mean of its problem's.
    """
    keys = ["checkpoint", "problem"]
    table = run.table("first_token").query(f"begins_entrance and checkpoint in {[BASE, RL]}")
    table = table[table.groupby(keys)["logit"].transform("size") > 1]
    in_base = table[table["checkpoint"] == BASE]
    ranks = in_base.groupby("problem")["logit"].rank(method="first", ascending=False).astype(int)
    table = table.merge(in_base[["problem", "token_id"]].assign(rank=ranks))
    return table.assign(logit=table["logit"] - table.groupby(keys)["logit"].transform("mean"))


def are_compared(run: Run) -> bool:
    return "first_token" in run.tables and RL in set(by_rank(run)["checkpoint"])


def leads(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]: by how much each checkpoint's own favourite leads its runner-up."""
    logits = by_rank(run).groupby(["problem", "checkpoint"])["logit"]
    return logits.agg(lambda of_tokens: of_tokens.max() - of_tokens.nlargest(2).min()).unstack()


def keeps_the_favourite(run: Run) -> pd.Series:
    """By problem, 1 if RL's favourite is the base's."""
    in_rl = by_rank(run).query(f"checkpoint == {RL!r}")
    favourites = in_rl.loc[in_rl.groupby("problem")["logit"].idxmax()].set_index("problem")
    return (favourites["rank"] == 1).astype(float)


def access_not_execution(run: Run) -> Contrasts:
    parts = loss_split(run)
    return {"access's part minus execution's": parts["access"] - parts["execution"]}


def open_inside(run: Run) -> Contrasts:
    rates = low_access(run)
    return {
        "forced execution minus chance": rates["rl_forced"] - rates["chance"],
        "forced execution minus half the base's": rates["rl_forced"] - rates["base_forced"] / 2,
        "forced execution minus half that of RL's frequent families": rates["rl_forced"] - rates["rl_frequent"] / 2,
    }


def starting_or_finishing(run: Run) -> Effects:
    parts = loss_split(run)
    return means_of({"coverage lost by not starting": parts["access"], "by not finishing": parts["execution"]})


def forced_rates(run: Run) -> Effects:
    rates = low_access(run)
    columns = {"finished by RL, once started": "rl_forced", "by the base": "base_forced", "by chance": "chance"}
    return {name: share(rates[column]) for name, column in columns.items()}


def first_token_finding(run: Run) -> str:
    name = "at the entrance's first token, the favourite's lead in logits over the runner-up"
    kept = share(keeps_the_favourite(run))
    told = change_in_words(name, as_it_stands(leads(run)))
    return f"{told} RL has the base's favourite in {kept:.0%} of {kept.n} problems."


def first_token_summary(run: Run) -> dict[str, Any]:
    found = {"lead_gap": as_it_stands(leads(run)).gap, "keeps_the_favourite": share(keeps_the_favourite(run))}
    return {"first_token": {name: vars(estimate) for name, estimate in found.items()}}


def parts_of_the_loss(run: Run) -> Effects:
    parts = loss_split(run)
    named = {f"{name}'s part of the loss": parts[name] for name in ("access", "execution")}
    return means_of(named | {"the part of samples with no entrance": parts["no entrance"]})


def all_rates(run: Run) -> Effects:
    return means_of({name: low_access(run)[key] for key, name in RATE_NAMES.items()})


def access_findings(run: Run) -> Iterator[str]:
    if is_alone(run):
        return
    yield entrance_change_in_words(run, "Entrance entropy (nats)", exact_entropy(run))
    if "crossed_access" in run.tables and len(parts := entropy_split(run)):
        total = parts.sum(axis=1)
        clear = tested(total).is_clear
        told = [f"{ratio(parts[name], total):.0%}" if clear else f"{mean(parts[name]):+.3f}" for name in parts]
        yield (
            f"Crossing both models with both sets of preambles gives a gap in entrance entropy, base minus RL, "
            f"of {mean(total):+.3f} nats. The preamble carries {told[0]} of it, and the choice of entrance "
            f"{told[1]}."
        )


def access_summary(run: Run) -> dict[str, Any]:
    if is_alone(run) or "crossed_access" not in run.tables:
        return {}
    of_entropy = entropy_split(run)
    return {
        "loss_split": {name: vars(mean(part)) for name, part in preamble_split(run).items()},
        "preamble_share": vars(ratio(of_entropy["preamble"], of_entropy.sum(axis=1))),
    }


def access_measures(run: Run, label: str) -> dict[str, pd.Series]:
    measures = {"entrance_entropy": exact_entropy(run)[label]}
    if coverage.has_texts(run):
        mass = entrance_mass(run).query("checkpoint == @label").set_index("problem")
        measures |= {f"{kind}_access": mass[kind] for kind in ("feasible", "infeasible", "other_text")}
    if "unit_probabilities" in run.tables:
        measures |= {f"predicted_{unit}_coverage": coverage.predicted(run, unit)[label] for unit in UNITS}
    return measures


def openings(run: Run) -> pd.DataFrame:
    """For the page: each problem's, the feasible ones first, with their access and execution in both checkpoints."""
    table = run.table("access").set_index(["problem", "family", "feasible", "checkpoint"])
    columns = pd.MultiIndex.from_product([["access", "execution"], [BASE, RL]])
    table = table.reindex(columns=["access", "execution"]).astype(float).unstack().reindex(columns=columns)
    table.columns = ["base", "rl", "finished, base", "finished, RL"]
    table = table.reset_index().query("feasible or base >= @LEAST_BEGUN or rl >= @LEAST_BEGUN")
    table = table.sort_values(["feasible", "base"], ascending=False)
    may_solve = table["feasible"] | ~table.groupby("problem")["feasible"].transform("any")  # Some tasks cannot say.
    is_rarer = (table["base"] >= LEAST_BEGUN) & (table["rl"] <= GIVEN_UP * table["base"])
    table["mark"] = (may_solve & is_rarer).map({True: "given up", False: ""})
    table["family"] = table["family"].where(may_solve, table["family"] + " (leads nowhere)")
    table = table.drop(columns="feasible").rename(
        columns={"family": "opening", "base": "begun, base", "rl": "begun, RL"}
    )
    table.attrs["title"] = "Openings"
    table.attrs["note"] = (
        "An opening is marked as given up if it can lead to a solution, the base begins with it at least "
        f"{LEAST_BEGUN:.0%} of the time, and RL at most {GIVEN_UP:.0%} as often as the base."
    )
    return table
