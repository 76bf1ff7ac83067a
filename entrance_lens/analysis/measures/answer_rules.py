"""What the samples would give if the first answer counted in place of the last, or the other way round."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.claims.claims import verdicts
from entrance_lens.analysis.measures import coverage
from entrance_lens.runs.store import Run
from entrance_lens.tasks.text.answers import OTHER_RULE

_PREFIX = "other_"
DEPENDS = "The verdict depends on the rule"


def by_other_rule(samples: pd.DataFrame) -> pd.DataFrame:
    """The samples, with each column that has an `other_` twin replaced by it."""
    return samples.assign(**{name.removeprefix(_PREFIX): samples[name] for name in samples if name.startswith(_PREFIX)})


def sentences(run: Run) -> Iterator[str]:
    samples, rule = run.table("samples"), run.manifest.get("scored", {}).get("answer", "last")
    if "other_correct" not in samples:
        return
    other = Run(
        run.folder, run.manifest, {name: run.table(name) for name in run.tables} | {"samples": by_other_rule(samples)}
    )
    if changed := int((samples["correct"] != samples["other_correct"]).sum()):
        ours, theirs = (coverage.sampled(one, "pass", 1).mean() for one in (run, other))
        shifts = (
            f"from {ours[entry['label']]:.3f} to {theirs[entry['label']]:.3f} for '{entry['name']}'"
            for entry in run.manifest["checkpoints"]
        )
        yield (
            f"The {rule} answer counts. With --answer {OTHER_RULE[rule]}, {changed:,} completions would be judged "
            f"the other way, and pass@1 would go {', and '.join(shifts)}."
        )
    differs = changed or not samples["canonical"].equals(samples["other_canonical"])
    if differs and len(run.manifest["checkpoints"]) > 1:
        before, after = (verdicts(one)["coverage_falls"].verdict for one in (run, other))
        if before != after:
            yield f"{DEPENDS}: with --answer {OTHER_RULE[rule]}, coverage_falls is {after}."
