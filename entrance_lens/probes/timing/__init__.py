"""When in training was diversity lost and accuracy gained, and in which layers?"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from entrance_lens.analysis import arms, judgement
from entrance_lens.analysis.naming import as_measured, checkpoint_labels, is_free, outcome_name, settings_line
from entrance_lens.drawing.panels import READING, Plot, figure, panel
from entrance_lens.probes.layer_map.credit import POINTS_A_PROBLEM
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Deferred, Probe, on_request
from entrance_lens.runs.store import Run, derived
from entrance_lens.stats.contrasts import clear_leader
from entrance_lens.stats.estimators import first_reaching
from entrance_lens.stats.intervals import Estimate, mean, ratio, statistic

MEASURES = ("diversity", "pass_at_1")


def steps(run: Run) -> dict[str, int]:
    """By label. Where the real ones are not known, checkpoints are numbered in their order."""
    labels = checkpoint_labels(run)
    return dict(zip(labels, run.manifest.get("steps") or range(len(labels)), strict=True))


def axis_name(run: Run) -> str:
    return "training step" if run.manifest.get("steps") else "checkpoint number"


@derived
def parts_by_step(run: Run, measure: str) -> pd.DataFrame:
    """[problem, (step, group of layers)]: the part of the gap, base minus that checkpoint."""
    table = run.table("when")
    table = table.assign(step=table["checkpoint"].map(steps(run)))
    order = pd.MultiIndex.from_product([sorted(table["step"].unique()), table["group"].unique()])
    return table.pivot(index="problem", columns=["step", "group"], values=measure).reindex(columns=order).dropna()


def totals(run: Run, measure: str) -> pd.DataFrame:
    """[problem, step], from the base's step on."""
    summed = parts_by_step(run, measure).T.groupby(level=0).sum().T
    return summed.reindex(columns=list(steps(run).values()), fill_value=0.0)


class Halfway(NamedTuple):
    """The steps by which half of each final change has come, by linear interpolation between checkpoints."""

    diversity: Estimate
    pass_at_1: Estimate
    lag: Estimate
    """The first minus the second."""


def halfway(run: Run) -> Halfway | None:
    """None unless both final changes are established, and a checkpoint lies between the two ends."""
    lost, gained = totals(run, "diversity").align(totals(run, "pass_at_1"), join="inner")
    if lost.shape[1] < 3 or not all(
        judgement.is_established(run, measure) for measure in arms.outcome_columns(run).values()
    ):
        return None
    along = lost.columns.to_numpy(float)
    values = np.stack([lost, gained], axis=1)

    def combined(*weights: int) -> Estimate:
        with np.errstate(divide="ignore", invalid="ignore"):
            return statistic(values, lambda means: first_reaching(means / means[..., -1:], 0.5, along) @ weights)

    return Halfway(combined(1, 0), combined(0, 1), combined(1, -1))


def _findings(run: Run) -> Iterator[str]:
    name = outcome_name(run, arms.diversity_outcome(run))
    axis = axis_name(run)
    if not (found := halfway(run)):
        yield (
            f"To say whether {name} changes before pass@1 takes a checkpoint between the two ends, and a clear change "
            "in both."
        )
        return
    order = "before" if found.lag.high < 0 else "after" if found.lag.low > 0 else "neither clearly before nor after"
    digits = ".0f" if max(steps(run).values()) >= 1000 else ".3g"
    yield (
        f"Half of the change in {name} has come by {axis} {found.diversity:{digits}}, and half of that in pass@1 by "
        f"{found.pass_at_1:{digits}}. So it comes {order} the change in accuracy, by {found.lag:+{digits}}. Both are "
        "interpolated between checkpoints." + ("" if run.manifest.get("steps") else " Give --steps for real steps.")
    )
    _, first, *_, last = steps(run).values()
    lost, gained = (parts_by_step(run, measure) for measure in MEASURES)
    for step in (first, last):
        yield f"At {axis} {step}, {_which_leads(lost[step], name)}, and {_which_leads(gained[step], 'pass@1')}."


def _which_leads(by_group: pd.DataFrame, name: str) -> str:
    total = by_group.sum(axis=1)
    if not mean(total).excludes_zero:
        return f"no change in {name} is established"
    if (first := clear_leader(dict(by_group.items()))) is None:
        return f"no layer clearly leads the change in {name}"
    return f"the largest part of the change in {name} is in {first}, {ratio(by_group[first], total):.0%}"


def _figure(run: Run) -> pd.DataFrame:
    curves = []
    maps = []
    over = axis_name(run)
    for measure, outcome, (verb, sign) in zip(
        MEASURES, arms.outcome_columns(run), (("lost", 1), ("gained", -1)), strict=True
    ):
        name = f"{as_measured(run, outcome_name(run, outcome))} {verb}"
        curves += [
            {"x": step, "series": name} | vars(mean(sign * total)) for step, total in totals(run, measure).items()
        ]
        cells = [
            {"x": step, "y": group} | vars(mean(sign * part))
            for (step, group), part in parts_by_step(run, measure).items()
        ]
        maps.append(
            panel(
                "cell",
                pd.DataFrame(cells),
                "x",
                verb,
                over,
                panel=name,
                scale="steps",
                x_low=min(steps(run).values()),
            )
        )
    whole = panel("curve", pd.DataFrame(curves), "x", "change since the base", over, panel="All layers together")
    return figure(whole, *maps, note=settings_line(run, top_p=is_free(run)))


WHEN = Plot(
    "when",
    "When it happened, and in which layers",
    "Each checkpoint is set against the base, and its gap is divided among the layers as in the main map. A column "
    "ends at its checkpoint's step and begins at the one before. " + READING,
    ("when",),
    _figure,
)


def _summary(run: Run) -> dict[str, Any]:
    found = halfway(run)
    if not found:
        return {}
    return {
        "changes": {"when": {"axis": axis_name(run)} | {name: vars(step) for name, step in found._asdict().items()}}
    }


PROBES = [
    Probe(
        "when",
        Deferred("entrance_lens.probes.timing.timing_measure").when,
        of="against_base",
        tables={"when": "problem group diversity pass_at_1"},
        settings=("samples", "groups"),
        depends=lambda batch: {"method": "slopes"},
        requires=(ONE_SET_OF_LAYERS, VERIFIER),
        by_default=on_request,
        completions=lambda batch: 0 if batch.is_exact else 2 * POINTS_A_PROBLEM * batch.samples,
        section="Which tokens, and when",
        plots=[WHEN],
        finding=_findings,
        summary=_summary,
    )
]
