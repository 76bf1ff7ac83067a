"""Does the majority vote survive, is a stated confidence right, and do a thicket's members take different entrances?"""

from entrance_lens.probes.probe import FINITE_FORMAT, Deferred, Probe, Requirement
from entrance_lens.probes.votes import vote_results as results
from entrance_lens.runs.store import lacks_texts

MEASURE = Deferred("entrance_lens.probes.votes.vote_measure")
SECTION = "Votes and confidence"

PROBES = [
    Probe(
        "votes",
        section=SECTION,
        plots=[results.VOTES],
        tells=lambda run: not lacks_texts(run),
        finding=results.vote_findings,
        summary=results.vote_summary,
        measures=lambda run, label: {"majority_vote": results.majority(run)[label]} if results.are_cast(run) else {},
    ),
    Probe(
        "confidence",
        lambda batch: MEASURE.confidence(batch.model, batch.cases, batch.samples, batch.sampling, batch.seed),
        tables={"confidence": "problem sample correct confidence"},
        reads_trees=False,
        requires=(Requirement("a format that states one", lambda task, _: task.format.confidence),),
        completions=lambda batch: batch.samples,
        section=SECTION,
        plots=[results.RELIABILITY],
        finding=results.calibration_findings,
        summary=results.calibration_summary,
    ),
    Probe(
        "members",
        lambda batch: MEASURE.members(batch.model, batch.cases, batch.sampling, batch.unit, [batch.samples]),
        of="rl",
        tables={"members": "problem n member shared_entrances thicket divergence"},
        requires=(FINITE_FORMAT, Requirement("a thicket", lambda _, thickets: thickets[-1])),
        finding=results.member_finding,
        summary=lambda run: {"members": {name: vars(found) for name, found in results.member_estimates(run).items()}},
    ),
]
