"""Running a study of training methods: train every arm and seed, and measure each distinct checkpoint once."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis import coverage
from entrance_lens.analysis.coverage import PASS_AT_K
from entrance_lens.errors import InputError
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case, Tables, solution_table, without_top_p
from entrance_lens.measuring.completions import draw_samples
from entrance_lens.measuring.interventions import Arm, scored_arms
from entrance_lens.models.checkpoint import Checkpoint, choose_device, find, load
from entrance_lens.models.source import Source
from entrance_lens.pool import open_pool, require_ray
from entrance_lens.probes.layer_map.integration import maps_of
from entrance_lens.probes.samples import expansion
from entrance_lens.probes.votes.vote_measure import confidence, members
from entrance_lens.runs import migrations, store
from entrance_lens.runs.manifest import BASE, Work, digest, versions
from entrance_lens.runs.store import Run
from entrance_lens.stats.estimators import label_entropies
from entrance_lens.studies.problems import choose_problems
from entrance_lens.studies.record import ONLY_WHERE
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.runner import ForWorkers, Job, Runner
from entrance_lens.studies.study import Experiment, choose_unit
from entrance_lens.tasks.task import DEFAULT_UNIT, Enumerable
from entrance_lens.training.recipe import Recipe
from entrance_lens.training.setting import recipe_task

Place = Literal["base", "between", "last"]
_MAY_CHANGE = ("samples_between", "mapped", "votes")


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
    """With more arms, seeds, problems or samples than the folder has, it does only what is new."""
    from entrance_lens.training.schedule import train_all

    manifest: dict[str, Any] = {
        "format_version": store.FORMAT_VERSION,
        "study": experiment.model_dump(mode="json", exclude=set(ONLY_WHERE), exclude_none=True),
        "given": {"file": experiment.file},
        "experiment": {"unit": experiment.unit or DEFAULT_UNIT},
        "versions": versions(),
        "threads": experiment.choose_threads(),
        "memory": experiment.memory,
    }
    stored = store.read_manifest(folder) if (folder / store.MANIFEST).exists() else {}
    if stored:
        _require_growth(folder, stored["study"], manifest["study"])
        if "tables" in stored and stored["study"] == manifest["study"]:
            return Run(folder, stored)
        experiment = _with_its_unit(experiment, stored)
        manifest["experiment"]["unit"] = experiment.unit or DEFAULT_UNIT
        manifest["threads"] = experiment.threads or stored["threads"]
    if "tables" not in stored:
        store.write_json(folder / store.MANIFEST, manifest)
    with open_pool(experiment, manifest["threads"], gpu=choose_device("auto").type == "cuda") as pool:
        train_all({out: recipe for recipe, out in _trainings(experiment, folder).values()}, pool)
        runner = Runner(folder, manifest, partial(_jobs, experiment), pool)
        return runner.run(ForWorkers(_jobs_in_a_worker, experiment.model_dump_json(exclude_unset=True)))


def _require_growth(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """What has not grown must be as it was."""
    kept = dict(now) | {key: then.get(key) for key in _MAY_CHANGE}
    if "arms" in then:  # Otherwise it is another kind of study.
        kept["arms"] = {name: recipe for name, recipe in now["arms"].items() if name in then["arms"]}
        kept["seeds"] = [seed for seed in then["seeds"] if seed in now["seeds"]]
    for key in ("problems", "limit", "samples"):
        if isinstance(then.get(key), int) and isinstance(now.get(key), int) and now[key] > then[key]:
            kept[key] = then[key]
    folders.require_same(folder, "study", then, {key: value for key, value in kept.items() if value is not None})


def _with_its_unit(experiment: Experiment, stored: Mapping[str, Any]) -> Experiment:
    """A stored study goes on in the unit that it began with."""
    task = recipe_task(next(iter(experiment.arms.values())))
    if experiment.unit or not isinstance(task, Enumerable):
        return experiment
    unit = stored["experiment"].get("unit") or migrations.unit_of_an_unfinished_experiment(is_finite=task.format.finite)
    return experiment.model_copy(update={"unit": unit})


def _trainings(experiment: Experiment, folder: Path) -> dict[tuple[str, int], tuple[Recipe, Path]]:
    """By arm and seed."""
    return {
        (arm, seed): (recipe.model_copy(update={"seed": seed}), folder / "trained" / arm / f"seed-{seed}")
        for seed in experiment.seeds
        for arm, recipe in experiment.arms.items()
    }


@dataclass(frozen=True)
class Subject:
    """One checkpoint to measure."""

    key: str
    """Its `checkpoint` in the tables. Those with the same weights, format and place are one."""
    source: Source
    place: Place
    of_base: Resolved
    """The study of its base, which has the problems and the settings."""
    cases: Sequence[Case]

    @property
    def is_exact(self) -> bool:
        """Whether the listed solutions are all the correct completions, of a model that has one set of weights."""
        return _lists_every_correct_completion(self.of_base) and not self.source.members


def _lists_every_correct_completion(resolved: Resolved) -> bool:
    return resolved.is_exact and isinstance(resolved.task, Enumerable) and resolved.task.verifies_every_step


def _jobs_in_a_worker(experiment: str, runner: Runner) -> Iterator[Job]:
    return _jobs(Experiment.model_validate_json(experiment), runner)


def _jobs(experiment: Experiment, runner: Runner) -> Iterator[Job]:
    trainings = _trainings(experiment, runner.folder)
    by_step = dict(_subjects(experiment, trainings))
    subjects = {subject.key: subject for subject in reversed(by_step.values())}
    first = next(iter(by_step.values()))
    resolved = first.of_base
    cases = first.cases
    runner.note(
        experiment={
            "unit": resolved.unit,
            "finite": resolved.is_exact,
            "exact": _lists_every_correct_completion(resolved),
            "sampling": resolved.sampling.model_dump(),
            "controls": _controls(experiment),
        },
        problems=resolved.problem_counts,
        problems_per_unit=resolved.unit_size,
    )
    rows = [{"arm": arm, "seed": seed, "step": step, "checkpoint": of.key} for (arm, seed, step), of in by_step.items()]
    listing = {"checkpoints": pd.DataFrame(rows), "budgets": _budgets(trainings)}
    yield Job("checkpoints", Work("checkpoints", {"rows": digest(rows)}), lambda _: listing, cases[:1])
    if resolved.enumerable:
        yield Job("solutions", Work("solutions", {}), lambda some: {"solutions": solution_table(some)}, cases)
    loaded = lru_cache(maxsize=2)(lambda source: load(source, resolved.devices, resolved.dtype))
    for key in dict.fromkeys(subject.key for subject in by_step.values()):
        yield from _subject_jobs(experiment, subjects[key], loaded)


def _subjects(
    experiment: Experiment, trainings: Mapping[tuple[str, int], tuple[Recipe, Path]]
) -> Iterator[tuple[tuple[str, int, int], Subject]]:
    """Each after its arm, seed and step."""
    from entrance_lens.training.train import base_of

    prepared: dict[str, tuple[Resolved, list[Case]]] = {}
    for (arm, seed), (recipe, out) in trainings.items():
        base = base_of(recipe, out)
        study = experiment.study(recipe, base, base)
        settings = study.model_dump_json()
        if settings not in prepared:
            resolved = resolve(study)
            prepared[settings] = resolved, resolved.cases()
        names = {0: base} | {step: str(out / name) for step, name in recipe.results.items()}
        for step, name in names.items():
            place: Place = "last" if step == max(names) else "between" if step else "base"
            source = find(name)
            key = hashlib.sha256(
                f"{source.weights_fingerprint} {recipe.format} {recipe.max_new_tokens} {place}".encode()
            )
            yield (arm, seed, step), Subject(key.hexdigest()[:16], source, place, *prepared[settings])


def _subject_jobs(experiment: Experiment, subject: Subject, loaded: Callable[[Source], Checkpoint]) -> Iterator[Job]:
    resolved = subject.of_base
    cases = subject.cases
    sampling = resolved.sampling
    fewer = experiment.samples_between if subject.is_exact and subject.place == "between" else None
    count = fewer or experiment.samples

    def job(name: str, measure: Callable[..., Tables], cases: Sequence[Case], **depends: Any) -> Job:
        work = Work(name, {"checkpoint": subject.key, "samples": experiment.samples, **depends})
        return Job(name, work, lambda some: measure(loaded(subject.source), some), cases, subject.key)

    yield job("measures", partial(_measures, subject, count), cases, drawn=count)
    if resolved.task.format.confidence and subject.place != "between":
        stated = experiment.samples_between or count
        yield job("confidence", partial(confidence, count=stated, sampling=sampling, seed=0), cases, drawn=stated)
    if subject.place != "last":
        return
    mapped = cases[: experiment.mapped]
    if subject.source.members and resolved.is_exact:
        counts = sorted({min(experiment.votes, default=experiment.samples), experiment.samples})
        yield job("members", partial(members, sampling=sampling, unit=resolved.unit, counts=counts), mapped, n=counts)
    elif not (subject.source.members or experiment.votes):
        base = resolved.sources[BASE]
        measure = resolved.unit if resolved.enumerable else PASS_AT_K

        def draw_map(model: Checkpoint, some: Sequence[Case]) -> Tables:
            return maps_of(loaded(base), model, some, [measure], experiment.samples, sampling, 0)[0]

        yield job("map", draw_map, mapped, base=base.fingerprint)


def _measures(subject: Subject, count: int, model: Checkpoint, cases: Sequence[Case]) -> Tables:
    """`samples`, without their token ids, and `measures`, with a row for each problem."""
    resolved = subject.of_base
    drawn = draw_samples(model, cases, count, resolved.sampling, seed=0)
    samples = drawn["samples"].drop(columns="ids")
    if subject.is_exact:
        table = scored_arms([Arm.named("", model)], cases, metrics.exact(resolved.study.samples), resolved.sampling)
        table = table.drop(columns=["kind", "window", "value", "unreached"]).set_index("problem")
        uncut = without_top_p(resolved.sampling)
        table["entrance_entropy"] = metrics.measure(model, cases, metrics.ENTRANCE_ENTROPY, uncut, [[]])[0]
    else:
        table = coverage.at_all_samples(samples, solution_table(cases) if resolved.enumerable else pd.DataFrame())
        table["entrance_entropy"] = label_entropies(samples, ["problem"], "entrance")["corrected"]
    table["token_entropy"] = expansion.token_entropy(drawn["entropy"].assign(checkpoint=""))[""]
    return {"samples": samples, "measures": table.reset_index()}


def _controls(experiment: Experiment) -> dict[str, str]:
    """Each arm is compared with the first one that starts from the same base."""
    firsts: dict[object, str] = {}
    return {
        name: firsts.setdefault((recipe.base, recipe.model, recipe.format, recipe.warmup), name)
        for name, recipe in experiment.arms.items()
    }


def _budgets(trainings: Mapping[tuple[str, int], tuple[Recipe, Path]]) -> pd.DataFrame:
    """From the logs: the completions that were sampled or shown, apart from those that made the base."""
    rows = []
    for (arm, seed), (recipe, out) in trainings.items():
        log = pd.read_csv(out / "metrics.csv")
        stages = log[log["stage"] != recipe.preparation].groupby([key for key in ("member", "stage") if key in log])
        rows.append({"arm": arm, "seed": seed, "completions": int(stages["completions"].max().sum())})
    return pd.DataFrame(rows)
