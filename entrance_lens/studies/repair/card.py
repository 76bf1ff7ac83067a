"""A repair's model card."""

from dataclasses import dataclass

from entrance_lens.analysis.claims.verdicts import Verdict
from entrance_lens.analysis.naming import UNIT_NAMES, sampling_words
from entrance_lens.analysis.statistics.intervals import Estimate
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.repair.search import Removal
from entrance_lens.studies.resolve import Resolved

REPAIR = "repair"


@dataclass(frozen=True)
class Row:
    """One blend's sampled results on the confirmation problems."""

    coverage: Estimate
    """Or pass@k, where no solutions are listed."""
    pass_at_1: Estimate
    pass_at_1_change: Estimate
    repair_leads_by: Estimate
    """The repair's coverage minus this one's."""


def diversity_word(resolved: Resolved) -> str:
    return "coverage" if resolved.enumerable else f"pass@{resolved.study.samples}"


def _recipe(made: dict[str, float] | Removal) -> list[str]:
    if isinstance(made, Removal):
        return [f"In each weight matrix, RL's change from the base has {made}. That beat the best blend."]
    return [
        "Each layer's weights are RL + alpha (base - RL):",
        "",
        f"| {' | '.join(made)} |",
        f"|{'---|' * len(made)}",
        f"| {' | '.join(f'{alpha:.2f}' for alpha in made.values())} |",
    ]


def repair_card(resolved: Resolved, made: dict[str, float] | Removal, rows: dict[str, Row], verdict: Verdict) -> str:
    study, sampling, selected = resolved.study, resolved.sampling, len(resolved.selection)
    outcome = "Confirmed" if verdict.verdict == "supported" else "Not confirmed"
    word = diversity_word(resolved)
    measure = f"{UNIT_NAMES[resolved.unit]} coverage@{study.samples}" if resolved.enumerable else word
    lines = [
        "# A blend of an RL checkpoint toward its base",
        "",
        f"RL: `{resolved.sources[RL].name}`. Base: `{resolved.sources[BASE].name}`.",
        *_recipe(made),
        "",
        f"It was chosen on {selected} problems in the format `{resolved.task.format.name}`.",
        f"The results are from {study.samples} samples of each of {len(resolved.problems) - selected} others, at "
        f"{sampling_words(sampling.model_dump())},",
        "with 95% bootstrap intervals. No other task was measured.",
        "",
        f"| Blend | {measure} | pass@1 | pass@1 against RL | Inside the margin | The repair's lead in {word} |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {row.coverage} | {row.pass_at_1} | {row.pass_at_1_change:+.3f} "
            f"| {'shown' if row.pass_at_1_change.low > -study.margin else 'not shown'} "
            f"| {'' if name == REPAIR else format(row.repair_leads_by, '+.3f')} |"
            for name, row in rows.items()
        ),
        "",
        f"{outcome}: the intervals must show a gain in {word}, and a cost in pass@1 of less than {study.margin:g}.",
    ]
    return "\n".join([*lines, verdict.reason]).rstrip() + "\n"
