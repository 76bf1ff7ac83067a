"""Is RL more than the base at a lower temperature, or than a model that was only made more confident?"""

from collections.abc import Iterator

from entrance_lens.analysis import conditions
from entrance_lens.analysis.arms import ARM_TABLES
from entrance_lens.analysis.claim import Claim
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Deferred, Probe, after_exact_access
from entrance_lens.probes.sharpening import sharpening_results as results
from entrance_lens.runs.store import Run, control_run

BEYOND_SHARPENING = Claim(
    "beyond_sharpening",
    "The base, at the temperature that fits best, explains under half of RL's change at the entrance.",
    results.beyond_sharpening,
    probe="sharpening",
    unless=results.no_narrowing,
    figure="sharpening",
    question="Is RL more than the base at a lower temperature?",
    effects=results.by_temperature_share,
    beside=results.beside_the_verdict,
    caveats=conditions.caveats_on_entrances,
)


def _findings(run: Run) -> Iterator[str]:
    if BEYOND_SHARPENING.judge(run).contrasts:
        yield results.of_temperature(run)
    if control := control_run(run):
        yield from results.of_control(run, control)


def _caveat(run: Run) -> str | None:
    if BEYOND_SHARPENING.judge(run).verdict != "contradicted":
        return None
    return "RL's change at the entrance is mostly a lower temperature's, so it may say little about rewards."


PROBES = [
    Probe(
        "sharpening",
        steps=Deferred("entrance_lens.probes.sharpening.tempered").steps,
        of="pair",
        tables={results.TABLE: "problem temperature divergence same_favourite keeps_favourite", **ARM_TABLES},
        after=after_exact_access,
        settings=(),
        requires=(ONE_SET_OF_LAYERS,),
        section="Is it mere sharpening?",
        plots=results.PLOTS,
        claims=[BEYOND_SHARPENING],
        tells=lambda run: results.TABLE in run.tables,
        finding=_findings,
        summary=results.summary,
        answer=lambda run: {"Caveats": _caveat(run)},
        methods=lambda run: "One temperature of the reference was fitted to RL's entrances, by their KL divergence.",
    )
]
