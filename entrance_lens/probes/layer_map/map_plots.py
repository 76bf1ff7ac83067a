"""The map of an outcome as a heatmap of layers by positions, its finer parts, and its checks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from entrance_lens.analysis import attempts, coverage, groups
from entrance_lens.analysis.groups import POSITION_NAMES, group_name
from entrance_lens.analysis.naming import (
    is_free,
    layer_name,
    metric_line,
    metric_name,
    outcome_name,
    role_name,
    settings_line,
    words,
)
from entrance_lens.drawing.panels import (
    COLUMN_SUM,
    ENTRANCE_LOOK,
    READING,
    ROW_SUM,
    VALUES,
    Plot,
    by_branch,
    figure,
    panel,
)
from entrance_lens.probes.layer_map import cells, credit, map_checks
from entrance_lens.probes.layer_map.cells import CELL_KEYS, by_site, leading_outcome
from entrance_lens.runs import migrations
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import means_by

_LOST, _GAINED = "Orange is what RL lost there, and purple what it gained.", "Purple is accuracy that RL gained there."


def heatmap(run: Run, outcome: str) -> pd.DataFrame:
    return heatmap_of(cells.of_outcome(run, outcome), outcome_name(run, outcome), settings_line(run))


def exact_heatmap(run: Run, table: str) -> pd.DataFrame:
    """A finite format has few tokens, so each role gets a column."""
    found = cells.of_table(run, table, True)
    name = metric_name(run, table)
    note = metric_line(run, table) + (attempts.note_on_missing(run) if "entropy" in name else "")
    return heatmap_of(found, name, note, partial(role_name, run))


def heatmap_of(
    found: cells.LayerMap, name: str, note: str, column_name: Callable[[str], str] = POSITION_NAMES.__getitem__
) -> pd.DataFrame:
    rows = [
        {"series": "cell", "y": group_name(group), "span": span} | vars(found.part(group, span))
        for group, span in found.cells
    ]
    rows += [{"series": COLUMN_SUM, "span": span} | vars(found.part(positions=span)) for span in found.by_positions]
    rows += [{"series": ROW_SUM, "y": group_name(group)} | vars(found.part(group)) for group in found.by_group]
    table = pd.DataFrame(rows)
    title = f"Base minus RL in {name}: {found.total:+.3f}"
    is_entrance = (table["series"] == "cell") & (table["span"].map(groups.position_of, "ignore") == groups.ENTRANCE)
    table["span"] = table["span"].map(column_name, "ignore")
    quantity = f"{_in_short(name)}, base minus RL"
    look = np.where(is_entrance, ENTRANCE_LOOK, "")
    return figure(panel("cell", table, "span", quantity, "token that is predicted", panel=title, look=look), note=note)


def _in_short(name: str) -> str:
    return "coverage" if "coverage" in name else "nats" if "(nats)" in name else name.removeprefix("predicted ")


def _caption(name: str, colours: str) -> str:
    return (
        f"Each cell is the change in {name} as those layers move to the base's weights at those positions. {colours} "
        f"The cells add up to the gap, base minus RL, and the grey bars sum rows and columns. {READING}"
    )


def _sampled(outcome: str, name: str, colours: str) -> Plot:
    notes = ((migrations.CHAIN, "The entrance's column includes any text before it."),)
    title = f"The sampled map of {name}"
    table = partial(heatmap, outcome=outcome)
    return Plot(
        f"map_{outcome}",
        title,
        _caption(name, colours),
        (),
        table,
        notes,
        lambda run: cells.is_sampled(run) and outcome in cells.mapped(run),
    )


def _exact(table: str, title: str, caption: str, *notes: tuple[Callable[[Run], bool], str]) -> Plot:
    return Plot(table, title, caption, (table,), partial(exact_heatmap, table=table), notes)


PLOTS = (
    _sampled(coverage.COVERAGE, "coverage", _LOST),
    _sampled(coverage.PASS_AT_1, "pass@1", _GAINED),
    _sampled(coverage.PASS_AT_K, "pass@k", _LOST),
    _exact(
        cells.MAP,
        "By layer and position",
        _caption("the measure", _LOST),
        (
            lambda run: run.manifest["study"]["unit"] == "family",
            "A family is all the solutions with one entrance, so this coverage favours the entrance's columns.",
        ),
        (is_free, "The text before the entrance is held fixed here; the sampled maps show coverage and accuracy."),
    ),
    _exact(cells.ACCURACY_MAP, "pass@1 by layer and position", _caption("pass@1", _GAINED)),
    _exact(
        cells.TRACE_MAP,
        "By block and position, over whole traces",
        "Nothing is held fixed here, so the preamble and the retries count. Unless the title marks it as retired, it "
        "is a sampled map with a group for each block, and `entrance` runs from the first written token to its end.",
    ),
)


def _against_exact(run: Run, table: pd.DataFrame, exact: str, quantity: str) -> pd.DataFrame:
    """Each `name` has an exact estimate, and the map's in columns that end in `_map`."""
    mapped = table[["name"]].assign(**{key: table[f"{key}_map"] for key in VALUES})
    parts = (panel("row", rows, "name", quantity, series=name) for name, rows in (("the map", mapped), (exact, table)))
    return figure(*parts, note=metric_line(run))


def swap_check(run: Run) -> pd.DataFrame:
    table = map_checks.swap_check(run)
    table["name"] = table["layer"].map(layer_name) + ", " + table["role"].map(partial(role_name, run))
    return _against_exact(run, table, "exact swap of that cell alone", f"change in {metric_name(run)}")


def shapley(run: Run) -> pd.DataFrame:
    table = map_checks.shapley_check(run)
    table["name"] = table["group"].mask(table["disagree"], table["group"] + " (disagree)")
    return _against_exact(run, table, "exact Shapley value", f"part of the gap in {metric_name(run)}")


SWAP_CHECK = Plot(
    "cell_swaps",
    "The largest cells, checked by exact swaps",
    "The map moves all cells together, and a swap moves one alone. They agree unless cells interact or the metric "
    "bends between the two checkpoints. The cells were chosen on these same problems, so their sizes lean high.",
    ("cell_swaps",),
    swap_check,
)

SHAPLEY = Plot(
    "shapley",
    "The map, checked by exact Shapley values",
    "Both sum to the gap. A group is marked where the two differ by over 5% of the gap and the interval of their "
    "difference excludes zero: that group interacts with the others, and its share depends on the method.",
    ("shapley", "attribution"),
    shapley,
)


def sweep_curves(run: Run, span: str) -> pd.DataFrame:
    means = means_by(
        run.table("sweeps").query("span == @span"), ["intervention", "direction", "first", "last"], "effect"
    )
    everywhere = f"alpha {run.manifest['study']['alpha']:g}, all positions"
    means = means.assign(
        series=means["direction"].map({"restore": "restore: base into RL", "induce": "induce: RL into base"}),
        look=means["direction"].map({"restore": BASE, "induce": RL}),
        panel=[
            f"{words(k)} ({everywhere if k == 'weight_blend' else 'at the entrance'})" for k in means["intervention"]
        ],
        block=means["first"],
        blocks=means["first"].astype(str) + "–" + means["last"].astype(str),
    )
    x, scale = ("block", "") if span == "block" else ("blocks", "names")
    lines = panel("curve", means, x, f"{metric_name(run)} restored or taken away", x, scale=scale)
    return figure(lines, note=metric_line(run))


BY_BLOCK = Plot(
    "sweep_blocks",
    "One block at a time",
    "Above zero, the intervention moves the recipient in the direction of the gap. A residual patch carries every "
    "earlier block with it, so its curve rises toward the last block wherever the change sits, and an output patch "
    "leans late too. Read the location from the module swap and the weight blend.",
    ("sweeps",),
    partial(sweep_curves, span="block"),
)

BY_WINDOW = Plot(
    "sweep_windows",
    "A third of the blocks at a time",
    "The same interventions on overlapping windows of equal size. A window that does much more than the sum of its "
    "blocks above holds blocks that act together.",
    ("sweeps",),
    partial(sweep_curves, span="window"),
)


def branches(run: Run) -> pd.DataFrame:
    if credit.TABLE not in run.tables:
        return by_branch(run.table("attribution"), f"gap in {metric_name(run)}", metric_line(run))
    outcome = str(leading_outcome(run))
    cells = by_site(run, outcome)[0].stack(list(CELL_KEYS)).dropna().rename("value").reset_index()
    return by_branch(cells, f"gap in {outcome_name(run, outcome)}", settings_line(run))


def heads(run: Run) -> pd.DataFrame:
    table = means_by(run.table("heads"), ["head", "block"], "effect")
    outcome = run.manifest.get("heads_of")
    name = outcome_name(run, outcome) if outcome else metric_name(run)
    cells = panel("cell", table, "block", f"change in {name}", "block", y="head " + table["head"].astype(str))
    return figure(cells, note=settings_line(run) if outcome else metric_line(run))


BRANCHES = Plot(
    "branches",
    "Attention against MLP",
    "The map's cells, summed over positions and split by branch. Above zero, the base's module gives back "
    "what RL lost. Both panels together add up to the gap.",
    (),
    branches,
    applies=lambda run: credit.TABLE in run.tables or cells.MAP in run.tables,
)
HEADS = Plot(
    "heads",
    "Single heads",
    f"What one query head gives back as it becomes the base's. {READING}",
    ("heads",),
    heads,
    (
        (
            lambda run: "heads_of" in run.manifest,
            "These are the map's slopes for each head's weights, at all positions.",
        ),
        (
            lambda run: "heads_of" not in run.manifest,
            "Each takes the base's value at the entrance, which carries what earlier blocks did.",
        ),
    ),
)


def leading_figures(run: Run) -> list[str]:
    outcome = cells.leading_outcome(run)
    return [f"map_{outcome}", cells.table_of(outcome), cells.MAP] if outcome else [cells.MAP]
