"""Which figures a run has, and their tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from entrance_lens.analysis.maps import against_control, slopes
from entrance_lens.analysis.maps.layer_map import is_sampled, mapped
from entrance_lens.analysis.measures import arms, first_tokens, training_probes, votes
from entrance_lens.analysis.measures.coverage import always_solved, verified
from entrance_lens.analysis.measures.pass_curve import has_band
from entrance_lens.analysis.measures.preambles import entropy_split
from entrance_lens.analysis.measures.sharpening import is_measured
from entrance_lens.analysis.naming import is_free
from entrance_lens.errors import InputError
from entrance_lens.figures.added import added_plots
from entrance_lens.figures.panels import Plot
from entrance_lens.figures.plots import (
    attribution,
    blends,
    claims,
    components,
    coverage,
    depth,
    entrances,
    experiment_votes,
    experiments,
    inside,
    layer_map,
    length,
    pass_curve,
    positions,
    preambles,
    sharpening,
    sweeps,
    timing,
    tokens,
    tradeoffs,
    training,
)
from entrance_lens.runs.store import Run, derived, is_alone, kind_of, lacks_texts

SECTIONS = {
    "Where the gap sits": (
        *layer_map.PLOTS,
        attribution.SWAP_CHECK,
        preambles.CROSSED,
        sweeps.BY_BLOCK,
        sweeps.BY_WINDOW,
    ),
    "Which tokens, and when": (*tokens.PLOTS, timing.WHEN),
    "What the change is": inside.PLOTS,
    "Is it mere sharpening?": sharpening.PLOTS,
    "What was lost": (
        coverage.AGAINST_K,
        length.AGAINST_THE_LIMIT,
        pass_curve.DIFFERENCE,
        coverage.TRAJECTORY,
        claims.ALWAYS_SOLVED,
        training.ENTROPY_LAW,
        training.VOTES,
        training.RELIABILITY,
    ),
    "The entrance": (
        entrances.FIRST_TOKEN,
        entrances.DISTRIBUTIONS,
        entrances.ACCESS_AND_EXECUTION,
        claims.SPLIT,
        preambles.ENDINGS,
        claims.STAIRCASE,
        positions.SHIFT,
        positions.ENTROPY,
    ),
    "What brings it back": (
        blends.LATE_LAYERS,
        blends.GRID,
        blends.ENTRANCE_OR_MIDWAY,
        blends.PROMPTS,
        tradeoffs.FRONTIER,
        *tradeoffs.SWEEPS,
    ),
    "Inside the layers": (attribution.SHAPLEY, *components.PLOTS, depth.LENS, depth.RESIDUALS),
}
FIGURE_NAMES = [plot.name for plots in SECTIONS.values() for plot in plots]
SCORED_SECTIONS = {
    "Accuracy and diversity": (
        *(coverage.AGAINST_K, pass_curve.DIFFERENCE, coverage.TRAJECTORY),
        *(claims.ALWAYS_SOLVED, training.VOTES),
    )
}

ALONE_SECTIONS = {"This checkpoint": (coverage.AGAINST_K, claims.STAIRCASE, positions.ENTROPY, depth.LENS)}
EXPERIMENT_SECTIONS = {"Accuracy and coverage": experiments.PLOTS, "The vote": experiment_votes.PLOTS}


def sections(run: Run) -> dict[str, list[Plot]]:
    kinds: dict[str, Mapping[str, Sequence[Plot]]] = {"scored": SCORED_SECTIONS, "experiment": EXPERIMENT_SECTIONS}
    built_in = kinds.get(kind_of(run), ALONE_SECTIONS if is_alone(run) else SECTIONS)
    offered = {"Your probes and claims": added_plots(run), **built_in}
    drawn = {
        title: [_captioned(run, p) for p in plots if set(p.needs) <= _has(run)] for title, plots in offered.items()
    }
    return {title: plots for title, plots in drawn.items() if plots}


def _captioned(run: Run, plot: Plot) -> Plot:
    return replace(plot, caption=" ".join([plot.caption, *(note for needs, note in plot.notes if needs in _has(run))]))


def figure_names(run: Run) -> list[str]:
    """The names that `figure_table` takes for this run.

    Args:
        run: A finished run.
    """
    return [plot.name for plots in sections(run).values() for plot in plots]


def figure_table(run: Run, name: str) -> pd.DataFrame:
    """A row for each mark of the figure, with its estimate, interval and number of problems.

    Args:
        run: A finished run.
        name: One of `figure_names(run)`.
    """
    for plot in (plot for plots in sections(run).values() for plot in plots if plot.name == name):
        return plot.table(run)
    raise InputError(f"This run has no figure '{name}'. It has: {', '.join(figure_names(run))}.")


@derived
def _has(run: Run) -> set[str]:
    if kind_of(run) == "experiment":
        voting, kept = bool(run.manifest["study"]["votes"]), run.table("checkpoints").groupby("arm")["step"].nunique()
        conditions = {"votes": voting, "matched": not voting, "kept": kept.max() > 2}
        return {*run.tables, *(name for name, holds in conditions.items() if holds)}
    compared = len(run.manifest["checkpoints"]) > 1
    conditions = {
        "fitted temperature": is_measured(run),
        "entrance readers": "entrance_reading" in run.tables and len(run.table("entrance_reading")),
        "free text": is_free(run),
        "by family": run.manifest["study"]["unit"] == "family",
        "map by site": slopes.TABLE in run.tables or "attribution" in run.tables,
        "heads by slopes" if "heads_of" in run.manifest else "heads by patching": True,
        "first tokens": first_tokens.are_compared(run),
        "verified": verified(run),
        "lengths": compared and verified(run) and is_free(run) and "tokens" in run.table("samples"),
        "pass@k band": has_band(run),
        "texts": not lacks_texts(run),
        "votes": votes.has_one_answer(run),
        "entropy_law": "entropy_law" in training_probes.entries(run),
        "always_solved": compared and len(always_solved(run)),
        "loss_split": "crossed_access" in run.tables and len(entropy_split(run)),
    }
    if "control" in run.manifest:
        conditions |= {f"control {outcome}": True for outcome in against_control.maps(run)}
    if is_sampled(run):
        conditions |= {f"sampled {outcome}": True for outcome in mapped(run)}
    return {*run.tables, *arms.kinds(run), *(name for name, holds in conditions.items() if holds)}
