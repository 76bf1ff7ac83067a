"""The summary of completions that were sampled elsewhere."""

from collections.abc import Iterator
from typing import Any

from entrance_lens.analysis.measures import answer_rules, coverage, training_probes
from entrance_lens.analysis.measures.pass_curve import curve_entries
from entrance_lens.report.findings.overview import accuracy_and_coverage, ungraded_samples
from entrance_lens.report.findings.pass_curve import pass_curve_findings
from entrance_lens.report.summaries.comparison import checkpoint_summaries, claim_summaries
from entrance_lens.runs.store import Run, lacks_texts

_KNOWN_FROM_LABELS = ("pass_at", "cover_at", "samples", "correct", "truncated")
"""The starts of the names of the measures and counts that need no text."""


def summarise_scored(run: Run) -> dict[str, Any]:
    samples = run.table("samples")
    compared = len(run.manifest["checkpoints"]) > 1
    has_text = not lacks_texts(run)
    what_was_read = [*_counts(run), *(_comparison(run) if compared else ())]
    doubts = [*answer_rules.sentences(run), *ungraded_samples(run)]
    return {
        "problems": run.manifest["problems"]["studied"],
        "completions": len(samples),
        "correct": int(samples["correct"].sum()),
        "samples": run.manifest["study"]["samples"],
        "left_out_of_coverage": {kind: count for kind, count in run.manifest["problems"].items() if kind != "studied"},
        "failed_requests": run.manifest["scored"]["failed_requests"],
        "checkpoints": checkpoint_summaries(run) if has_text else list(map(_from_labels, checkpoint_summaries(run))),
        "findings": [
            *what_was_read,
            *(accuracy_and_coverage(run) if compared and has_text and _shared(run) else ()),
            *pass_curve_findings(run),
            *doubts,
            *training_probes.sentences(run),
        ],
        "notes": [*what_was_read, *doubts],
        "claims": claim_summaries(run) if compared and has_text else {},
        "pass_at_k_curve": curve_entries(run),
        **training_probes.entries(run),
    }


def _from_labels(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Its summary, without what only a text could have shown."""
    known = {
        part: {name: value for name, value in checkpoint[part].items() if name.startswith(_KNOWN_FROM_LABELS)}
        for part in ("measures", "counts")
    }
    return checkpoint | known


def _counts(run: Run) -> Iterator[str]:
    samples, problems, n = run.table("samples"), run.manifest["problems"], run.manifest["study"]["samples"]
    right = f"{samples['correct'].sum():,} are correct" if coverage.verified(run) else "they are not verified"
    yield f"There are {len(samples):,} completions of {problems['studied']:,} problems, and {right}."
    if lacks_texts(run):
        yield (
            "No text of a completion was found, so the files' own labels decide, and only accuracy is measured. "
            "--columns completion=NAME names a column of text."
        )
    if failed := run.manifest["scored"]["failed_requests"]:
        yield f"{failed:,} requests failed, and gave no completion."
    if empty := run.manifest["scored"].get("empty"):
        yield f"{empty:,} completions are empty or null, and count as giving no answer."
    yield from run.manifest["scored"].get("notes", ())
    if problems.get("too_large") or problems.get("unsolvable"):
        yield (
            f"Left out of coverage alone: {problems['too_large']:,} problems with too many numbers or solutions to "
            f"list, and {problems['unsolvable']:,} with no solution."
        )
    sizes = samples.groupby(["checkpoint", "problem"]).size()
    if short := int((sizes < n).groupby("problem").any().sum()):
        yield f"{short:,} problems have under {n} completions from a checkpoint, so they have no pass@{n} there."
    if "member" in samples:
        shares = samples.groupby(["checkpoint", "problem", "member"]).size().groupby(["checkpoint", "problem"])
        if uneven := int((shares.nunique() > 1).groupby("problem").any().sum()):
            yield f"In {uneven:,} problems the members wrote unequal numbers of completions, which are pooled."
    labelled = samples["recorded"].dropna() if "recorded" in samples else samples.iloc[:0]
    if len(labelled):
        differs = labelled[labelled != samples.loc[labelled.index, "correct"]].astype(bool)
        yield (
            f"The verifier agrees with {len(labelled) - len(differs):,} of the {len(labelled):,} labels in the files."
            + (
                f" It rejects {differs.sum():,} that are labelled correct, and accepts {(~differs).sum():,} that are "
                f"not; the first is at {samples.loc[differs.index[0], 'place']}."
                if len(differs)
                else ""
            )
        )


def _shared(run: Run) -> int:
    return len(coverage.paired(coverage.sampled(run, "pass", 1)))


def _comparison(run: Run) -> Iterator[str]:
    base, *_, rl = run.manifest["checkpoints"]
    shared = _shared(run)
    guessed = "" if {"base", "rl"} & run.manifest.get("given", {}).keys() else " (--base and --rl name others)"
    yield f"The base is '{base['name']}' and RL is '{rl['name']}'{guessed}. Both have {shared:,} of the problems."
    if not shared and run.manifest["scored"].get("named_by_file"):
        yield "Nothing can be compared. If the files are shards of one checkpoint, add --checkpoint NAME."
