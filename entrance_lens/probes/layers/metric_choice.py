"""Which metric the layer probes teacher-force, where the user gives none."""

from typing import TYPE_CHECKING

from entrance_lens.analysis.measures import judgement
from entrance_lens.runs.store import BASE, RL, Run

if TYPE_CHECKING:
    from entrance_lens.studies.running.runner import Runner

_WHO = {BASE: "the base", RL: "the RL checkpoint"}


def exact_metric(runner: "Runner") -> str | None:
    """Coverage, if some was lost."""
    asked = runner.resolved.study.attribute
    lost = asked == "coverage" or (asked == "auto" and judgement.loss(runner.results()).status == "shown")
    return "coverage" if lost else "entropy"


def sampled_metric(runner: "Runner") -> str | None:
    if runner.resolved.study.attribute == "auto" and (silent := without_entrance(runner.results())):
        runner.skip("entropy", f"No sample of {silent} has an entrance, so entrance entropy is not attributed.")
        return None
    return "entropy"


def without_entrance(run: Run) -> str:
    """The checkpoints that wrote no entrance at all, in words."""
    samples = run.table("samples")
    opens = samples["entrance"].notna().groupby(samples["checkpoint"]).any()
    return " or ".join(who for label, who in _WHO.items() if not opens[label])
