"""Results as plain text."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from entrance_lens.analysis.naming import UNIT_NAMES, layer_name, words
from entrance_lens.stats.intervals import Estimate
from entrance_lens.tasks.countdown.parser import UNGRADED, UNKNOWN

if TYPE_CHECKING:
    from entrance_lens.runs.store import Run
    from entrance_lens.studies.check import Check
    from entrance_lens.studies.validate import Outcome


WIDTH = 118
SCREEN = 35
"""Lines. What does not fit is in the report."""
MEASURES_SHOWN = ("pass_at_1", "pass_at_n", *(f"{unit}_coverage" for unit in UNIT_NAMES), "sampled_entrance_entropy")


def print_run(run: "Run") -> None:
    from entrance_lens.probes.samples.sample_findings import role_shares
    from entrance_lens.report.telling import stored_additions
    from entrance_lens.runs.store import kind_of

    summary = run.summary
    answer = _answer_lines(summary)
    verdicts = _verdict_lines(summary.get("claims", {}))
    roles = role_shares(run) if kind_of(run) == "comparison" else None
    lines = [*answer, *(["", *_fill(roles, "", "  ")] if roles else []), *verdicts]
    findings = stored_additions(run).get("findings", []) if summary.get("claims") else summary["findings"]
    lines += [""] * bool(lines and findings) + _within(SCREEN - len(lines) - 4, findings)
    print(*lines, "", "Every finding, figure and definition is in the report:", run.report.resolve(), sep="\n")


def _within(room: int, findings: Sequence[str]) -> list[str]:
    """The first one always."""
    lines = list[str]()
    for number, finding in enumerate(findings):
        if lines and len(lines) + len(_fill(finding, "- ")) >= room:
            return [*lines, f"- and {len(findings) - number} more"]
        lines += _fill(finding, "- ")
    return lines


def _answer_lines(summary: dict[str, Any]) -> list[str]:
    return [
        line for heading, text in summary.get("answer", {}).items() for line in _fill(f"{heading}: {text}", "", "  ")
    ]


def _verdict_lines(claims: dict[str, Any]) -> list[str]:
    from entrance_lens.analysis.claim import ANSWERS

    rows = []
    for claim in claims.values():
        if claim["verdict"] in ("not_applicable", "not_measured"):
            continue
        effects = [
            f"{label}: {Estimate.of(value):+.2f}" for label, value in claim.get("effects", claim["contrasts"]).items()
        ]
        question = textwrap.shorten(claim.get("question", claim["rule"]), 50, placeholder="...")
        answer = ANSWERS[claim["verdict"]] + "*" * bool(claim.get("caveats"))
        rows.append([question, answer, effects[0] if effects else ""])
    cautions = ["* see the caveats"] * any(claim.get("caveats") for claim in claims.values())
    return ["", *_table(rows), *cautions] if rows else []


def print_scored(summary: dict[str, Any]) -> None:
    """What was read and left out is always printed, since there may be no report."""
    entries = summary["checkpoints"]
    count = summary["samples"]
    names = {"pass_at_1": "pass@1", "pass_at_n": f"pass@{count}"} | {
        f"{u}_coverage": f"coverage@{count} of {name}" for u, name in UNIT_NAMES.items()
    }
    shown = [name for name in MEASURES_SHOWN if name in entries[0]["measures"]][: 1 if count == 1 else None]
    rows = [["", *(entry["name"] for entry in entries)]]
    rows += [
        [
            names.get(name, words(name)),
            *(f"{Estimate.of(e['measures'][name])}, n = {e['measures'][name]['n']}" for e in entries),
        ]
        for name in shown
    ]
    wrong = [sum(n for reason, n in entry["failures"].items() if reason not in UNKNOWN) for entry in entries]
    rows.append(["wrong", *(f"{total:,}" for total in wrong)])
    for reason in (reason for reason in UNGRADED if any(reason in entry["failures"] for entry in entries)):
        rows.append([f"not graded: {reason}", *(f"{entry['failures'].get(reason, 0):,}" for entry in entries)])
    rows += [
        [words(name), *(f"{entry['counts'][name]:,}" for entry in entries)]
        for name in ("truncated", "no_entrance")
        if name in entries[0]["counts"]
    ]
    notes = [line for note in summary["notes"] for line in _fill(note, "- ")]
    claims = {name: claim for name, claim in summary["claims"].items() if name == "coverage_falls"}
    table = _table(rows)
    if len(entries) > 3:  # Each then gets a row: of three measures, and of its counts.
        kept = [*rows[: 1 + min(3, len(shown))], *rows[1 + len(shown) :]]
        table = _table([list(column) for column in zip(*kept, strict=True)])
    print(*_answer_lines(summary), *_verdict_lines(claims), "", *table, "", *notes, sep="\n")
    print("--json has every measure. --out writes a report, with examples of the samples that count as wrong.")


def print_check(found: "Check") -> None:
    print(*found.pair, sep="\n")
    print("\nWhat differs")
    for difference in found.differences:
        _wrapped(difference, "- ")
    print("\nWeight change, relative to the base's weights")
    _columns(
        [
            [layer_name(layer), "the base's are zero" if math.isnan(change) else f"{change:.2e}"]
            for layer, change in found.change.items()
        ]
    )
    print("\nThe engine against the plain model: the error in a token's log-probability")
    _columns([[p.name, f"{p.error:.1e}", f"limit {p.limit:.2g}", "ok" if p.holds else "FAILED"] for p in found.proofs])


def print_seeds(summary: dict[str, Any]) -> None:
    rows = [["", *summary["runs"], "across seeds"]]
    for name, claim in summary["claims"].items():
        rows.append([name, *claim["verdicts"], ""])
        for label, entry in claim["contrasts"].items():
            estimates = (f"{value['estimate']:+.3f}" if value else "" for value in entry["runs"])
            rows.append([f"  {label}", *estimates, f"{Estimate.of(entry['across_seeds']):+.3f}"])
    _columns(rows)


def print_diff(summary: dict[str, Any]) -> None:
    for note in summary["notes"]:
        _wrapped(note, "- ")
    rows = [["", *summary["runs"], "second minus first", ""]]
    for group in ("measures", "contrasts", "layers"):
        rows += [[group, "", "", "", ""]] if summary[group] else []
        for label, entry in summary[group].items():
            means = (f"{entry[run]['estimate']:.3f}" for run in ("first", "second"))
            difference = entry["difference"]
            rows.append([f"  {label}", *means, f"{Estimate.of(difference):+.3f}", f"n = {difference['n']}"])
    _columns(rows)


def print_validation(outcomes: Sequence["Outcome"]) -> None:
    rows = [["seed", "pair", "planted in", "gap", "swap restores", "ranked first", "verdict", "result"]]
    for found in outcomes:
        right = "recovered" if found.planted or found.certified else "nothing found"
        result = "missed: " + "; ".join(found.misses) if found.misses else right
        on_trial = [f"{claim} {found.verdicts[claim]}" for claim in found.on_trial]
        on_trial += [f"{name} {cosine:.3f}" for name, cosine in found.cosines.items()]
        if "decoy" not in found.shares:
            on_trial += [f"{name} {share:.0%}" for name, share in found.shares.items()]
        else:
            cause = found.shares["cause"]
            decoy = found.shares["decoy"]
            on_trial.append(f"the cause gets {cause:.0%}, a decoy of {found.decoy_nats.estimate:.1f} nats {decoy:.0%}")
        rows.append(
            [
                str(found.seed),
                found.pair,
                layer_name(found.planted) if found.planted else "",
                f"{found.gap:+.2f}",
                f"{found.restored:.0%}" if found.planted else "",
                layer_name(found.ranked_first) if found.planted else "",
                ", ".join(on_trial),
                result if found.certified or not found.planted else "not certified, so not judged",
            ]
        )
    _columns(rows)


def _fill(text: str, bullet: str, indent: str = "") -> list[str]:
    later = indent or " " * len(bullet)
    return textwrap.wrap(text, WIDTH, initial_indent=bullet, subsequent_indent=later, break_on_hyphens=False)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _wrapped(text: str, bullet: str) -> None:
    print(*_fill(text, bullet), sep="\n")


def _columns(rows: list[list[str]]) -> None:
    print(*_table(rows), sep="\n")
