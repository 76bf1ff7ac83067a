"""Running an experiment: train every arm and seed, probe each distinct checkpoint once, and report."""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import choose_device, find
from entrance_lens.pool import open_pool, require_ray
from entrance_lens.probes.inputs.exact import solution_table
from entrance_lens.progress import bar
from entrance_lens.runs import parts, store
from entrance_lens.runs.store import Run
from entrance_lens.studies.experiments.experiment import Experiment
from entrance_lens.studies.experiments.experiment_probes import Place, Subject, is_exact, measure_subject
from entrance_lens.studies.problems import choose_problems
from entrance_lens.studies.resolve import resolve
from entrance_lens.studies.running.manifest import ONLY_WHERE
from entrance_lens.studies.running.versions import versions
from entrance_lens.studies.study import choose_unit
from entrance_lens.tasks.task import DEFAULT_UNIT, Enumerable
from entrance_lens.training.recipe import Recipe
from entrance_lens.training.setting import recipe_task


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
    from entrance_lens.training.schedule import train_all

    new: dict[str, Any] = {
        "format_version": store.FORMAT_VERSION,
        "study": experiment.model_dump(mode="json", exclude=set(ONLY_WHERE), exclude_none=True),
        "given": {"file": experiment.file},
        "experiment": {"unit": experiment.unit or DEFAULT_UNIT},
        "versions": versions(),
        "threads": experiment.choose_threads(),
    }
    manifest = store.read_manifest(folder) if (folder / store.MANIFEST).exists() else new
    folders.require_same(folder, "study", manifest["study"], new["study"])
    if "tables" in manifest:
        return Run(folder, manifest)
    store.write_json(folder / store.MANIFEST, manifest)
    if "unit" not in manifest["experiment"]:
        experiment = _with_the_unit_it_began_with(experiment)
    parts.remove_damaged(folder)
    trained = {
        (arm, seed): (recipe.model_copy(update={"seed": seed}), folder / "trained" / arm / f"seed-{seed}")
        for seed in experiment.seeds
        for arm, recipe in experiment.arms.items()
    }
    gpu = choose_device("auto").type == "cuda"
    with open_pool(experiment, experiment.threads or manifest["threads"], gpu=gpu) as pool:
        train_all({out: recipe for recipe, out in trained.values()}, pool)
        rows, subjects = [], dict[str, Subject]()
        for (arm, seed), (recipe, out) in trained.items():
            for step, subject in _subjects(experiment, recipe, out).items():
                rows.append({"arm": arm, "seed": seed, "step": step, "checkpoint": subject.checkpoint})
                subjects.setdefault(subject.checkpoint, subject)
        pending = [subject for subject in subjects.values() if not parts.exists(folder, subject.checkpoint)]
        with bar("probing checkpoints", len(subjects), len(subjects) - len(pending)) as advance:
            for subject, tables in pool.map(measure_subject, pending):
                parts.write(folder, subject.checkpoint, tables)
                advance(1)
    resolved = resolve(next(iter(subjects.values())).study)
    tables = {"checkpoints": pd.DataFrame(rows), "budgets": _budgets(trained)}
    if resolved.enumerable:
        tables["solutions"] = solution_table(resolved.cases())
    manifest["experiment"] = {
        "unit": resolved.unit,
        "finite": resolved.measuring.is_exact,
        "exact": is_exact(resolved),
        "sampling": resolved.sampling.model_dump(),
        "controls": _controls(experiment),
    }
    return Run(folder, manifest | {"problems": resolved.problem_counts}, tables)


def _with_the_unit_it_began_with(experiment: Experiment) -> Experiment:
    """For an unfinished run that records none: families in a finite format, and otherwise canonical solutions."""
    task = recipe_task(next(iter(experiment.arms.values())))
    if experiment.unit or not isinstance(task, Enumerable):
        return experiment
    return experiment.model_copy(update={"unit": "family" if task.format.finite else "canonical"})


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


def _subjects(experiment: Experiment, recipe: Recipe, out: Path) -> dict[int, Subject]:
    """By step. Checkpoints with the same weights, format and place are one."""
    from entrance_lens.training.train import base_of

    base, subjects = base_of(recipe, out), {}
    names = {0: base} | {step: str(out / name) for step, name in recipe.results.items()}
    for step, name in names.items():
        place: Place = "last" if step == max(names) else "between" if step else "base"
        weights = find(name).weights_fingerprint
        key = hashlib.sha256(f"{weights} {recipe.format} {recipe.max_new_tokens} {place}".encode())
        subjects[step] = Subject(key.hexdigest()[:16], experiment.study(recipe, base, name), experiment, place)
    return subjects
