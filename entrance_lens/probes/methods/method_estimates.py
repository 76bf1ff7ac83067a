"""A study of training methods: every measure of every arm, beside its base and its control.

Intervals allow for both other seeds and other problems, except for the crossover and calibration, which pool the seeds.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from entrance_lens.analysis import groups
from entrance_lens.probes.samples import expansion
from entrance_lens.probes.votes import vote_results
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.estimators import found_within_strata, member_of
from entrance_lens.stats.intervals import Estimate, across_seeds, crossed, crossed_ratio, crossed_share

MATCHED_SHARE = 0.5
"""Methods are compared where pass@1 has made this share of their control's gain."""
Named = Iterator[tuple[str, Estimate]]


def arms(run: Run) -> list[str]:
    return list(run.manifest["study"]["arms"])


def unit(run: Run) -> str:
    return run.manifest["experiment"]["unit"]


def control(run: Run, arm: str) -> str:
    return run.manifest["experiment"]["controls"][arm]


@derived
def checkpoints(run: Run, arm: str) -> pd.DataFrame:
    """[seed, step]: the key of each of an arm's checkpoints. Step 0 is its base."""
    table = run.table("checkpoints")
    return table[table["arm"] == arm].pivot(index="seed", columns="step", values="checkpoint")


@derived
def measured(run: Run, measure: str) -> pd.DataFrame:
    """[checkpoint, problem]. `votes N` is a majority's accuracy, and `errors PAIRS` a term of the error correlation."""
    kind, _, detail = measure.partition(" ")
    if kind == "votes":
        table = _vote_curves(run).query(f"votes == {detail}")
        measure = "accuracy"
    elif kind == "errors":
        table = _error_terms(run)
        measure = detail
    else:
        table = run.table("measures")
    return table.pivot(index="checkpoint", columns="problem", values=measure)


def along(run: Run, arm: str, measure: str) -> np.ndarray:
    """[step, seed, problem]."""
    table = measured(run, measure)
    return np.stack([table.loc[keys].to_numpy(float) for _, keys in checkpoints(run, arm).items()])


@derived
def samples_of(run: Run) -> dict[str, pd.DataFrame]:
    return dict(iter(run.table("samples").drop(columns="completion").groupby("checkpoint")))


@derived
def _vote_curves(run: Run) -> pd.DataFrame:
    return pd.concat(
        vote_results.vote_curves(samples, run.manifest["study"]["votes"]) for samples in samples_of(run).values()
    )


@derived
def _error_terms(run: Run) -> pd.DataFrame:
    terms = {key: vote_results.error_terms(samples) for key, samples in samples_of(run).items()}
    return pd.concat(terms, names=["checkpoint"]).reset_index()


def over_training(run: Run, arm: str, measure: str) -> pd.DataFrame:
    """A row for each step, with the estimate of a share. `errors PAIRS` gives the correlation."""
    values = along(run, arm, measure)
    if measure.startswith("errors"):
        found = map(crossed_ratio, values, along(run, arm, "errors variance"))
    else:
        found = map(crossed_share, values)
    return pd.DataFrame(map(vars, found)).assign(step=checkpoints(run, arm).columns)


def matched_level(run: Run, arm: str) -> float:
    """The pass@1 at which the arm is compared with its control. NaN if the control gains nothing."""
    first, *_, last = along(run, control(run, arm), "pass_at_1").mean(axis=(1, 2))
    return first + MATCHED_SHARE * (last - first) if last > first else math.nan


def at_matched_accuracy(run: Run, arm: str) -> np.ndarray | None:
    """[seed, problem]: coverage where each seed first reaches the level, on the line between two checkpoints."""
    level = matched_level(run, arm)
    accuracy = along(run, arm, "pass_at_1").mean(2)
    covered = along(run, arm, unit(run))
    rows = []
    for seed, of_seed in enumerate(accuracy.T):
        if not (of_seed >= level).any():
            return None
        after = int((of_seed >= level).argmax())
        before = max(after - 1, 0)
        share = (level - of_seed[before]) / (of_seed[after] - of_seed[before]) if after else 0.0
        rows.append((1 - share) * covered[before, seed] + share * covered[after, seed])
    return np.stack(rows)


def rows_at(run: Run, arm: str, name: str, place: int = -1) -> pd.DataFrame:
    """A table's rows, if there are any, for the arm's last checkpoints, or with `place` 0 for its bases."""
    table = run.table(name) if name in run.tables else pd.DataFrame({"checkpoint": []})
    return table[table["checkpoint"].isin(checkpoints(run, arm).iloc[:, place])]


@derived
def estimates(run: Run) -> pd.DataFrame:
    """Keyed by arm and measure. One that an arm lacks has no row."""
    parts = (_levels, _expansion, _calibration, _votes, _members, _layers)
    rows = [
        {"arm": arm, "measure": name} | vars(value)
        for arm in arms(run)
        for part in parts
        for name, value in part(run, arm)
        if not math.isnan(value.estimate)
    ]
    return pd.DataFrame(rows)


def _levels(run: Run, arm: str) -> Named:
    names = {"pass_at_1": "pass@1", unit(run): "coverage", "entrance_entropy": "entrance entropy"}
    names |= {"distinct": "distinct coverage"} if unit(run) in ("family", "canonical") else {}
    for measure, name in names.items():
        values = along(run, arm, measure)
        level = crossed if measure == "entrance_entropy" else crossed_share
        yield name, level(values[-1])
        yield f"base's {name}", level(values[0])
        yield f"{name} against the base", crossed(values[-1] - values[0])
        if arm != control(run, arm):
            yield f"{name} against the control", crossed(values[-1] - along(run, control(run, arm), measure)[-1])
    if not run.manifest["study"]["votes"] and (matched := at_matched_accuracy(run, arm)) is not None:
        yield "matched coverage", crossed_share(matched)
        if arm != control(run, arm) and (theirs := at_matched_accuracy(run, control(run, arm))) is not None:
            yield "matched coverage against the control", crossed(matched - theirs)


def _expansion(run: Run, arm: str) -> Named:
    pairs = [[samples_of(run)[key] for key in row] for row in checkpoints(run, arm).iloc[:, [0, -1]].to_numpy()]
    curves = (pd.concat(map(_pass_at_k, side)).groupby(level=0).mean() for side in zip(*pairs, strict=True))
    yield "crossover", expansion.crossover(*curves)
    kinds: dict[str, pd.Series | None] = {"problems": None}
    if "solutions" in run.tables:
        kinds["families"] = run.table("solutions").groupby("problem")["family"].nunique()
    for kind, units in kinds.items():
        tables = [expansion.gained_and_lost(before, after, units) for before, after in pairs]
        for name in tables[0]:
            level = crossed_share if name in expansion.SHARES else crossed
            yield f"{kind} {name.replace('_', ' ')}", level([table[name] for table in tables])
    accuracy, entropy = (along(run, arm, name).transpose(1, 2, 0) for name in ("pass_at_1", "token_entropy"))
    if accuracy.shape[2] >= expansion.MIN_LAW_POINTS:
        fits = [expansion.fit_law(np.stack(of_seed).mean(axis=1)) for of_seed in zip(accuracy, entropy, strict=True)]
        yield "entropy law's ceiling", across_seeds([fit["ceiling"] for fit in fits])
        yield "entropy law's R squared", across_seeds([fit["r_squared"] for fit in fits])


def _pass_at_k(samples: pd.DataFrame) -> pd.DataFrame:
    member = member_of(samples)
    hits = samples["correct"].groupby([samples["problem"], member]).sum().unstack()
    found = found_within_strata(hits.to_numpy(), len(samples) // hits.size)
    return pd.DataFrame(found, hits.index, range(1, found.shape[1] + 1))


def _calibration(run: Run, arm: str) -> Named:
    for prefix, place in (("", -1), ("base's ", 0)):
        if len(table := rows_at(run, arm, "confidence", place)):
            yield from (
                (prefix + name.replace("_", " "), value)
                for name, value in vote_results.calibration_scores(table).items()
            )


def _votes(run: Run, arm: str) -> Named:
    if not (counts := sorted(run.manifest["study"]["votes"])):
        return
    for count in counts:
        values = along(run, arm, f"votes {count}")
        yield f"vote of {count}", crossed_share(values[-1])
        yield f"base's vote of {count}", crossed_share(values[0])
    yield "vote against the base", crossed(values[-1] - values[0])
    if arm != control(run, arm):
        theirs = along(run, control(run, arm), f"votes {counts[-1]}")
        yield "vote against the control", crossed(values[-1] - theirs[-1])
        members = run.manifest["study"]["arms"][arm].get("thicket", {}).get("members", 0)
        steps = checkpoints(run, control(run, arm)).columns
        if members and (step := checkpoints(run, arm).columns[-1] // members) in steps:
            yield "vote against the step-matched control", crossed(values[-1] - theirs[steps.get_loc(step)])
    variance = along(run, arm, "errors variance")
    yield "base's error correlation", crossed_ratio(along(run, arm, "errors all")[0], variance[0])
    yield "error correlation", crossed_ratio(along(run, arm, "errors all")[-1], variance[-1])
    if not np.isnan(along(run, arm, "errors between")[-1]).all():
        for pairs in ("within", "between"):
            products = along(run, arm, f"errors {pairs}")[-1]
            yield f"error correlation {pairs} members", crossed_ratio(products, variance[-1])


def _by_seed(table: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """[seed, problem]: the sums of `values`, which has an entry for each row of the table."""
    return values.groupby([table["checkpoint"], table["problem"]]).sum().unstack()


def _members(run: Run, arm: str) -> Named:
    if (table := rows_at(run, arm, "members")).empty:
        return
    for n, at_n in table.groupby("n"):
        lead, by_entrance = (_by_seed(at_n, at_n[name] - at_n["member"]) for name in ("thicket", "shared_entrances"))
        yield f"lead over a member at {n}", crossed(lead)
        yield f"entrances' share of it at {n}", crossed_ratio(by_entrance, lead)
    yield "members' entrance divergence", crossed(_by_seed(at_n, at_n["divergence"]))


def _layers(run: Run, arm: str) -> Named:
    if (table := rows_at(run, arm, "attribution")).empty:
        return
    whole = _by_seed(table, table["value"])
    layers = table["block"].map(lambda b: f"block {b}" if b >= 0 else "outside")
    yield "attributed gap", crossed(whole)
    for layer in sorted(layers.unique(), key=lambda name: name == "outside"):
        yield f"gap in {layer}", crossed(_by_seed(table, table["value"] * (layers == layer)))
    at_entrance = _by_seed(table, table["value"] * (table["role"].map(groups.position_of) == groups.ENTRANCE))
    if crossed(whole).excludes_zero:
        yield "entrance's share of the gap", crossed_ratio(at_entrance, whole)
