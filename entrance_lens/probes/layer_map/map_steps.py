"""The steps that draw a map and check it, and the reasons for which a study goes without one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from entrance_lens.analysis.coverage import solving_outcomes
from entrance_lens.analysis.groups import group_name
from entrance_lens.hooks import Role, Sampling, WeightBlend, branches
from entrance_lens.measuring import metrics
from entrance_lens.measuring.batch import Batch, Step
from entrance_lens.measuring.cases import Case, Tables
from entrance_lens.measuring.interventions import Arm, unedited
from entrance_lens.measuring.metrics import Metric
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.layer_map import cells, credit, map_checks, sweeps
from entrance_lens.probes.layer_map.integration import attribute, attribute_each, path_samples
from entrance_lens.probes.layer_map.map import by_head
from entrance_lens.probes.layer_map.rereading import rereading_steps
from entrance_lens.runs.manifest import BASE, RL, digest
from entrance_lens.stats.intervals import MIN_PROBLEMS

METHOD = "slopes"
"""It keys the map's work, so that a stored run which grows does not mix in that of another method."""


def attribution_steps(batch: Batch) -> Iterator[Step]:
    maps_outcomes = batch.settings["attribute"] != "entropy"
    if batch.is_exact and maps_outcomes:
        yield from _exact_steps(batch)
        return
    if _is_of_a_metric(batch) and (chosen := _chosen_metric(batch)):
        yield chosen.step("attribution", attribute, method=METHOD)
        yield from _cell_swap_steps(batch, chosen)
    if maps_outcomes:
        yield from _sampled_steps_if_needed(batch)


def _is_of_a_metric(batch: Batch) -> bool:
    """Whether the study asks for entrance entropy or the user's metric, which are teacher-forced."""
    return bool(batch.metric) or batch.settings["attribute"] == "entropy"


@dataclass(frozen=True)
class _ChosenMetric:
    metric: Metric
    depends: dict[str, Any]
    """What keys the work that is done with it."""

    def step(self, name: str, measure: Callable[..., Tables], title: str = "", **depends: Any) -> Step:
        """`measure` takes the two checkpoints, cases, a metric and the sampling."""
        return Step(
            name,
            lambda some: measure(some.base, some.rl, some.cases, metric=self.metric, sampling=some.sampling),
            depends=self.depends | depends,
            title=title,
        )


def _chosen_metric(batch: Batch) -> _ChosenMetric | None:
    """The user's, or else coverage or entrance entropy. The manifest gets a note of which it is."""
    if metric := batch.metric:
        batch.note(metric="own", metric_name=metric.name)
        depends = {"metric": batch.settings["attribute"]}
    elif kind := _metric_kind(batch):
        batch.note(metric=kind)
        metric = metrics.coverage(batch.unit, batch.samples) if kind == "coverage" else metrics.ENTRANCE_ENTROPY
        depends = {"metric": kind} | ({"samples": batch.samples} if kind == "coverage" else {})
    else:
        return None
    if metric.with_top_p and batch.sampling.cuts:
        batch.note(metric_has_top_p=True)
        depends["top_p"] = True
    return _ChosenMetric(metric, depends)


def _metric_kind(batch: Batch) -> str | None:
    """In free text, coverage cannot be teacher-forced."""
    asked = batch.settings["attribute"]
    samples = batch.results.table("samples")
    if batch.is_exact and asked != "entropy":
        if asked == "coverage" or samples["correct"].any():
            return "coverage"
        batch.skip("map", "No sample is correct, so no map is drawn. --attribute entropy maps the entrance's entropy.")
        return None
    opens = samples["entrance"].notna().groupby(samples["checkpoint"]).any()
    silent = " or ".join(who for label, who in ((BASE, "the base"), (RL, "the RL checkpoint")) if not opens[label])
    has_no_openings = not (opens.any() or batch.cases[0].solutions)
    if silent and (asked == "auto" or has_no_openings):
        batch.skip("entropy", f"No sample of {silent} has an entrance, so entrance entropy is not attributed.")
        return None
    return "entropy"


def _exact_steps(batch: Batch) -> Iterator[Step]:
    chosen = _chosen_metric(batch)
    if not chosen:
        return
    is_ever_right = batch.results.table("samples")["correct"].any()
    if not is_ever_right:
        yield chosen.step("attribution", attribute, method=METHOD)
        batch.skip("map", "No sample is correct, so pass@1 is not attributed.")
    elif batch.metric:
        yield chosen.step("attribution", attribute, method=METHOD)
        yield Step("accuracy_attribution", _accuracy_map, depends={"method": METHOD}, title="attribution of pass@1")
    else:
        yield chosen.step("attribution", _with_the_accuracy_map, method=METHOD, with_accuracy=True)
    yield from _cell_swap_steps(batch, chosen)
    if is_ever_right:
        if batch.sampling.cuts:
            batch.note(accuracy_has_top_p=True)
        yield from _block_swap_steps(batch)


def _accuracy_map(batch: Batch) -> Tables:
    return _of_accuracy(attribute(batch.base, batch.rl, batch.cases, metrics.PASS_AT_1, batch.sampling))


def _with_the_accuracy_map(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: Metric, sampling: Sampling
) -> Tables:
    """Coverage and pass@1 read the same trees, so their maps share the forward passes."""
    of_coverage, of_accuracy = attribute_each(base, rl, cases, [metric, metrics.PASS_AT_1], sampling)
    return of_coverage | _of_accuracy(of_accuracy)


def _of_accuracy(tables: Tables) -> Tables:
    return {f"accuracy_{name}": table for name, table in tables.items()}


def _cell_swap_steps(batch: Batch, chosen: _ChosenMetric) -> Iterator[Step]:
    if named := map_checks.top_cells(batch.results)[["layer", "role"]].to_numpy().tolist():
        swap = partial(sweeps.swap_cells, cells=[sweeps.Cell(layer, Role(role)) for layer, role in named])
        yield chosen.step("cell_swaps", swap, "exact swaps of the top cells", cells=named)


def _sampled_steps_if_needed(batch: Batch) -> Iterator[Step]:
    settings = batch.settings
    insists = settings["attribute"] == "coverage" or settings["groups"] or "map" in settings["probes"]
    reason = cells.why_nothing_to_map(batch.results)
    if reason and not insists and batch.cases[0].task.traits.verifies:
        batch.skip("map", f"{reason} So no map is drawn. The probe 'map' draws it anyway.")
    else:
        yield from sampled_steps(batch)


def sampled_steps(batch: Batch) -> Iterator[Step]:
    if not batch.cases[0].task.traits.verifies:
        batch.skip("map", f"{cells.why_nothing_to_map(batch.results)} So no map is drawn.")
        return
    yield from _path_steps(batch, credit.FIRST_OFFSETS)
    run = batch.results
    if not all(credit.integral_is_right(run, measure) for measure in solving_outcomes(run).values()):
        yield from _path_steps(batch, credit.FINER_OFFSETS)
    yield from rereading_steps(batch)
    yield from _block_swap_steps(batch)


def _path_steps(batch: Batch, offsets: tuple[float, ...]) -> Iterator[Step]:
    def measure(t: float, some: Batch) -> Tables:
        return path_samples(some.base, some.rl, some.cases, t, some.samples, some.sampling, some.seed)

    for t, problems in credit.points(offsets):
        yield Step(
            "path",
            partial(measure, t),
            depends={"t": round(t, 6)},
            title=f"slopes at {t:.0%} of the way to the base",
            cases=batch.cases[problems],
            completions=2 * batch.samples,  # Scoring takes about as long as a second draw.
        )


def _block_swap_steps(batch: Batch) -> Iterator[Step]:
    """The run of blocks that the map chooses on the selection problems is really swapped on the others."""
    run = batch.results
    outcome = cells.leading_outcome(run)
    _, judges = batch.split()
    if not (outcome and cells.of_outcome(run, outcome).is_established and len(judges) >= MIN_PROBLEMS):
        return
    blocks = map_checks.leading_blocks(run, outcome)

    def measure(some: Batch) -> Tables:
        leading = branches(blocks)
        others = [site for site in some.rl.network.units if site not in leading]
        arms = [
            *unedited(some.base, some.rl),
            Arm.named(map_checks.LEADING, some.rl, [WeightBlend(some.base, leading)]),
            Arm.named(map_checks.OTHERS, some.rl, [WeightBlend(some.base, others)]),
        ]
        measured = {name: rows.drop(columns=["window", "value"]) for name, rows in some.measure_arms(arms).items()}
        tables = {map_checks.SWAPS: measured["arms"].assign(blocks=[list(blocks)] * len(measured["arms"]))}
        if not some.is_exact:
            samples = measured["arm_samples"]
            tables[map_checks.SWAP_SAMPLES] = samples[~samples["kind"].isin([BASE, RL])]
        return tables

    yield Step(
        "swaps",
        measure,
        depends={"blocks": list(blocks), "samples": batch.samples} | ({} if batch.is_exact else {"texts": True}),
        title=f"swapping {group_name(blocks)}",
        cases=judges,
        completions=None if batch.is_exact else 2 * batch.samples,
    )


def sweep_steps(batch: Batch) -> Iterator[Step]:
    if chosen := _chosen_metric(batch):
        yield chosen.step("sweeps", partial(sweeps.sweep, kinds=sweeps.interventions(batch.settings["alpha"])))


def shapley_steps(batch: Batch) -> Iterator[Step]:
    if chosen := _chosen_metric(batch):
        yield chosen.step("shapley", sweeps.shapley, "Shapley values")


def head_steps(batch: Batch) -> Iterator[Step]:
    """The map of free text has each head's scores already, so there no model is needed."""
    if batch.is_exact or _is_of_a_metric(batch):
        if chosen := _chosen_metric(batch):
            yield chosen.step("heads", sweeps.sweep_heads)
    elif outcome := cells.leading_outcome(batch.results):
        batch.note(heads_of=outcome)
        pinned_with = digest(sorted(case.fingerprint for case in batch.cases))
        depends = {"outcome": outcome, "among": pinned_with}
        yield Step("heads_by_slopes", partial(_heads_by_slopes, outcome), depends=depends, title="heads")


def _heads_by_slopes(outcome: str, batch: Batch) -> Tables:
    by_problem = by_head(batch.results, cells.measure_of(batch.results, outcome))
    parts = by_problem.loc[batch.problems]
    return {"heads": parts.stack(["block", "head"]).rename("effect").reset_index()}
