"""What probes and claims tell of a run: its summary, and which figures it has.

The built-in ones are asked whenever a report is made. The user's are asked when the study runs, and what they tell is
stored beside the tables. So a report is made again from the folder alone, and never runs code that a folder names.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal, get_args

import pandas as pd

from entrance_lens.analysis import attempts, coverage, unknown
from entrance_lens.analysis.claim import Claim
from entrance_lens.analysis.naming import checkpoint_labels, labels_by_pattern
from entrance_lens.drawing.panels import VALUES, Mark, Plot, estimates, figure, panel
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import BUILT_IN, CLAIMS, probes_that_tell, verdicts
from entrance_lens.probes.probe import Probe, Sentences
from entrance_lens.runs import store
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run, control_run, derived, is_compared, kind_of, lacks_texts
from entrance_lens.runs.work import ADDITIONS
from entrance_lens.settings import read_text
from entrance_lens.stats.intervals import mean, share
from entrance_lens.user_code import blaming, require_plain_name

Told = dict[str, Any]
"""`claims`, `findings`, `summary`, `measures`, `answer`, `lead`, `details` and `methods`, as JSON values."""
Blame = Callable[[str], AbstractContextManager[Any]]
CAVEATS = "Caveats"
MOST_DETAILS = 24
"""Rows of one probe for one problem."""
USERS_SECTION = "Your probes and claims"


def check_names(probes: Sequence[Probe], claims: Sequence[Claim]) -> None:
    """Those of the user's figures and claims, before any work is done."""
    claims = [*claims, *(claim for probe in probes for claim in probe.claims)]
    figures = [plot.name for probe in (*BUILT_IN.values(), *probes) for plot in probe.plots]
    if lost := [claim for claim in claims if claim.figure and claim.figure not in figures]:
        raise InputError(f"The claim '{lost[0].name}' names the figure '{lost[0].figure}', which no probe has.")
    figures += [claim.name for claim in claims if not claim.figure]
    for kind, names in (("claim", [*CLAIMS, *(claim.name for claim in claims)]), ("figure", figures)):
        for name in names:
            require_plain_name(name, kind)
            if names.count(name) > 1:
                raise InputError(f"Another {kind} is called '{name}'. Give yours another name.")


def merged(first: Any, second: Any) -> Any:
    """Dicts by key and lists end to end. Of two other values, the second."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: merged(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, list) and isinstance(second, list) else second


def _told_by(run: Run, probes: Sequence[Probe], blame: Blame) -> Told:
    told: Told = {"claims": {}, "findings": [], "summary": {}, "measures": {}, "answer": {}, "lead": [], "methods": []}
    told["details"] = []
    for probe in probes:
        with blame(f"The finding of the probe '{probe.name}'"):
            if probe.has_results_in(run):
                told = merged(told, _told_by_one(run, probe))
        if is_compared(run) and not lacks_texts(run):
            told = merged(told, _told_by_claims(run, probe.claims, blame))
    return told


def _told_by_one(run: Run, probe: Probe) -> Told:
    told: Told = {}
    if probe.finding:
        told["findings"] = _sentences(probe.finding(run))
    if probe.summary:
        told["summary"] = dict(probe.summary(run))
    if probe.measures:
        by_label = {label: probe.measures(run, label) for label in checkpoint_labels(run)}
        told["measures"] = {
            label: {name: vars(share(values)) for name, values in measures.items()}
            for label, measures in by_label.items()
        }
        gaps = {name: by_label[BASE][name] - of_rl for name, of_rl in by_label.get(RL, {}).items()}
        told = merged(told, {"summary": {"gaps": {name: vars(mean(gap.dropna())) for name, gap in gaps.items()}}})
    if probe.answer:
        told["answer"] = {heading: _sentences(said) for heading, said in probe.answer(run).items()}
    if probe.lead:
        told["lead"] = [list(probe.lead(run))]
    if probe.details:
        told["details"] = [_details(probe.details(run), probe.name)]
    if probe.methods:
        told["methods"] = _sentences(probe.methods(run))
    return told


def _details(table: pd.DataFrame, name: str) -> dict[str, Any]:
    """Each problem's first rows, with the mark last."""
    head = [column for column in table if column not in ("problem", "mark")]
    shown = table.assign(mark=table.get("mark", "")).groupby("problem").head(MOST_DETAILS)
    by_problem = defaultdict[str, list[Any]](list)
    for problem, *row in json.loads(shown[["problem", *head, "mark"]].to_json(orient="values", double_precision=4)):
        by_problem[problem].append(row)
    return {
        "title": table.attrs.get("title", name),
        "note": table.attrs.get("note", ""),
        "head": head,
        "rows": dict(by_problem),
    }


def _sentences(said: Sentences) -> list[str]:
    several = said if isinstance(said, Iterable) and not isinstance(said, str) else [said]
    return [str(sentence) for sentence in several if sentence is not None and sentence != ""]


def _told_by_claims(run: Run, claims: Sequence[Claim], blame: Blame) -> Told:
    entries = {}
    for claim in claims:
        with blame(f"The claim '{claim.name}'"):
            entries[claim.name] = _claim_entry(run, claim)
    caveats = [sentence for entry in entries.values() for sentence in entry["caveats"]]
    return {"claims": entries, "answer": {CAVEATS: caveats}}


def _claim_entry(run: Run, claim: Claim) -> dict[str, Any]:
    found = claim.judge(run)
    rule, question = (text(run) if callable(text) else text for text in (claim.rule, claim.question or claim.rule))
    is_judged = bool(found.contrasts)
    effects = claim.effects(run) if claim.effects and is_judged else found.contrasts
    return {
        "verdict": found.verdict,
        **vars(found.effect),
        "contrast": found.contrast,
        "rule": rule,
        "reason": found.reason,
        "problems_to_settle": found.problems_to_settle,
        "figure": f"figures/{claim.figure or claim.name}.png" if is_judged else None,
        "contrasts": {label: vars(estimate) for label, estimate in found.contrasts.items()},
        "p_values": found.p_values,
        "caveats": list(dict.fromkeys(claim.caveats(run))) if is_judged else [],
        "question": question,
        "effects": {label: vars(estimate) for label, estimate in effects.items()},
        "beside": {label: vars(estimate) for label, estimate in claim.beside(run).items()} if is_judged else {},
    }


def make_additions(run: Run, probes: Sequence[Probe], claims: Sequence[Claim]) -> Told:
    """What the user's probes and claims tell, with their figures. Nothing is written, so a failure spoils nothing."""
    if not (probes or claims):
        return {}
    told = merged(_told_by(run, probes, blaming), _told_by_claims(run, claims, blaming)) | {"figures": []}
    for probe in probes:
        for plot in probe.plots:
            with blaming(f"The plot '{plot.name}' of the probe '{probe.name}'"):
                if _is_drawn(run, plot):
                    told["figures"].append(_stored(_captioned(run, plot), _table_of(plot, run), probe.section))
    for claim in (*claims, *(claim for probe in probes for claim in probe.claims)):
        entry = told["claims"].get(claim.name)
        if entry and entry["contrasts"] and not claim.figure:
            table = panel("row", estimates(claim.judge(run).contrasts), "name", "mean over problems")
            plot = Plot(claim.name, entry["rule"], "The claim holds if every interval is above zero.", (), figure)
            told["figures"].append(_stored(plot, table, USERS_SECTION))
    return told


def _table_of(plot: Plot, run: Run) -> pd.DataFrame:
    """An infinity is the likeliest reason why a mean or its interval cannot be had, so that is named."""
    try:
        return plot.table(run)
    except ValueError as error:
        numbers = (run.table(name).select_dtypes("number") for name in plot.needs)
        infinite = [column for table in numbers for column in table if table[column].abs().eq(math.inf).any()]
        if not infinite:
            raise
        raise InputError(
            f"The plot '{plot.name}' has infinite values in '{infinite[0]}'. Give those rows a finite one, or None."
        ) from error


def _stored(plot: Plot, table: pd.DataFrame, section: str) -> dict[str, Any]:
    if missing := [column for column in ("x", *VALUES, "mark", "quantity") if column not in table]:
        raise InputError(f"The table of the plot '{plot.name}' lacks the column '{missing[0]}'.")
    if odd := sorted(set(table["mark"]) - set(get_args(Mark)), key=str):
        marks = ", ".join(get_args(Mark))
        raise InputError(f"The plot '{plot.name}' has the mark {odd[0]!r}. Give one of: {marks}.")
    if table["estimate"].isin([math.inf, -math.inf]).any():
        raise InputError(f"The plot '{plot.name}' has infinite values. Give those rows a finite one, or None.")
    rows = json.loads(figure(table.assign(over=table.get("over", ""))).to_json(orient="records", double_precision=15))
    note = table.attrs.get("note", "")
    return {
        "name": plot.name,
        "title": plot.title,
        "caption": plot.caption,
        "section": section,
        "note": note,
        "rows": rows,
    }


def store_additions(run: Run, additions: Told) -> None:
    if additions:
        store.write_json(run.folder / ADDITIONS, {"format_version": store.FORMAT_VERSION, **additions})
    else:
        (run.folder / ADDITIONS).unlink(missing_ok=True)


def stored_additions(run: Run) -> Told:
    path = run.folder / ADDITIONS
    try:
        return json.loads(read_text(path)) if kind_of(run) == "comparison" and path.exists() else {}
    except ValueError:
        raise InputError(f"{path} is damaged. Run the study's command again, which repeats no work.") from None


def all_told(run: Run) -> Told:
    return merged(_told_by(run, probes_that_tell(run), nullcontext), stored_additions(run))


def summary_of(run: Run, told: Told) -> dict[str, Any]:
    """The contents of summary.json."""
    summary = {"format_version": store.FORMAT_VERSION, "findings": told["findings"], **told["summary"]}
    if kind_of(run) == "experiment":
        return summary
    summary["claims"] = told["claims"]
    summary["checkpoints"] = [
        entry | {"measures": told["measures"][entry["label"]]} | _account_of(run, entry["label"])
        for entry in run.manifest["checkpoints"]
    ]
    summary["answer"] = _paragraphs(told["answer"])
    return merged(summary, _told_of_the_control(run))


def _paragraphs(answer: Mapping[str, list[str]]) -> dict[str, str]:
    """By heading, with the caveats last."""
    sentences = {heading: said for heading, said in answer.items() if heading != CAVEATS}
    if CAVEATS in answer:
        sentences[CAVEATS] = [
            *answer[CAVEATS],
            "The intervals allow for other problems, and not for another training run.",
        ]
    return {heading: " ".join(dict.fromkeys(said)) for heading, said in sentences.items() if said}


def _told_of_the_control(run: Run) -> dict[str, Any]:
    control = control_run(run)
    if not control:
        return {}
    theirs = {name: found.verdict for name, found in verdicts(control).items()}
    shared = [name for name, found in verdicts(run).items() if found.verdict == theirs[name] == "supported"]
    finding = f"These claims are supported for the control too, so they need no reward: {', '.join(shared)}."
    return {"control": {"name": run.manifest["control"], "verdicts": theirs}, "findings": [finding] if shared else []}


def _account_of(run: Run, label: str) -> dict[str, Any]:
    """What became of each of a checkpoint's samples, so that none is dropped silently."""
    samples = run.table("samples").query("checkpoint == @label")
    correct = samples["correct"]
    counts = {"samples": len(samples), "correct": correct.sum(), "truncated": samples["truncated"].sum()}
    if not lacks_texts(run):
        counts["unknown"] = unknown.flags(samples).sum()
        counts["no_entrance"] = samples["entrance"].isna().sum()
    if not (lacks_texts(run) or labels_by_pattern(run)):
        counts["no_first_calculation"] = samples["first_calculation"].isna().sum()
    if coverage.enumerated(run):
        has_solutions = samples["problem"].isin(run.table("solutions")["problem"].unique())
        counts["correct_in_no_family"] = (correct & samples["family"].isna() & has_solutions).sum()
    if run.manifest["study"].get("pooled"):
        counts["correct_but_unnamed"] = (correct & samples["canonical"].isna()).sum()
    if "unit_probabilities" in run.tables:
        counts["correct_but_not_listed"] = (correct & ~samples["listed"]).sum()
    return {
        "counts": {name: int(count) for name, count in counts.items()},
        "roles": {position: vars(found) for position, found in attempts.token_shares(run).get(label, {}).items()},
        "failures": {reason: int(count) for reason, count in samples["reason"].value_counts().items()},
    }


def sections(run: Run) -> dict[str, list[Plot]]:
    """The run's figures by heading, the user's first."""
    by_heading = defaultdict[str, list[Plot]](list)
    for stored in stored_additions(run).get("figures", ()):
        if stored["rows"]:
            by_heading[stored.get("section", USERS_SECTION)].append(_as_plot(stored))
    for probe in probes_that_tell(run):
        for plot in probe.plots:
            if _is_drawn(run, plot):
                by_heading[probe.section].append(_captioned(run, plot))
    return dict(by_heading)


def first_told(run: Run, what: Literal["trail", "shifts"]) -> Any:
    """From the first built-in probe that has any, or None. These are too large to store for the user's."""
    tellers = (getattr(probe, what) for probe in probes_that_tell(run) if probe.has_results_in(run))
    return next((told for told in (tell(run) for tell in tellers if tell) if told is not None), None)


def plots_of(run: Run) -> dict[str, Plot]:
    return {plot.name: plot for in_section in sections(run).values() for plot in in_section}


def table_of(run: Run, plot: Plot) -> pd.DataFrame:
    """Made once, since the page and the export both ask for it."""
    return derived(plot.table)(run)


def _is_drawn(run: Run, plot: Plot) -> bool:
    return set(plot.needs) <= set(run.tables) and bool(plot.applies(run))


def _captioned(run: Run, plot: Plot) -> Plot:
    notes = [note for needs, note in plot.notes if (needs(run) if callable(needs) else needs in run.tables)]
    return replace(plot, caption=" ".join([plot.caption, *notes]))


def _as_plot(stored: Mapping[str, Any]) -> Plot:
    require_plain_name(stored["name"], "figure")
    table = pd.DataFrame(stored["rows"]).astype(dict.fromkeys(VALUES, float) | {"x": object})
    note = stored.get("note", "")
    return Plot(stored["name"], stored["title"], stored["caption"], (), lambda _: figure(table, note=note))
