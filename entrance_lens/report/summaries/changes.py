"""The entry `changes` of summary.json: what the probes of tokens, timing, directions, ranks and neurons found."""

from typing import Any

from entrance_lens.analysis.changes import doses, inside, names, timing, tokens
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.runs.store import BASE, RL, Run


def summarise_changes(run: Run) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if tokens.TABLE in run.tables:
        found["decisive"] = {writer: _decisive(run, writer) for writer in (RL, BASE)}
    if "forks" in run.tables:
        found["forks"] = {
            label: {"decided_at_the_entrance": vars(tokens.at_the_entrance(tokens.decided_by_role(run, label, label)))}
            for label in (BASE, RL)
        }
    if "when" in run.tables and (halfway := timing.halfway(run)):
        found["when"] = {"axis": timing.axis_name(run)} | {name: vars(own) for name, own in halfway._asdict().items()}
    if "spectrum" in run.tables:
        found["spectrum"] = inside.update_of(run.table("spectrum"))
    for table, method in (("directions", names.PATCHED), ("ranks", names.TOP), ("neurons", names.TOP)):
        if table in run.tables:
            response = doses.response(run, table, doses.diversity(run))
            found[table] = {
                "gap": vars(mean(response.gap)),
                "for_80_percent": vars(response.dose_for(method, inside.RESTORED)),
            }
    return found


def _decisive(run: Run, writer: str) -> dict[str, Any]:
    return {
        "for_90_percent": {outcome: vars(tokens.share_needed(run, outcome, writer)) for outcome in doses.outcomes(run)},
        "at_the_entrance": vars(tokens.at_the_entrance(tokens.decisive_by_role(run, writer))),
    }
