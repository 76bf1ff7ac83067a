"""A comparison's entries on expansion, the entropy law, calibration and votes, where its tables allow them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from entrance_lens.analysis.measures import calibration, coverage, expansion, judgement, votes
from entrance_lens.analysis.naming import checkpoint_labels
from entrance_lens.analysis.statistics.intervals import Estimate, mean, means_by, ratio, share
from entrance_lens.runs.store import BASE, RL, Run, derived


@derived
def entries(run: Run) -> dict[str, Any]:
    found: dict[str, Any] = {}
    labels, samples = checkpoint_labels(run), run.table("samples")
    if coverage.verified(run) and RL in labels:
        curves = coverage.curves(run).query(f"k <= {run.manifest['study']['samples']}")
        passes = (
            curves[curves["checkpoint"] == x].pivot(index="problem", columns="k", values="pass") for x in (BASE, RL)
        )
        found["crossover"] = vars(expansion.crossover(*passes))
        base, rl = (samples[samples["checkpoint"] == label] for label in (BASE, RL))
        found["problems_found"] = _means_of(expansion.gained_and_lost(base, rl))
        if coverage.enumerated(run) and not coverage.is_a_count(run):
            families = coverage.solutions(run).query("family != ''").groupby("problem")["family"].nunique()
            found["families_found"] = _means_of(expansion.gained_and_lost(base, rl, families))
    if coverage.verified(run) and "entropy" in run.tables and len(labels) >= expansion.MIN_LAW_POINTS:
        law = expansion.entropy_law(coverage.sampled(run, "pass", 1), token_entropy(run))
        found["entropy_law"] = {name: vars(value) for name, value in law.items()}
    if "confidence" in run.tables:
        found["calibration"] = {
            label: {name: vars(value) for name, value in calibration.scores(own).items()}
            for label, own in run.table("confidence").groupby("checkpoint", sort=False)
        }
    if votes.has_one_answer(run):
        found["votes"] = _votes(run)
    if "members" in run.tables:
        table = run.table("members")
        gain, by_entrance = (table[name] - table["member"] for name in ("thicket", "shared_entrances"))
        link = {"divergence": mean(table["divergence"]), "lead": mean(gain), "by_entrance": ratio(by_entrance, gain)}
        found["members"] = {name: vars(value) for name, value in link.items()}
    return found


def token_entropy(run: Run) -> pd.DataFrame:
    return expansion.token_entropy(run.table("entropy")).unstack("checkpoint")


def _votes(run: Run) -> dict[str, Any]:
    means = means_by(votes.curves(run), ["checkpoint", "votes"], "accuracy", share).set_index(["checkpoint", "votes"])
    most = means.xs(means.index.get_level_values("votes").max(), level="votes")
    return {
        "peak": most["estimate"].reindex(checkpoint_labels(run)).idxmax(),
        "checkpoints": {
            label: {
                "accuracy": means.loc[label].to_dict("index"),
                "error_correlation": {
                    name: vars(value) for name, value in votes.error_correlations(run, label).items()
                },
            }
            for label in checkpoint_labels(run)
        },
    }


def sentences(run: Run) -> Iterator[str]:
    found = entries(run)

    def of(*path: str) -> Estimate:
        value = found
        for key in path:
            value = value[key]
        return Estimate.of(value)

    if "crossover" in found and judgement.loss(run).status not in ("barely_solved", "unknown", "too_few_problems"):
        for kind in (kind for kind in ("problems", "families") if f"{kind}_found" in found):
            gained, lost, net_gain, net_loss = (of(f"{kind}_found", name) for name in found[f"{kind}_found"])
            if not (gained.estimate or lost.estimate):
                continue
            yield (
                f"The samples of RL alone find {gained:.1%} of the {kind}, and those of the base alone {lost:.1%}. Two "
                f"draws from one model differ too. Beyond that, RL {_beyond_chance(net_gain, 'finds new ones')}, and "
                f"{_beyond_chance(net_loss, 'misses some that the base finds')}."
            )
    if "entropy_law" in found:
        yield (
            f"The entropy law, fitted to {len(checkpoint_labels(run))} checkpoints (R squared "
            f"{of('entropy_law', 'r_squared'):.2f}), puts the ceiling of pass@1 at {of('entropy_law', 'ceiling')}."
        )
    for label, name in ((BASE, "the base"), (RL, "RL")) if "calibration" in found else ():
        brier, error, stated = (of("calibration", label, key) for key in found["calibration"][label])
        yield f"In {name}, {stated:.0%} of samples state a confidence: Brier score {brier}, calibration error {error}."
    if "votes" in found:
        names = {entry["label"]: entry["name"] for entry in run.manifest["checkpoints"]}
        for label, own in found["votes"]["checkpoints"].items():
            if label in (BASE, RL, found["votes"]["peak"]):
                most, peak = (
                    max(own["accuracy"]),
                    ", the peak" if label == found["votes"]["peak"] and len(names) > 1 else "",
                )
                pairs = {"all": "", "within": "within members ", "between": "between members "}
                together = ", ".join(f"{pairs[k]}{Estimate.of(v)}" for k, v in own["error_correlation"].items())
                yield (
                    f"The majority of {most} votes is right in {Estimate.of(own['accuracy'][most])} for "
                    f"'{names[label]}'{peak}. Two samples' errors have a correlation of {together}."
                )
    if "members" in found:
        yield (
            f"The entrance tells {of('members', 'divergence')} nats about which member wrote it. The thicket covers "
            f"{of('members', 'lead'):+.3f} more than a member, "
            f"and entrances give {of('members', 'by_entrance'):.0%} of that."
        )


def _beyond_chance(found: Estimate, does: str) -> str:
    return f"{does} ({found:.1%})" if found.low > 0 else f"shows no sign that it {does}"


def _means_of(table: pd.DataFrame) -> dict[str, dict[str, float]]:
    return {name: vars((share if name in expansion.SHARES else mean)(table[name])) for name in table}
