"""What the user's own probes and claims add to a report.

Their code runs when the study does, and the results are stored beside the tables. So a report is made again from the
folder alone, and never runs code that a folder names.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import pandas as pd

from entrance_lens.analysis.claims.claim import Claim
from entrance_lens.analysis.claims.claims import CLAIMS
from entrance_lens.errors import InputError
from entrance_lens.figures.added import FILE
from entrance_lens.figures.panels import VALUES, Mark, Plot, estimates, figure, panel
from entrance_lens.report.summaries.comparison import claim_entry
from entrance_lens.runs import store
from entrance_lens.runs.store import Run
from entrance_lens.user_code import blaming, require_plain_name

if TYPE_CHECKING:
    from entrance_lens.probes.probe import Probe

_INFINITE = (math.inf, -math.inf)


def check_names(probes: Iterable["Probe"], claims: Sequence[Claim], built_in_figures: Iterable[str]) -> None:
    """Before any work is done."""
    figures = [*built_in_figures, *(plot.name for probe in probes for plot in probe.plots)]
    if unknown := [claim for claim in claims if claim.figure and claim.figure not in figures]:
        raise InputError(f"The claim '{unknown[0].name}' names the figure '{unknown[0].figure}', which no probe has.")
    figures += [claim.name for claim in claims if not claim.figure]
    for kind, names in (("claim", [*CLAIMS, *(claim.name for claim in claims)]), ("figure", figures)):
        for name in names:
            require_plain_name(name, kind)
            if names.count(name) > 1:
                raise InputError(f"Another {kind} is called '{name}'. Give yours another name.")


def make_additions(run: Run, probes: Sequence["Probe"], claims: Sequence[Claim]) -> dict[str, Any]:
    """Run the user's plots, findings and claims. Nothing is written, so one that fails spoils nothing."""
    additions: dict[str, Any] = {"claims": {}, "findings": [], "figures": []}
    for probe in probes:
        for plot in (plot for plot in probe.plots if set(plot.needs) <= set(run.tables)):
            with blaming(f"The plot '{plot.name}' of the probe '{probe.name}'"):
                additions["figures"].append(_stored(plot.name, plot.title, plot.caption, _table_of(plot, run)))
        if probe.finding:
            with blaming(f"The finding of the probe '{probe.name}'"):
                sentence = probe.finding(run)
            additions["findings"] += [] if sentence is None else [str(sentence)]
    for claim in claims:
        with blaming(f"The claim '{claim.name}'"):
            found = replace(claim, contrasts=partial(_finite_contrasts, claim)).judge(run)
        additions["claims"][claim.name] = claim_entry(found, claim.rule, claim.figure or claim.name)
        if found.contrasts and not claim.figure:
            rows = panel("row", estimates(found.contrasts), "name", "mean over problems")
            caption = "The claim holds if every interval is above zero."
            additions["figures"].append(_stored(claim.name, claim.rule, caption, rows))
    return additions


def store_additions(run: Run, additions: Mapping[str, Any]) -> None:
    if any(additions.values()):
        store.write_json(run.folder / FILE, {"format_version": store.FORMAT_VERSION, **additions})
    else:
        (run.folder / FILE).unlink(missing_ok=True)


def _table_of(plot: Plot, run: Run) -> pd.DataFrame:
    """An infinity is the likeliest reason why a mean or its interval cannot be had, so that is named."""
    try:
        return plot.table(run)
    except ValueError as error:
        numbers = (run.table(name).select_dtypes("number") for name in plot.needs)
        infinite = [column for table in numbers for column in table if table[column].isin(_INFINITE).any()]
        if not infinite:
            raise
        raise InputError(
            f"The plot '{plot.name}' has infinite values in '{infinite[0]}'. Give those rows a finite one, or None."
        ) from error


def _finite_contrasts(claim: Claim, run: Run) -> Mapping[str, pd.Series]:
    """A NaN leaves its problem out. An infinity would leave no mean."""
    contrasts = claim.contrasts(run)
    for name, values in contrasts.items() if isinstance(contrasts, Mapping) else ():
        if isinstance(values, pd.Series) and values.isin(_INFINITE).any():
            raise InputError(
                f"The contrast '{name}' of the claim '{claim.name}' is infinite for some problems. "
                "Give those a finite value, or NaN to leave them out."
            )
    return contrasts


def _stored(name: str, title: str, caption: str, table: pd.DataFrame) -> dict[str, Any]:
    if missing := [column for column in ("x", *VALUES, "mark", "quantity") if column not in table]:
        raise InputError(f"The table of the plot '{name}' lacks the column '{missing[0]}'.")
    if unknown := sorted(set(table["mark"]) - set(get_args(Mark)), key=str):
        raise InputError(f"The plot '{name}' has the mark {unknown[0]!r}. Give one of: {', '.join(get_args(Mark))}.")
    if table["estimate"].isin(_INFINITE).any():
        raise InputError(f"The plot '{name}' has infinite values. Give those rows a finite one, or None.")
    rows = json.loads(figure(table.assign(over=table.get("over", ""))).to_json(orient="records", double_precision=15))
    return {"name": name, "title": title, "caption": caption, "rows": rows}
