"""The tokens of the samples behind a map: each one's part, those that recur, and what each checkpoint would write.

The samples are drawn on the *path*, from weights a share `t` of the way from RL to the base. A token's *score* is how
fast the sample's log-probability rises as the weights that predict that token move toward the base. A sample's *credit*
is what it adds to the outcome. Their product is the token's *part* of the gap, base minus RL. A `position` is a kind of
token, such as the entrance.

The run stores one score a token, summed over the sites. Only the leading samples have one for each site too.
"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from entrance_lens.analysis import groups
from entrance_lens.analysis.coverage import Outcome
from entrance_lens.analysis.naming import words
from entrance_lens.probes.layer_map import cells, credit
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.intervals import mean
from entrance_lens.tasks.roles import ROLES

CHOICES = "path_choices"
"""For the samples that carry most: the likeliest tokens of each checkpoint at each step."""
SITE_SCORES = "path_sites"
"""For the same samples: `scores` by token and then site, as whole multiples of `scale`."""
CHOICES_KEPT = 3
TOKENS_LISTED = 6
LEAST_PROBLEMS = 3
"""A token recurs if it has a part in so many."""
ALL_BUT_CERTAIN = 0.99
POSITIONS = list(dict.fromkeys(map(groups.position_of, ROLES)))
POSITION_OF_ROLE = np.array([POSITIONS.index(groups.position_of(role)) for role in ROLES])


@derived
def path_with_tokens(run: Run) -> pd.DataFrame:
    """The path's samples in their order, each with its tokens."""
    samples = run.table(credit.TABLE)[[*credit.KEYS, "correct", "reason"]]
    return samples.merge(run.table(credit.TOKEN_TABLE), on=credit.KEYS, how="left")


def pieces(sample: Any) -> list[str]:
    """The text of each token of a row of the path's tokens."""
    ends = np.cumsum(sample.widths).tolist()
    return [sample.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def verdict_of(sample: Any) -> str:
    return "correct" if sample.correct else words(sample.reason)


def by_token(run: Run, measure: Outcome, problem: str | None = None) -> pd.DataFrame:
    """A row for each token of each sample on the path, with the `part` of its problem's gap that arises there.

    Unlike the map's cells, the parts are not corrected to sum to the gap.
    """
    samples = credit.credited_tokens(run, measure)
    samples = samples[samples["problem"] == problem] if problem else samples
    counts = samples["scores"].map(len)
    positions = np.array(list(map(groups.position_of, ROLES)))
    steps: list[int] = []
    texts: list[str] = []
    for row in samples.itertuples():
        texts += pieces(row)
        steps += range(len(row.ids) - len(row.widths), len(row.ids))
    return (
        samples.loc[samples.index.repeat(counts), credit.KEYS]
        .reset_index(drop=True)
        .assign(
            step=steps,
            token=texts,
            position=positions[np.concatenate(samples["roles"].tolist())],
            part=np.concatenate(samples["scores"].tolist()) * np.repeat(samples["credit"].to_numpy(), counts),
        )
    )


def site_scores(run: Run, sample: Any) -> tuple[float, Int[np.ndarray, "token site"]] | None:
    """For a row of the path's tokens, if they are stored: the scale, and each score in multiples of it."""
    row = _stored_site_scores(run).get((sample.problem, sample.t, sample.sample))
    return row and (float(row.scale), np.reshape(row.scores, (len(sample.scores), -1)))


@derived
def _stored_site_scores(run: Run) -> dict[tuple[Any, ...], Any]:
    rows = run.table(SITE_SCORES).itertuples() if SITE_SCORES in run.tables else ()
    return {(row.problem, row.t, row.sample): row for row in rows}


def _by_token_and_problem(run: Run) -> pd.DataFrame:
    """Keyed by position, token and problem: the summed `score`, and the summed part of each outcome."""
    path = path_with_tokens(run)
    credits = {outcome: cells.slopes_for(run, outcome).credits for outcome in cells.mapped(run)}
    tables = []
    for problem, rows in path.groupby("problem").indices.items():
        samples = path.iloc[rows]
        lengths = samples["scores"].map(len).to_numpy()
        # The prompt's tokens have no stored ids, so their places stand in.
        ids = [
            np.r_[len(written) - length : 0, written] for written, length in zip(samples["ids"], lengths, strict=True)
        ]
        positions = POSITION_OF_ROLE[np.concatenate(samples["roles"].tolist())]
        kinds = np.concatenate(ids).astype(np.int64) * len(POSITIONS) + positions
        _, firsts, kind_of = np.unique(kinds, return_index=True, return_inverse=True)

        text = "".join(samples["text"])
        edges = np.append(0, np.concatenate(samples["widths"].tolist()).cumsum(dtype=np.int64))
        tokens = [
            text[start:end] for start, end in zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), strict=True)
        ]
        scores = np.concatenate(samples["scores"].tolist())
        sums = {
            outcome: np.bincount(kind_of, scores * np.repeat(weights[rows], lengths))
            for outcome, weights in credits.items()
        }
        keys = {"position": positions[firsts], "token": tokens, "problem": problem}
        tables.append(pd.DataFrame(keys | sums | {"score": np.bincount(kind_of, scores)}))
    return pd.concat(tables).groupby(["position", "token", "problem"], sort=False).sum()


@derived
def recurring_tokens(run: Run) -> pd.DataFrame:
    """For each `outcome` and `position`, the tokens with the largest part over all layers and problems.

    They are ranked by the size of the mean less its standard error, so that one problem's noise does not lead. `in_rl`
    says whether RL's weights clearly make the samples `less` or `more` likely there, and `agreeing` counts the problems
    whose part has the sign of the mean.
    """
    table = _by_token_and_problem(run)
    problems = pd.Index(sorted(run.table(credit.TABLE)["problem"].unique()), name="problem")
    kind_of = table.groupby(["position", "token"], sort=False).ngroup().to_numpy()
    kinds = table.index.droplevel("problem")[np.unique(kind_of, return_index=True)[1]].to_frame(index=False)
    rows = []
    for outcome in cells.mapped(run):
        parts = table[outcome].to_numpy()
        means = np.bincount(kind_of, parts) / len(problems)
        variances = (np.bincount(kind_of, parts**2) / len(problems) - means**2).clip(min=0)
        sureness = np.abs(means) - np.sqrt(variances / len(problems))
        recurs = np.bincount(kind_of, parts != 0) >= min(LEAST_PROBLEMS, len(problems))
        ranked = kinds.assign(sureness=sureness)[recurs].sort_values("sureness", ascending=False, kind="stable")
        for kind in ranked.groupby("position").head(TOKENS_LISTED).itertuples():
            of_kind = table[kind_of == kind.Index].droplevel(["position", "token"])
            by_problem = of_kind[outcome].reindex(problems, fill_value=0.0)
            slope = mean(of_kind["score"].reindex(problems, fill_value=0.0))
            in_rl = "" if not slope.excludes_zero else "less" if slope.estimate > 0 else "more"
            rows.append(
                {"outcome": outcome, "position": POSITIONS[kind.position], "token": kind.token}
                | vars(mean(by_problem))
                | {"agreeing": int((by_problem * by_problem.mean() > 0).sum()), "in_rl": in_rl}
            )
    columns = ["outcome", "position", "token", "estimate", "low", "high", "n", "agreeing", "in_rl"]
    return pd.DataFrame(rows, columns=columns)


@derived
def _stored_choices(run: Run) -> dict[tuple[Any, ...], Any]:
    rows = run.table(CHOICES).itertuples() if CHOICES in run.tables else ()
    return {(row.problem, row.t, row.sample, row.kind): row for row in rows}


def choices_at(run: Run, sample: Any, steps: list[int]) -> list[list[Any] | None] | None:
    """For each step and then each checkpoint: the written token's chance, and its likeliest tokens with theirs.

    A step has None in the prompt, and nothing where both are all but certain. All is None if they are not stored.
    """
    stored = [_stored_choices(run).get((sample.problem, sample.t, sample.sample, label)) for label in (BASE, RL)]
    if any(row is None for row in stored):
        return None

    def of_checkpoint(row: Any, step: int) -> list[Any]:
        kept = slice(step * CHOICES_KEPT, (step + 1) * CHOICES_KEPT)
        likeliest = zip(row.tokens[kept], row.chances[kept].tolist(), strict=True)
        return [round(float(row.written[step]), 2), [[token, round(p, 2)] for token, p in likeliest if p >= 0.005]]

    def of_step(step: int) -> list[Any]:
        is_certain = all(row.written[step] >= ALL_BUT_CERTAIN for row in stored if row)
        return [] if is_certain else [of_checkpoint(row, step) for row in stored]

    return [of_step(step) if step >= 0 else None for step in steps]
