"""Results as plain text."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from entrance_lens.analysis.intervals import Estimate
from entrance_lens.analysis.naming import layer_name

if TYPE_CHECKING:
    from entrance_lens.analysis.store import Run
    from entrance_lens.studies.validate import Outcome


def print_run(run: "Run") -> None:
    summary = run.summary
    print("Findings")
    for finding in summary["findings"]:
        _wrapped(finding, "- ")
    print("\nVerdicts")
    for name, claim in summary["claims"].items():
        effect = f"{Estimate.of(claim):+.3f}, n = {claim['n']}: {claim['contrast']}" if claim["contrasts"] else ""
        print(f"{name:<22} {claim['verdict']:<15} {effect}".rstrip())
        figure = f"({claim['figure']})" if claim["figure"] else ""
        _wrapped(" ".join(filter(None, (claim["rule"], claim["reason"], figure))), "    ")
    print(f"\n{run.report.resolve()}")


def print_seeds(summary: dict[str, Any]) -> None:
    rows = [["", *summary["runs"], "across seeds"]]
    for name, claim in summary["claims"].items():
        rows.append([name, *claim["verdicts"], ""])
        for label, entry in claim["contrasts"].items():
            estimates = (f"{value['estimate']:+.3f}" if value else "" for value in entry["runs"])
            rows.append([f"  {label}", *estimates, f"{Estimate.of(entry['across_seeds']):+.3f}"])
    _columns(rows)


def print_validation(outcomes: Sequence["Outcome"]) -> None:
    rows = [["seed", "pair", "planted in", "gap", "swap restores", "ranked first", "verdict", "result"]]
    for found in outcomes:
        result = (
            "missed: " + "; ".join(found.misses) if found.misses else "recovered" if found.planted else "nothing found"
        )
        rows.append(
            [
                str(found.seed),
                found.pair,
                layer_name(found.planted) if found.planted else "",
                f"{found.gap:+.2f}",
                f"{found.restored:.0%}" if found.planted else "",
                layer_name(found.ranked_first) if found.planted else "",
                ", ".join(f"{claim} {found.verdicts[claim]}" for claim in found.on_trial),
                result if found.certified or not found.planted else "not certified, so not judged",
            ]
        )
    _columns(rows)


def _wrapped(text: str, bullet: str) -> None:
    print(textwrap.fill(text, 110, initial_indent=bullet, subsequent_indent=" " * len(bullet), break_on_hyphens=False))


def _columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
