"""The majority vote, how far samples' errors go together, and how well a stated confidence is calibrated.

A sample with no answer casts no vote, a problem with no votes is wrong, and a tie is split evenly. Samples that have a
`member` are a thicket's, and votes are drawn from its members in equal shares.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens.analysis.naming import checkpoint_labels, settings_line
from entrance_lens.drawing.panels import Plot, by_checkpoint, checkpoint_names, estimates, figure, panel
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived, is_compared, kind_of
from entrance_lens.stats.estimators import member_of, strata
from entrance_lens.stats.intervals import Estimate, mean, means_by, ratio, share, statistic
from entrance_lens.tasks import catalogue

KEYS = ["checkpoint", "problem"]
MOST_BALLOTS, FEWEST_BALLOTS, BALLOTS_IN_ALL = 256, 16, 100_000
"""A ballot is a subset of the samples. All are counted if they are few, and otherwise so many random ones."""
BINS = 10
VOTE, CORRELATION = "accuracy of the majority vote", "correlation of two samples' errors"
PAIRS = {"all": "all pairs", "within": "within members", "between": "between members"}
RELIABILITY_CAPTION = (
    "Samples are binned by the confidence that they state. A calibrated model lies on the diagonal, and an "
    "overconfident one under it. A point without a bar has too few samples for an interval."
)


def vote_counts(samples: int) -> list[int]:
    return [*(2**power for power in range(samples.bit_length()) if 2**power < samples), samples]


def vote_curves(samples: pd.DataFrame, counts: Sequence[int]) -> pd.DataFrame:
    """Keyed by checkpoint, problem and votes: the chance that the vote is right, for counts up to the samples drawn."""
    groups = samples.groupby(KEYS, sort=False).indices
    rows = []
    answers = pd.factorize(samples["answer"])[0]
    correct = samples["correct"].to_numpy(float)
    members = strata(samples)
    most = int(np.clip(BALLOTS_IN_ALL // len(groups), FEWEST_BALLOTS, MOST_BALLOTS))
    for key, of_problem in groups.items():
        by_member = members(of_problem)
        given = answers[by_member.flatten()]
        cast = given[:, None] == np.unique(given[given >= 0])
        right = correct[by_member.flatten()] @ cast / cast.sum(axis=0)
        for votes in (count for count in counts if count <= len(of_problem)):
            tally = _ballots(*by_member.shape, votes, most) @ cast.astype(np.float32)
            leaders = (tally == tally.max(axis=1, keepdims=True, initial=0)) & (tally > 0)
            rows.append((*key, votes, (leaders @ right / leaders.sum(axis=1).clip(min=1)).mean()))
    return pd.DataFrame(rows, columns=[*KEYS, "votes", "accuracy"])


@lru_cache(maxsize=256)
def _ballots(members: int, each: int, votes: int, most: int) -> np.ndarray:
    """[ballot, sample], member after member. Some members get one vote more where the votes do not divide."""
    share, extra = divmod(votes, members)
    ways = math.comb(members, extra) * math.comb(each, share + 1) ** extra * math.comb(each, share) ** (members - extra)
    if ways > most:
        rng = np.random.default_rng(votes)
        shares = share + (rng.random((most, members)).argsort() < extra)
        return (rng.random((most, members, each)).argsort() < shares[..., None]).reshape(most, -1).astype(np.float32)
    ballots = np.zeros((ways, members, each), np.float32)
    choices = itertools.chain.from_iterable(
        itertools.product(*(itertools.combinations(range(each), share + (m in more)) for m in range(members)))
        for more in itertools.combinations(range(members), extra)
    )
    for ballot, choice in zip(ballots, choices, strict=True):
        for row, chosen in zip(ballot, choice, strict=True):
            row[list(chosen)] = 1
    return ballots.reshape(ways, -1)


def error_terms(samples: pd.DataFrame) -> pd.DataFrame:
    """By problem, for one checkpoint: the mean product of two samples' centred errors, and the mean square of one.

    The mean of a product over the mean of the square is the correlation, across problems, of two samples' errors.
    `all` is over all pairs, `within` over pairs from one member, and `between` over the others.
    """
    member = member_of(samples)
    wrong = (~samples["correct"]).astype(float)
    centred = wrong - wrong.groupby([member, samples["problem"]]).mean().groupby(level=0).mean().loc[member].to_numpy()
    cells = pd.DataFrame({"n": 1, "sum": centred, "square": centred**2}).groupby([samples["problem"], member]).sum()
    total = cells.groupby("problem").sum()
    squared = (cells**2).groupby("problem").sum()
    return pd.DataFrame(
        {
            "all": (total["sum"] ** 2 - total["square"]) / (total["n"] ** 2 - total["n"]).replace(0, np.nan),
            "within": (squared["sum"] - total["square"]) / (squared["n"] - total["n"]).replace(0, np.nan),
            "between": (total["sum"] ** 2 - squared["sum"]) / (total["n"] ** 2 - squared["n"]).replace(0, np.nan),
            "variance": total["square"] / total["n"],
        }
    )


@derived
def majority(run: Run) -> pd.Series:
    """By checkpoint and problem, with all of its samples."""
    samples = run.table("samples")
    tally = samples.groupby([*KEYS, "answer"], sort=False)["correct"].agg(["size", "mean"])
    leaders = tally[tally["size"] == tally.groupby(KEYS)["size"].transform("max")]
    return leaders.groupby(KEYS)["mean"].mean().reindex(samples.groupby(KEYS).size().index, fill_value=0.0)


def are_cast(run: Run) -> bool:
    """Not where only a verified completion has an answer, since the vote would borrow the verifier."""
    samples = run.table("samples")
    borrows = catalogue.answers_only_if_verified(run.manifest["study"])
    return not borrows and "answer" in samples and bool(samples["answer"].notna().any())


def is_told(run: Run) -> bool:
    return has_one_answer(run) and (is_compared(run) or kind_of(run) == "scored")


def has_one_answer(run: Run) -> bool:
    return catalogue.has_one_answer(run.manifest["study"])


@derived
def curves(run: Run) -> pd.DataFrame:
    return vote_curves(run.table("samples"), vote_counts(run.manifest["study"]["samples"]))


@derived
def error_correlations(run: Run, label: str) -> dict[str, Estimate]:
    terms = error_terms(run.table("samples").query("checkpoint == @label"))
    pairs = ["all", "within", "between"] if terms["between"].notna().any() else ["all"]
    return {name: ratio(terms[name], terms["variance"]) for name in pairs}


def calibration_scores(table: pd.DataFrame) -> dict[str, Estimate]:
    """From one checkpoint's `confidence` table. The calibration error is the mean gap in ten equal bins."""
    count, confidence, correct = _binned(table)
    squared = ((table["confidence"] - table["correct"]) ** 2).groupby(table["problem"]).sum()

    def error(means: np.ndarray) -> np.ndarray:
        return np.abs(means[..., 1, :]).sum(-1) / means[..., 0, :].sum(-1)

    with np.errstate(invalid="ignore"):
        return {
            "brier_score": ratio(squared, count.sum(axis=1)),
            "calibration_error": statistic(np.stack([count, confidence - correct], axis=1), error),
            "states_confidence": share(table["confidence"].notna().groupby(table["problem"]).mean()),
        }


def reliability(table: pd.DataFrame) -> pd.DataFrame:
    """For each bin that is used: its mean confidence, its samples, and the share of them that are correct."""
    count, confidence, correct = _binned(table)
    rows = [
        {"confidence": confidence[b].sum() / total, "samples": total} | vars(ratio(correct[b], count[b]))
        for b in count
        if (total := count[b].sum())
    ]
    return pd.DataFrame(rows, columns=["confidence", "samples", "estimate", "low", "high", "n"])


def _binned(table: pd.DataFrame) -> list[pd.DataFrame]:
    """[problem, bin]: the number of samples, and the sums of their confidence and correctness."""
    stated = table.dropna(subset="confidence")
    bins = (stated["confidence"] * BINS + 1e-9).astype(int).clip(upper=BINS - 1)
    sums = stated.assign(count=1).groupby(["problem", bins.rename("bin")])[["count", "confidence", "correct"]].sum()
    cells = pd.MultiIndex.from_product([np.sort(table["problem"].unique()), range(BINS)])
    return [sums[name].reindex(cells, fill_value=0).unstack().astype(float) for name in sums]


def _votes_figure(run: Run) -> pd.DataFrame:
    means = means_by(curves(run), ["checkpoint", "votes"], "accuracy", share)
    names = checkpoint_names(run)
    parts = [panel("curve", by_checkpoint(run, means), "votes", VOTE, "votes", scale="log")]
    most = means[means["votes"] == means["votes"].max()].set_index("checkpoint").reindex(list(names))
    if len(names) > 1:
        most = most.assign(name=list(names.values()), series=f"{means['votes'].max()} votes")
        peak = most.nlargest(1, "estimate").assign(series="the peak", look="ring")
        parts.append(panel("curve", pd.concat([most, peak]), "name", VOTE, "checkpoint", scale="names"))
    for pairs, series in PAIRS.items():
        correlations = {names[k]: found[pairs] for k in names if pairs in (found := error_correlations(run, k))}
        if correlations:
            parts.append(
                panel("curve", estimates(correlations), "name", CORRELATION, "checkpoint", series=series, scale="names")
            )
    return figure(*parts, note=settings_line(run))


def reliability_panel(bins: pd.DataFrame) -> pd.DataFrame:
    line = pd.DataFrame({"confidence": [0, 1], "estimate": [0, 1], "series": "calibrated", "look": "guide"})
    return panel("point", pd.concat([line, bins]), "confidence", "share that is correct", "stated confidence")


def _reliability_figure(run: Run) -> pd.DataFrame:
    bins = [reliability(stated).assign(checkpoint=k) for k, stated in run.table("confidence").groupby("checkpoint")]
    return figure(reliability_panel(by_checkpoint(run, pd.concat(bins))), note=settings_line(run))


VOTES = Plot(
    "votes",
    "The majority vote",
    "Ties are split evenly, and a thicket's votes come from its members in equal shares. More votes help only as far "
    "as errors are independent. The peak is the best of these same estimates, so it leans high.",
    (),
    _votes_figure,
    applies=is_told,
)

RELIABILITY = Plot("reliability", "Stated confidence", RELIABILITY_CAPTION, ("confidence",), _reliability_figure)


@derived
def _vote_entry(run: Run) -> dict[str, Any]:
    means = means_by(curves(run), ["checkpoint", "votes"], "accuracy", share).set_index(["checkpoint", "votes"])
    most = means.xs(means.index.get_level_values("votes").max(), level="votes")
    return {
        "peak": most["estimate"].reindex(checkpoint_labels(run)).idxmax(),
        "checkpoints": {
            label: {
                "accuracy": means.loc[label].to_dict("index"),
                "error_correlation": {name: vars(value) for name, value in error_correlations(run, label).items()},
            }
            for label in checkpoint_labels(run)
        },
    }


def vote_summary(run: Run) -> dict[str, Any]:
    return {"votes": _vote_entry(run)} if is_told(run) else {}


def vote_findings(run: Run) -> Iterator[str]:
    if not is_told(run):
        return
    entry = _vote_entry(run)
    names = {checkpoint["label"]: checkpoint["name"] for checkpoint in run.manifest["checkpoints"]}
    pairs = {"all": "", "within": "within members ", "between": "between members "}
    for label, found in entry["checkpoints"].items():
        if label not in (BASE, RL, entry["peak"]):
            continue
        most = max(found["accuracy"])
        peak = ", the peak" if label == entry["peak"] and len(names) > 1 else ""
        together = ", ".join(f"{pairs[kind]}{value}" for kind, value in error_correlations(run, label).items())
        yield (
            f"The majority of {most} votes is right in {Estimate.of(found['accuracy'][most])} for "
            f"'{names[label]}'{peak}. Two samples' errors have a correlation of {together}."
        )


@derived
def _calibration(run: Run) -> dict[str, dict[str, Estimate]]:
    by_checkpoint = run.table("confidence").groupby("checkpoint", sort=False)
    return {label: calibration_scores(stated) for label, stated in by_checkpoint}


def calibration_summary(run: Run) -> dict[str, Any]:
    by_label = _calibration(run).items()
    return {"calibration": {label: {name: vars(x) for name, x in scores.items()} for label, scores in by_label}}


def calibration_findings(run: Run) -> Iterator[str]:
    for label, scores in _calibration(run).items():
        yield (
            f"In {'the base' if label == BASE else 'RL'}, {scores['states_confidence']:.0%} of samples state a "
            f"confidence: Brier score {scores['brier_score']}, calibration error {scores['calibration_error']}."
        )


def member_estimates(run: Run) -> dict[str, Estimate]:
    table = run.table("members")
    lead = table["thicket"] - table["member"]
    by_entrance = table["shared_entrances"] - table["member"]
    return {"divergence": mean(table["divergence"]), "lead": mean(lead), "by_entrance": ratio(by_entrance, lead)}


def member_finding(run: Run) -> str:
    found = member_estimates(run)
    return (
        f"The entrance tells {found['divergence']} nats about which member wrote it. The thicket covers "
        f"{found['lead']:+.3f} more than a member, and entrances give {found['by_entrance']:.0%} of that."
    )
