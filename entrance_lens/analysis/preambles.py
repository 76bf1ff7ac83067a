"""Free reasoning: how the loss divides among the preamble, the entrance and what follows, and how traces switch."""

import itertools

import numpy as np
import pandas as pd

from entrance_lens.analysis.estimators import plug_in_entropy, predicted_found, shapley_weights
from entrance_lens.analysis.store import BASE, RL, Run, derived

PAIR = (RL, BASE)


@derived
def transitions(run: Run, checkpoint: str) -> dict[str, pd.DataFrame]:
    """By problem, [opening, unit]: the sampled chance of ending in each of its units once the opening is forced."""
    unit, forced = run.manifest["study"]["unit"], run.table("forced_samples").query("checkpoint == @checkpoint")
    listed = run.table("solutions").groupby("problem")[unit].unique()
    found = {}
    for problem, own in forced.groupby("problem"):
        labels = sorted(filter(None, listed[problem]))
        hits = own[unit].fillna("").to_numpy(object)[:, None] == np.array(labels, dtype=object)
        found[problem] = pd.DataFrame(hits, own["forced"], labels).groupby("forced").mean()
    return found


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


@derived
def coverage_split(run: Run) -> pd.DataFrame:
    """[problem, part]: the Shapley split of the gap in predicted coverage.

    The factors are whose preambles, whose choice of entrance after them, and whose way on from the entrance.
    """
    samples, corners, rows = run.manifest["study"]["samples"], list(itertools.product((False, True), repeat=3)), {}
    table = run.table("crossed_access").query("checkpoint in @PAIR")
    for problem, own in table.groupby("problem", sort=False):
        access = own.pivot(index="family", columns=["checkpoint", "preambles"], values="access")
        ends = [transitions(run, label)[problem].reindex(access.index, fill_value=0.0).to_numpy() for label in PAIR]
        chances = [access[PAIR[model], PAIR[preambles]].to_numpy() @ ends[rest] for preambles, model, rest in corners]
        rows[problem] = shapley_weights(corners) @ predicted_found(np.array(chances), samples).mean(axis=1)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["preamble", "entrance", "what follows"])


def split(run: Run) -> pd.DataFrame:
    """Of coverage where solutions are listed, and otherwise of entrance entropy."""
    return coverage_split(run) if "forced_samples" in run.tables else entropy_split(run)


@derived
def habits(run: Run) -> pd.DataFrame:
    """[(checkpoint, problem), measure], from the samples.

    A correct trace has switched if its solution is not one that its entrance can write.
    """
    samples = run.table("samples")
    measures = {"preamble_tokens": samples["entrance_step"].astype(float), "retry_rate": samples["retries"] > 0}
    if "solutions" in run.tables:
        measures["switch_rate"] = samples["family"].isna().astype(float).where(samples["correct"])
    return pd.DataFrame(measures).groupby([samples["checkpoint"], samples["problem"]]).mean()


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
