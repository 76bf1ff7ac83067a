"""Does blending the late layers with the base bring the solutions back, and does anything simpler?"""

from collections.abc import Iterator
from functools import partial

from entrance_lens.analysis import arms, conditions
from entrance_lens.analysis.claim import Claim
from entrance_lens.analysis.conditions import worded
from entrance_lens.probes.blends import blend_plots as plots
from entrance_lens.probes.blends import blend_results as results
from entrance_lens.probes.probe import FREE_TEXT, ONE_SET_OF_LAYERS, Deferred, Probe, on_request, where_cheap
from entrance_lens.runs.store import Run, control_run, is_a_pair_of_models


def _late_layer_caveats(run: Run) -> Iterator[str]:
    yield from conditions.caveats_on_outcomes(run)
    if "tempered" not in run.tables:
        yield "Mere sharpening looks late too, and this run has no test of it."


LATE_LAYERS = Claim(
    "late_layers",
    worded(
        "Blending the last third of the blocks at alpha {alpha:g} restores {measure}, and more than the first third, "
        "the middle third or a random direction of the same norm{guard}."
    ),
    results.late_layers,
    probe="blends",
    unless=conditions.no_loss,
    doubt=results.damage_may_explain_it,
    rests_on=("arm_samples", "kind == 'blend' and window == 'late'"),
    figure="late_layers",
    question="Does blending the late blocks restore most?",
    effects=results.window_effects,
    beside=results.beside_the_late_blend,
    caveats=_late_layer_caveats,
)
ENTRANCE_BEATS_MIDWAY = Claim(
    "entrance_beats_midway",
    worded("The base's logits restore more coverage of whole solutions at the entrance alone than at the {midway}."),
    results.entrance_beats_midway,
    probe="blends",
    unless=results.no_midway,
    doubt=results.midway_is_seldom_reached,
    rests_on=("arm_samples", "window == 'entrance'"),
    figure="entrance_or_midway",
    question="Does mending the entrance beat a later choice?",
    effects=results.one_choice_effects,
    beside=results.shares_rewound,
    caveats=lambda run: [*conditions.caveats_on_outcomes(run), *conditions.caveats_on_entrances(run)],
)
FREE_REPAIR = Claim(
    "free_repair",
    worded("A blend, chosen on other problems, raises coverage and costs less than {margin:g} of pass@1."),
    results.free_repair,
    probe="blends",
    unless=conditions.no_lost_coverage,
    rests_on=("arm_samples", "kind == 'blend'"),
    figure="blend_grid",
    question="Can a blend restore coverage and keep accuracy?",
    effects=results.repair_effects,
    caveats=conditions.caveats_on_outcomes,
)


def _limits_on_its_meaning(run: Run) -> Iterator[str]:
    if LATE_LAYERS.judge(run).verdict != "supported":
        return
    control = control_run(run)
    if control and LATE_LAYERS.judge(control).verdict == "supported":
        yield "The claim holds as well for a control that was only made more confident, with no reward."
    if better := results.remedies_ahead(run):
        yield f"At the late blend's accuracy or more, {' and '.join(better)} can restore more than it does."
    if not control:
        yield "Making a model more confident, with no reward at all, can give the same map. Add --control to test that."


def _methods(run: Run) -> str | None:
    study = run.manifest["study"]
    if "blend" not in arms.kinds(run):
        return None
    return (
        f"Weight blends were judged at alpha {study['alpha']:g}. A repair was chosen on a third of the problems "
        f"and judged on the others, with a pass@1 margin of {study['margin']:g}."
    )


PROTOCOL = Deferred("entrance_lens.probes.blends.protocol")
_of_arms = partial(
    Probe,
    of="pair",
    tables=arms.ARM_TABLES,
    unless=conditions.too_few_correct,
    settings=(),
    requires=(ONE_SET_OF_LAYERS,),
    section="What brings it back",
)
PROBES = [
    _of_arms(
        "blends",
        steps=PROTOCOL.blend_steps,
        after=("sharpening",),
        plots=[plots.LATE_LAYERS, plots.GRID, plots.ENTRANCE_OR_MIDWAY, plots.FRONTIER],
        claims=[LATE_LAYERS, ENTRANCE_BEATS_MIDWAY, FREE_REPAIR],
        tells=is_a_pair_of_models,
        finding=lambda run: results.better_remedies(run) if LATE_LAYERS.judge(run).contrasts else None,
        answer=lambda run: {
            "The paper's claim": results.on_the_papers_claim(run, LATE_LAYERS.judge(run)),
            "Caveats": _limits_on_its_meaning(run),
        },
        methods=_methods,
    ),
    _of_arms(  # The blends of free text, even where the samples show no loss. `blends` tells them.
        "windows",
        steps=PROTOCOL.blend_steps,
        after=("blends",),
        requires=(FREE_TEXT, ONE_SET_OF_LAYERS),
        by_default=on_request,
    ),
    _of_arms("controls", steps=PROTOCOL.control_steps, after=("blends",), by_default=where_cheap, plots=plots.SWEEPS),
]
