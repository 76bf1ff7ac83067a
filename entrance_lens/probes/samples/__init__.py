"""Does RL find fewer solutions? All that the checkpoints' samples show by themselves.

Every study lists its problems and draws its samples before any probe runs, so this one only reads them.
"""

from entrance_lens.analysis import conditions, coverage, judgement
from entrance_lens.analysis.claim import Claim, Contrasts, Effects, means_of
from entrance_lens.analysis.conditions import worded
from entrance_lens.analysis.naming import UNIT_NAMES
from entrance_lens.probes.probe import Probe
from entrance_lens.probes.samples import answer, expansion, pass_curve, sample_findings, sample_plots
from entrance_lens.runs.store import Run, lacks_texts


def _coverage_falls(run: Run) -> Contrasts:
    return {"coverage, base minus RL": coverage.gap(coverage.judged(run, run.manifest["study"]["unit"]))}


def _effects(run: Run) -> Effects:
    name = "solutions found" if coverage.is_a_count(run) else "predicted " * coverage.has_exact_sums(run) + "coverage"
    return {f"{name}, base minus RL": judgement.loss(run).gap}


def _beside(run: Run) -> Effects:
    unit = run.manifest["study"]["unit"]
    gaps = {"at equal numbers of correct samples, base minus RL": judgement.gap_at_equal_accuracy(run, unit)}
    for other, name in UNIT_NAMES.items():
        if other != unit and coverage.has_texts(run):
            gaps[f"{name}, base minus RL"] = coverage.gap(coverage.judged(run, other))
    gaps["always-solved problems, at half the samples"] = coverage.gap(coverage.always_solved(run))
    if coverage.has_exact_sums(run):
        gaps["sampled coverage, base minus RL"] = coverage.gap(coverage.sampled(run, unit))
    return means_of(gaps)


COVERAGE_FALLS = Claim(
    "coverage_falls",
    worded("RL's {source} coverage of {unit} is below the base's, also at equal numbers of correct samples."),
    _coverage_falls,
    unless=lambda run: conditions.no_coverage(run) or conditions.barely_solved(run, "inconclusive"),
    unsure=lambda run: judgement.loss(run).doubt,
    figure="coverage",
    question=worded("Does RL find fewer {solutions}?"),
    effects=_effects,
    beside=_beside,
    caveats=conditions.caveats_on_outcomes,
)
PROBES = [
    Probe(
        "samples",
        tables={
            "problems": "problem prompt selection",
            "solutions": "problem text family canonical distinct",
            "families": "problem family chance",
            "samples": "problem sample completion tokens truncated correct reason entrance family canonical distinct",
            "entropy": "problem step role tokens entropy",
            conditions.PLAUSIBILITY: "problem sample tokens impossible excess",
        },
        section="Accuracy and diversity",
        plots=[
            sample_plots.AGAINST_K,
            sample_plots.AGAINST_THE_LIMIT,
            pass_curve.DIFFERENCE,
            sample_plots.TRAJECTORY,
            sample_plots.ALWAYS_SOLVED,
            sample_plots.ENTROPY,
            expansion.ENTROPY_LAW,
        ],
        claims=[COVERAGE_FALLS],
        finding=sample_findings.findings,
        summary=sample_findings.summary,
        measures=sample_findings.measures_by_problem,
        answer=answer.what_changed,
        lead=lambda run: ["pass_at_k_difference", "coverage"] if lacks_texts(run) else ["coverage"],
    )
]
