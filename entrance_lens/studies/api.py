"""A whole study as one call. Torch is imported only once the cheap checks have passed."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.analysis import store
from entrance_lens.analysis.store import Run
from entrance_lens.errors import InputError
from entrance_lens.pool import Resources, open_pool, require_ray
from entrance_lens.progress import say
from entrance_lens.studies.experiment import Experiment, parse_experiment
from entrance_lens.studies.study import Study, study_values
from entrance_lens.studies.upgrade import with_stored_defaults
from entrance_lens.training.recipe import Recipe

StrPath = str | os.PathLike[str]


def compare(base: Any, rl: Any, *, out: StrPath, tokenizer: Any = None, **settings: Any) -> Run:
    """Compare a base with one RL checkpoint, or a list of them. `settings` are the keys of a study file.

    A checkpoint is anything that `load_checkpoint` takes, and `tokenizer` serves loaded models that have none.
    The same call again resumes an interrupted run, or opens a finished one.
    """
    given = [base, *(rl if isinstance(rl, list | tuple) else [rl])]
    names = [os.fspath(m) if isinstance(m, str | os.PathLike) else f"<model {i}>" for i, m in enumerate(given)]
    study = Study.parse({"base": names[0], "rl": names[1:], "out": out, **settings}, "compare")
    return execute(study, loaded=dict(zip(names, given, strict=True)), tokenizer=tokenizer)


def run_study(path: StrPath, *, out: StrPath | None = None) -> Run:
    """Run a study file. `out` overrides the file's own."""
    return execute(study_from_file(Path(path), out))


def study_from_file(path: Path, out: StrPath | None, **changes: Any) -> Study | Experiment:
    """With no output folder given anywhere, it is `runs/` and the file's name. A file with `arms` trains them."""
    values = study_values(path) | {key: value for key, value in changes.items() if value is not None}
    values["out"] = os.fspath(out) if out else values.get("out") or str(Path("runs") / path.stem)
    return parse_experiment(values, path) if "arms" in values else Study.parse(values, path)


def train(recipe: Recipe, out: Path, resources: Resources) -> None:
    require_training()
    require_ray(resources)
    folders.check_folder(out, "recipe.json")
    from entrance_lens.models.devices import choose_device
    from entrance_lens.training.schedule import train_all

    with open_pool(resources, resources.choose_threads(), gpu=choose_device("auto").type == "cuda") as pool:
        train_all({out: recipe}, pool)


def require_training() -> None:
    if not find_spec("trl"):
        raise InputError("Training needs the training extra. In a clone, run: pip install '.[training]'")


def rebuild_report(folder: StrPath) -> Run:
    """Make a finished run's summary, figures and report again from its tables, and export those. No model is loaded."""
    from entrance_lens.figures.export import export
    from entrance_lens.figures.report import write_report

    run = store.open_run(folder)
    with folders.claim(run.folder, store.MANIFEST):
        write_report(run)
        export(run)
    return run


def report_seeds(runs: Sequence[StrPath], out: Path) -> dict[str, Any]:
    """Write seeds.json, figures and a report on runs of one study over several training seeds."""
    from entrance_lens.analysis.seeds import summarise_seeds
    from entrance_lens.figures.seeds import write_seeds_report

    summary = summarise_seeds(list(map(store.open_run, runs)))
    with folders.claim(out, "seeds.json"):
        store.write_json(out / "seeds.json", summary)
        write_seeds_report(summary, out)
    return summary


def describe(study: Study | Experiment) -> list[str]:
    """Make every check that needs no weights, and say what would be run and what it would take."""
    if study.out:
        folders.check_folder(study.folder, store.MANIFEST)
    if isinstance(study, Experiment):
        from entrance_lens.studies import experiment_run

        return experiment_run.describe(study)
    from entrance_lens.studies.forecast import forecast
    from entrance_lens.studies.resolve import resolve

    resolved = resolve(study)
    return [*resolved.describe(), forecast(resolved).describe()]


def execute(
    study: Study | Experiment, *, figures: bool = True, loaded: Mapping[str, Any] = {}, tokenizer: Any = None
) -> Run:
    folder = study.folder
    folders.check_folder(folder, store.MANIFEST)
    if (folder / store.MANIFEST).exists():
        store.read_manifest(folder)  # Another program's is refused before anything is written.
    if isinstance(study, Experiment):
        return _execute_experiment(study, folder)
    from entrance_lens.figures.report import write_report
    from entrance_lens.studies.jobs import study_jobs
    from entrance_lens.studies.resolve import resolve
    from entrance_lens.studies.runner import Runner

    resolved = resolve(with_stored_defaults(study), loaded, tokenizer)
    with folders.claim(folder, store.MANIFEST):
        runner = Runner(resolved, folder, study_jobs)
        say("\n".join(resolved.describe()))
        if "tables" not in runner.manifest:
            runner.run()
        run = runner.results()
        store.finish(run)
        if figures:
            write_report(run)
    return run


def _execute_experiment(experiment: Experiment, folder: Path) -> Run:
    require_training()
    from entrance_lens.figures.report import write_report
    from entrance_lens.studies import experiment_run

    say("\n".join(experiment_run.describe(experiment)))
    with folders.claim(folder, store.MANIFEST):
        store.finish(run := experiment_run.run_experiment(experiment, folder))
        write_report(run)
    return run
