"""Running an experiment: train every arm and seed, probe each distinct checkpoint once, and report."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis import coverage, expansion, store
from entrance_lens.analysis.estimators import label_entropies
from entrance_lens.analysis.store import BASE, RL, Run
from entrance_lens.errors import InputError
from entrance_lens.hooks import memory_budget
from entrance_lens.models.checkpoint import Checkpoint, Thicket, choose_device, find
from entrance_lens.pool import Resources, open_pool, require_ray
from entrance_lens.probes import metrics
from entrance_lens.probes.arms import Arm, scored_arms
from entrance_lens.probes.attribution import attribute
from entrance_lens.probes.cases import Case, Tables, solution_table, without_top_p
from entrance_lens.probes.confidence import confidence
from entrance_lens.probes.free_case import free_cases
from entrance_lens.probes.members import members
from entrance_lens.probes.samples import draw_samples
from entrance_lens.progress import bar
from entrance_lens.studies.experiment import Experiment
from entrance_lens.studies.problems import choose_problems
from entrance_lens.studies.resolve import Resolved, resolve, versions
from entrance_lens.studies.study import Study, choose_unit
from entrance_lens.training.fit import recipe_task
from entrance_lens.training.recipe import Recipe


@dataclass(frozen=True)
class Probe:
    """A unit of work: everything about one checkpoint."""

    checkpoint: str
    """Its key in the tables."""
    study: Study
    """Its base, and itself as `rl`."""
    experiment: Experiment
    place: str
    """`base`, `between` or `last`."""


def describe(experiment: Experiment) -> list[str]:
    """Every check that needs no training."""
    require_ray(experiment)
    tasks = {name: recipe_task(recipe) for name, recipe in experiment.arms.items()}
    drawn_from = {(type(task), task.format.problems, task.format.finite) for task in tasks.values()}
    if len(drawn_from) > 1:
        raise InputError("The arms must have one task, one kind of format and the same problems. Split the study.")
    name, recipe = next(iter(experiment.arms.items()))
    study = experiment.study(recipe, "base", "rl")
    problems, _ = choose_problems(tasks[name], study)
    return [
        *(f"{name}: {recipe.budget:,} completions" for name, recipe in experiment.arms.items()),
        f"seeds: {', '.join(map(str, experiment.seeds))}; in all {len(experiment.seeds) * len(tasks)} trainings",
        f"probes: {len(problems)} held-out problems, {experiment.samples} samples each, "
        f"unit {choose_unit(tasks[name], study.unit)}",
    ]


def run_experiment(experiment: Experiment, folder: Path) -> Run:
    from entrance_lens.training.thicket import train_all

    settings = experiment.model_dump(mode="json", exclude={"out", "memory", *Resources.model_fields}, exclude_none=True)
    manifest: dict[str, Any] = {
        "format_version": store.FORMAT_VERSION,
        "study": settings,
        "experiment": {},
        "versions": versions(),
    }
    manifest["threads"] = experiment.choose_threads()
    if (folder / store.MANIFEST).exists():
        manifest = store.read_manifest(folder)
        folders.require_same(folder, "study", manifest["study"], settings)
    if "tables" in manifest:
        return Run(folder, manifest)
    store.write_json(folder / store.MANIFEST, manifest)
    trained = {
        (arm, seed): (recipe.model_copy(update={"seed": seed}), folder / "trained" / arm / f"seed-{seed}")
        for seed in experiment.seeds
        for arm, recipe in experiment.arms.items()
    }
    gpu = choose_device("auto").type == "cuda"
    with open_pool(experiment, experiment.threads or manifest["threads"], gpu=gpu) as pool:
        train_all({out: recipe for recipe, out in trained.values()}, pool)
        rows, probes = [], dict[str, Probe]()
        for (arm, seed), (recipe, out) in trained.items():
            for step, probe in _probes(experiment, recipe, out).items():
                rows.append({"arm": arm, "seed": seed, "step": step, "checkpoint": probe.checkpoint})
                probes.setdefault(probe.checkpoint, probe)
        pending = [probe for probe in probes.values() if not store.has_part(folder, probe.checkpoint)]
        with bar("probing checkpoints", len(probes), len(probes) - len(pending)) as advance:
            for probe, tables in pool.map(_measure, pending):
                store.write_part(folder, probe.checkpoint, tables)
                advance(1)
    resolved = resolve(next(iter(probes.values())).study)
    tables = {"checkpoints": pd.DataFrame(rows), "budgets": _budgets(trained)}
    if resolved.enumerable:
        tables["solutions"] = solution_table(resolved.cases())
    manifest["experiment"] = {
        "unit": resolved.unit,
        "finite": resolved.task.format.finite,
        "exact": _is_exact(resolved),
        "sampling": resolved.sampling.model_dump(),
        "controls": _controls(experiment),
    }
    return Run(folder, manifest | {"problems": resolved.problem_counts}, tables)


def _controls(experiment: Experiment) -> dict[str, str]:
    firsts: dict[object, str] = {}
    return {n: firsts.setdefault((r.base, r.model, r.format, r.warmup), n) for n, r in experiment.arms.items()}


def _budgets(trained: dict[tuple[str, int], tuple[Recipe, Path]]) -> pd.DataFrame:
    """From the logs: the completions that were sampled or shown, apart from those that made the base."""
    rows = []
    for (arm, seed), (recipe, out) in trained.items():
        log = pd.read_csv(out / "metrics.csv")
        parts = log[log["stage"] != recipe.preparation].groupby([key for key in ("member", "stage") if key in log])
        rows.append({"arm": arm, "seed": seed, "completions": int(parts["completions"].max().sum())})
    return pd.DataFrame(rows)


def _probes(experiment: Experiment, recipe: Recipe, out: Path) -> dict[int, Probe]:
    """By step. Checkpoints with the same weights, format and place are one."""
    from entrance_lens.training.train import base_of

    base, total = base_of(recipe, out), sum(s.steps for n, s in recipe.stages.items() if n != recipe.preparation)
    kept = [name for stage in recipe.kept.values() for name in stage.values() if name.startswith("rl-")]
    places = {0: (base, "base")} | {int(name[3:]): (str(out / name), "between") for name in kept}
    probes = {}
    for step, (name, place) in (places | {total: (str(out / "rl"), "last")}).items():
        study = experiment.study(recipe, base, name)
        key = hashlib.sha256(f"{find(name).fingerprint} {recipe.format} {recipe.max_new_tokens} {place}".encode())
        probes[step] = Probe(key.hexdigest()[:16], study, experiment, place)
    return probes


@lru_cache(maxsize=2)
def _prepared(study: str) -> tuple[Resolved, list[Case]]:
    resolved = resolve(Study.model_validate_json(study))
    return resolved, resolved.cases()


def _is_exact(resolved: Resolved) -> bool:
    """The task sums verifies the last result alone, so its correct completions cannot be listed."""
    return resolved.task.format.finite and resolved.study.task != "sums"


def _measure(probe: Probe) -> Tables:
    experiment, of_base = probe.experiment, probe.study.model_copy(update={"rl": (probe.study.base,)})
    resolved, cases = _prepared(of_base.model_dump_json())
    resolved = replace(resolved, sources={BASE: resolved.sources[BASE], RL: find(probe.study.rl[0])})
    model, sampling = resolved.load(RL), resolved.sampling
    exact = _is_exact(resolved) and not isinstance(model, Thicket)
    count = (experiment.samples_between if exact and probe.place == "between" else None) or experiment.samples
    with memory_budget(experiment.memory):
        tables = draw_samples(model, cases, count, sampling, seed=0)
        tables["measures"] = _per_problem(model, cases, tables, resolved, exact)
        del tables["entropy"], tables["samples"]["ids"]
        if resolved.task.format.confidence and probe.place != "between":
            tables |= confidence(model, cases, experiment.samples_between or count, sampling, seed=0)
        if probe.place == "last" and experiment.mapped:
            tables |= _mapped(model, cases[: experiment.mapped], resolved, experiment)
    return {name: table.assign(checkpoint=probe.checkpoint) for name, table in tables.items()}


def _per_problem(model: Checkpoint, cases: Sequence[Case], drawn: Tables, resolved: Resolved, exact: bool) -> Any:
    samples, sampling = drawn["samples"], resolved.sampling
    if exact:
        table = scored_arms([Arm("", "", 0.0, model)], cases, metrics.exact(resolved.study.samples), sampling)
        table = table.drop(columns=["kind", "window", "value", "unreached"]).set_index("problem")
        uncut = without_top_p(sampling)
        table["entrance_entropy"] = metrics.measure(model, cases, metrics.ENTRANCE_ENTROPY, uncut, [[]])[0]
    else:
        table = coverage.at_all_samples(samples, solution_table(cases) if resolved.enumerable else pd.DataFrame())
        table["entrance_entropy"] = label_entropies(samples, ["problem"], "entrance")["corrected"]
    table["token_entropy"] = expansion.token_entropy(drawn["entropy"].assign(checkpoint=""))[""]
    return table.reset_index()


def _mapped(model: Checkpoint, cases: Sequence[Case], resolved: Resolved, experiment: Experiment) -> Tables:
    sampling, finite = resolved.sampling, resolved.task.format.finite
    if isinstance(model, Thicket):
        counts = sorted({min(experiment.votes, default=experiment.samples), experiment.samples})
        return members(model, cases, sampling, resolved.unit, counts) if finite else {}
    if experiment.votes:
        return {}
    base = resolved.load(BASE)
    if finite:
        return attribute(base, model, cases, metrics.coverage(resolved.unit, experiment.samples), sampling)
    drawn = {
        k: draw_samples(m, cases, experiment.samples, sampling, seed=0)["samples"]
        for k, m in ((BASE, base), (RL, model))
    }
    both = pd.concat(drawn, names=["checkpoint"]).reset_index("checkpoint")
    return attribute(
        base, model, free_cases(cases, both, (BASE, RL), resolved.study.traces), metrics.ENTRANCE_ENTROPY, sampling
    )
