"""The probes that teacher-force a metric under swaps of layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from entrance_lens.analysis.maps import attribution, groups, layer_map, swaps
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS
from entrance_lens.analysis.windows import sliding_windows
from entrance_lens.hooks import Role, Sampling, WeightBlend, branches
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables
from entrance_lens.probes.interventions.arms import Arm
from entrance_lens.probes.interventions.protocol import unedited
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import (
    BACKWARD_PASSES,
    GRADIENT_PASSES,
    Cell,
    attribute,
    attribute_each,
    swap_cells,
)
from entrance_lens.probes.layers.shapley import shapley
from entrance_lens.probes.layers.sweeps import interventions, sweep, sweep_heads
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, Cost, Probe, Stages
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.running.job import Job

if TYPE_CHECKING:
    from entrance_lens.studies.planning.forecast import Sizes
    from entrance_lens.studies.running.runner import Runner

METHOD = "slopes"
"""It keys the map's work, so that a stored run which grows does not mix in that of another method."""
MAP_COLUMNS, GAP_COLUMNS = "problem part block role value", "problem base rl attributed steps"
ATTRIBUTION_TABLES = {
    "attribution": MAP_COLUMNS,
    "attribution_gap": GAP_COLUMNS,
    "cell_swaps": "problem layer role effect reached",
    swaps.TABLE: "problem kind blocks pass_at_1",
}


def metric_depends(kind: str, samples: int) -> dict[str, object]:
    return {"metric": kind} | ({"samples": samples} if kind == "coverage" else {})


def _metric_kind(runner: "Runner") -> str | None:
    """What is teacher-forced where the user gives no metric. In free text, coverage cannot be."""
    asked, samples = runner.resolved.study.attribute, runner.results().table("samples")
    if runner.resolved.measuring.is_exact and asked != "entropy":
        if asked == "coverage" or samples["correct"].any():
            return "coverage"
        runner.skip("map", "No sample is correct, so no map is drawn. --attribute entropy maps the entrance's entropy.")
        return None
    opens = samples["entrance"].notna().groupby(samples["checkpoint"]).any()
    silent = " or ".join(who for label, who in ((BASE, "the base"), (RL, "the RL checkpoint")) if not opens[label])
    if silent and asked == "auto":
        runner.skip("entropy", f"No sample of {silent} has an entrance, so entrance entropy is not attributed.")
        return None
    return "entropy"


def metric_job(runner: "Runner", title: str, name: str, probe: Callable[..., Tables], **depends: Any) -> Iterator[Job]:
    """One job, or none if there is no metric. `probe` takes the two checkpoints, cases, a metric and the sampling."""
    resolved, samples = runner.resolved, runner.resolved.study.samples
    if metric := resolved.own_metric:
        runner.note(metric="own", metric_name=metric.name)
        depends["metric"] = runner.manifest["study"]["attribute"]
    elif kind := _metric_kind(runner):
        runner.note(metric=kind)
        metric = metrics.coverage(resolved.unit, samples) if kind == "coverage" else metrics.ENTRANCE_ENTROPY
        depends |= metric_depends(kind, samples)
    else:
        return
    if metric.with_top_p and resolved.sampling.cuts:
        runner.note(metric_has_top_p=True)
        depends["top_p"] = True

    def measure(cases: Sequence[Case]) -> Tables:
        return probe(*runner.pair, cases, metric=metric, sampling=resolved.sampling)

    yield runner.job_of_pair(title, name, measure, **depends)


def attribution_jobs(runner: "Runner", integrate: Callable[..., Tables] = attribute) -> Iterator[Job]:
    yield from metric_job(runner, "attribution", "attribution", integrate, method=METHOD)
    if "attribution" in (run := runner.results()).tables and len(top := attribution.top_cells(run)):
        named = top[["layer", "role"]].to_numpy().tolist()
        swap = partial(swap_cells, cells=[Cell(layer, Role(role)) for layer, role in named])
        yield from metric_job(runner, "exact swaps of the top cells", "cell_swaps", swap, cells=named)


def _exact_maps(runner: "Runner") -> Iterator[Job]:
    """Where one process makes both maps from the same trees, that of pass@1 is made along with the first."""
    made_ahead: dict[tuple[Case, ...], Tables] = {}

    def with_accuracy(
        base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], metric: metrics.Metric, sampling: Sampling
    ) -> Tables:
        if metric.tree(cases[0]) is not metrics.PASS_AT_1.tree(cases[0]) or not metric.with_top_p:
            return attribute(base, rl, cases, metric, sampling)
        tables, made_ahead[tuple(cases)] = attribute_each(base, rl, cases, [metric, metrics.PASS_AT_1], sampling)
        return tables

    def accuracy_map(cases: Sequence[Case]) -> Tables:
        ready = made_ahead.pop(tuple(cases), None)
        tables = ready or attribute(*runner.pair, cases, metrics.PASS_AT_1, runner.resolved.sampling)
        return {f"accuracy_{name}": table for name, table in tables.items()}

    if runner.resolved.study.attribute == "entropy":
        yield from attribution_jobs(runner)
    elif not runner.results().table("samples")["correct"].any():
        yield from attribution_jobs(runner)
        if "map" not in runner.manifest.get("skipped", {}):
            runner.skip("map", "No sample is correct, so pass@1 is not attributed.")
    else:
        accuracy = runner.job_of_pair("attribution of pass@1", "accuracy_attribution", accuracy_map, method=METHOD)
        apart = runner.resolved.given.uses_ray or runner.shelf.finished(accuracy.work)
        yield from attribution_jobs(runner, attribute if apart else with_accuracy)
        yield accuracy
        if runner.resolved.sampling.cuts:
            runner.note(accuracy_has_top_p=True)
        yield from swap_jobs(runner)


def swap_jobs(runner: "Runner") -> Iterator[Job]:
    """The run of blocks that the map chooses on the selection problems is really swapped on the others."""
    run, resolved = runner.results(), runner.resolved
    outcome, (_, judges) = layer_map.leading_outcome(run), resolved.split(runner.probed())
    if not (outcome and layer_map.of_outcome(run, outcome).is_established and len(judges) >= MIN_PROBLEMS):
        return
    blocks, study = swaps.leading_blocks(run, outcome), resolved.study

    def measure(cases: Sequence[Case]) -> Tables:
        (base, rl), leading = runner.pair, branches(blocks)
        sites = {swaps.LEADING: leading, swaps.OTHERS: [site for site in rl.network.units if site not in leading]}
        arms = [
            *unedited(base, rl),
            *(Arm.named(kind, rl, [WeightBlend(base, taken)]) for kind, taken in sites.items()),
        ]
        table = resolved.measuring.measure_arms(arms, cases, study.samples, resolved.sampling, study.seed)["arms"]
        return {swaps.TABLE: table.drop(columns=["window", "value"]).assign(blocks=[list(blocks)] * len(table))}

    title, draws = f"swapping {groups.group_name(blocks)}", None if resolved.measuring.is_exact else 2
    yield runner.job_of_pair(
        title, "swaps", measure, cases=judges, draws=draws, blocks=list(blocks), samples=study.samples
    )


def _sweeps(runner: "Runner") -> Iterator[Job]:
    return metric_job(runner, "sweeps", "sweeps", partial(sweep, kinds=interventions(runner.resolved.study.alpha)))


def head_jobs(runner: "Runner") -> Iterator[Job]:
    return metric_job(runner, "heads", "heads", sweep_heads)


def attribution_tokens(size: "Sizes") -> float:
    return (GRADIENT_PASSES + 5) * size.metric


def _sweep_passes(blocks: int) -> float:
    """Each kind of edit runs in both directions, from the first block of each span to the last of the model."""
    firsts = [*range(blocks), *(window.start for window in sliding_windows(blocks))]
    return 2 * len(interventions(alpha=1)) * sum(1 - first / blocks for first in firsts)


def _passes(size: "Sizes", count: float) -> Cost:
    return Cost(scored=count * size.metric)


def layer_probe(
    name: str, jobs: Callable[["Runner"], Iterator[Job]], tables: dict[str, str], cost: Callable[["Sizes"], Cost]
) -> Probe:
    return Probe(
        name, Stages(jobs), of="pair", tables=tables, after=("access",), requires=(ONE_SET_OF_LAYERS,), cost=cost
    )


EXACT_ATTRIBUTION = layer_probe(
    "attribution",
    _exact_maps,
    ATTRIBUTION_TABLES | {"accuracy_attribution": MAP_COLUMNS, "accuracy_attribution_gap": GAP_COLUMNS},
    lambda size: Cost(scored=attribution_tokens(size) + (BACKWARD_PASSES + 3) * size.solutions * size.maps_outcomes),
)
SWEEPS = layer_probe(
    "sweeps",
    _sweeps,
    {"sweeps": "problem direction intervention span first last unedited effect"},
    lambda size: _passes(size, _sweep_passes(size.blocks)),
)
HEADS = layer_probe(
    "heads",
    head_jobs,
    {"heads": "problem block head effect"},
    lambda size: _passes(size, size.heads * (size.blocks + 1) / 2),
)
SHAPLEY = layer_probe(
    "shapley",
    lambda runner: metric_job(runner, "Shapley values", "shapley", shapley),
    {"shapley": "problem first last value"},
    lambda size: _passes(size, 14),
)
