"""The built-in probes. Exact and sampled measuring each have their own under the shared names."""

from dataclasses import replace

from entrance_lens.probes.behaviour import access, sampled_access
from entrance_lens.probes.behaviour.confidence import CONFIDENCE
from entrance_lens.probes.behaviour.examples import EXAMPLES
from entrance_lens.probes.behaviour.first_token import FIRST_TOKEN
from entrance_lens.probes.behaviour.likelihood import LIKELIHOOD
from entrance_lens.probes.behaviour.members import MEMBERS
from entrance_lens.probes.behaviour.staircase import STAIRCASE
from entrance_lens.probes.changes.decisive import DECISIVE
from entrance_lens.probes.changes.directions import DIRECTIONS
from entrance_lens.probes.changes.forks import FORKS
from entrance_lens.probes.changes.neurons import NEURONS
from entrance_lens.probes.changes.update import RANKS, SPECTRUM
from entrance_lens.probes.changes.when import WHEN
from entrance_lens.probes.layers.direct import DIRECT
from entrance_lens.probes.layers.lens import LENS
from entrance_lens.probes.layers.residuals import RESIDUALS
from entrance_lens.probes.layers.weights import WEIGHTS
from entrance_lens.probes.measuring import EXACT, SAMPLED, Measuring
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Probe
from entrance_lens.studies.planning import interventions, layer_jobs, map_jobs
from entrance_lens.studies.planning.jobs import SAMPLES

_IN_BOTH = (
    *(SAMPLES, FIRST_TOKEN, LENS, STAIRCASE, RESIDUALS, WEIGHTS, DIRECT, EXAMPLES, CONFIDENCE),
    *(layer_jobs.SWEEPS, layer_jobs.SHAPLEY),
    *(DECISIVE, FORKS, WHEN, DIRECTIONS, SPECTRUM, RANKS, NEURONS),
)
_EXACT = (access.ACCESS, LIKELIHOOD, MEMBERS, layer_jobs.EXACT_ATTRIBUTION, layer_jobs.HEADS, *interventions.EXACT)
_SAMPLED = (
    sampled_access.ACCESS,
    replace(LIKELIHOOD, requires=(*LIKELIHOOD.requires, ONE_SET_OF_LAYERS)),
    *(map_jobs.SAMPLED_ATTRIBUTION, map_jobs.MAP, map_jobs.HEADS),
    *interventions.SAMPLED,
)
BUILT_IN: dict[Measuring, dict[str, Probe]] = {
    measuring: {probe.name: probe for probe in (*_IN_BOTH, *own)}
    for measuring, own in ((EXACT, _EXACT), (SAMPLED, _SAMPLED))
}
