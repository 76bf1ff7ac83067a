"""A whole study as one call. Torch is imported only once the cheap checks have passed."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from entrance_lens import folders
from entrance_lens.analysis.coverage import COVERAGE, CUT_OFF, LENGTH, PASS_AT_1, PASS_AT_K
from entrance_lens.errors import InputError
from entrance_lens.fingerprints import fingerprints_held
from entrance_lens.pool import Resources, on_threads, open_pool, require_ray
from entrance_lens.progress import say
from entrance_lens.runs import store, work
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import drafting
from entrance_lens.studies.study import Experiment, Study, parse_experiment, study_values
from entrance_lens.tasks.task import UNITS
from entrance_lens.training.recipe import Recipe, Sharpening

if TYPE_CHECKING:
    from entrance_lens.probes.layer_map.map import Map
    from entrance_lens.studies.forecast import Forecast
    from entrance_lens.studies.resolve import Resolved

StrPath = str | os.PathLike[str]
_EXACT = (COVERAGE, PASS_AT_1)
_SAMPLED = (*_EXACT, *UNITS, PASS_AT_K, LENGTH, CUT_OFF)


def compare(
    base: Any,
    rl: Any = (),
    *,
    out: StrPath,
    tokenizer: Any = None,
    task: Any = None,
    problems: Any = None,
    samples: int | None = None,
    format: StrPath | None = None,
    probes: Any = None,
    claims: Any = None,
    attribute: Any = None,
    figures: bool = True,
    **settings: Any,
) -> Run:
    """Compare a base with an RL checkpoint, and write the tables and a report into `out`.

    The same call again resumes an interrupted run, or opens a finished one. With more problems, samples, probes or
    checkpoints, it does only what is new.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same, or a list of them in training order. Without any, the base is probed alone.
        out: The run's folder.
        tokenizer: For loaded models that have none.
        task: `countdown`, `math`, `text`, `paths`, or your own, as an object or `FILE.py:NAME`.
        problems: How many to generate, or a file or hub data set of them.
        samples: Completions of each problem, from each checkpoint.
        format: How a problem is put to the model: a built-in name or a TOML file.
        probes: Built-in names, `default`, `all`, and your own `Probe` values.
        claims: Your own `Claim` values, which are judged beside the built-in ones.
        attribute: `auto`, `coverage`, `entropy`, or your own `Metric`.
        figures: With False, the report has none, and is written much sooner.
        settings: Any other key of a study file, such as `temperature`, `seed` or `device`. See docs/usage.md.

    Returns:
        The finished `Run`, with its `claims`, `measures`, tables and report.

    Example:
        run = compare("organism:base", "organism:rl", out="runs/first", problems=24, probes="access,attribution")
        print(run.claims)
    """
    named = {"task": task, "problems": problems, "samples": samples, "format": format}
    named |= {"probes": probes, "claims": claims, "attribute": attribute}
    settings |= {key: value for key, value in named.items() if value is not None}
    study, loaded = study_of(base, rl, {"out": out, **settings}, "compare")
    return execute(study, figures=figures, loaded=loaded, tokenizer=tokenizer)


def forecast(base: Any, rl: Any = (), *, tokenizer: Any = None, **settings: Any) -> "Forecast":
    """What `compare` would take in a new folder with these arguments.

    It runs the study on a few of its problems, keeps nothing, and scales the time. A model of over a billion
    parameters is not tried on a CPU, and then only the memory is planned.
    The result has `tokens` (those sampled), `seconds`, `by_probe` and `peak_bytes`, and prints as one line.

    Args:
        base: As for `compare`.
        rl: Likewise.
        tokenizer: For a loaded model that was saved without one.
        settings: Any other argument of `compare`.

    Example:
        print(forecast("organism:base", "organism:rl", problems=200, probes="all"))
    """
    from entrance_lens.studies.forecast import forecast as reckon
    from entrance_lens.studies.resolve import resolve

    settings.pop("figures", None)
    return reckon(resolve(*study_of(base, rl, settings, "forecast"), tokenizer, pools=True))


def study_of(base: Any, rl: Any, settings: Mapping[str, Any], caller: str) -> tuple[Study, dict[str, Any]]:
    """The study, and the checkpoint behind each of its names."""
    given = [base, *(rl if isinstance(rl, list | tuple) else [rl])]
    names = [os.fspath(m) if isinstance(m, str | os.PathLike) else f"<model {i}>" for i, m in enumerate(given)]
    return Study.parse({"base": names[0], "rl": names[1:], **settings}, caller), dict(zip(names, given, strict=True))


def run_study(path: StrPath, *, out: StrPath | None = None, figures: bool = True) -> Run:
    """Run a study file, as `entrance-lens run` does.

    Args:
        path: A TOML file.
        out: The run's folder, in place of the file's own.
        figures: With False, the report has none, and is written much sooner.

    Returns:
        The finished `Run`.

    Example:
        run_study("studies/real-pair.toml", out="runs/real-pair").claims
    """
    return execute(study_from_file(Path(path), out), figures=figures)


def study_from_file(path: Path, out: StrPath | None, **changes: Any) -> Study | Experiment:
    """With no output folder given anywhere, it is `runs/` and the file's name. A file with `arms` trains them."""
    values = study_values(path) | {key: value for key, value in changes.items() if value is not None}
    values["out"] = os.fspath(out) if out else values.get("out") or str(Path("runs") / path.stem)
    return parse_experiment(values, path) if "arms" in values else Study.parse(values, path)


def train(recipe: Recipe, out: Path, resources: Resources) -> None:
    require_training()
    require_ray(resources)
    folders.check_folder(out, "recipe.json")
    from entrance_lens.models.checkpoint import choose_device
    from entrance_lens.training.schedule import train_all

    with open_pool(resources, resources.choose_threads(), gpu=choose_device("auto").type == "cuda") as pool:
        train_all({out: recipe}, pool)


def train_control(given: Mapping[str, Any], out: Path, resources: Resources) -> str:
    """`train sharpen`. Returns a sentence on how closely the result matches RL."""
    settings = Sharpening.parse(given, "train sharpen")
    if resources.uses_ray:
        raise InputError("A control trains in one process. Drop --workers and --ray-address.")
    from entrance_lens.training.sharpen import sharpen, summary_of

    with on_threads(resources.choose_threads()):
        return summary_of(sharpen(settings, out.expanduser()))


def require_training() -> None:
    if not find_spec("trl"):
        raise InputError("Training needs the training extra. In a clone, run: pip install '.[training]'")


def rebuild_report(folder: StrPath) -> Run:
    """Make a finished run's summary, figures and report again from its tables, and export those. No model is loaded."""
    from entrance_lens.report.export import export
    from entrance_lens.report.writing import write_report

    run = store.open_run(folder)
    with folders.claim(run.folder, store.MANIFEST), drafting(run) as draft:
        write_report(draft)
        export(draft)
    return run


def report_seeds(runs: Sequence[StrPath], out: Path) -> dict[str, Any]:
    """Write seeds.json, figures and a report on runs of one study over several training seeds."""
    from entrance_lens.studies.training_seeds import summarise_seeds, write_seeds_report

    summary = summarise_seeds(list(map(store.open_run, runs)))
    with folders.claim(out, "seeds.json"):
        store.write_json(out / "seeds.json", summary)
        write_seeds_report(summary, out)
    return summary


def diff_runs(first: StrPath | Run, second: StrPath | Run, *, out: StrPath | None = None) -> dict[str, Any]:
    """The second finished run minus the first, paired by problem. With `out`, diff.json and a report are written.

    `measures`, `contrasts` and `layers` each map a label to its estimates in `first` and `second`, and `difference`.

    Args:
        first: A run, or its folder.
        second: Another, on the same problems.
        out: A folder for the report.

    Example:
        diff_runs("runs/grpo", "runs/dapo")["measures"]["pass at 1, rl"]["difference"]
    """
    from entrance_lens.studies.run_diff import summarise_diff

    summary = summarise_diff(*(run if isinstance(run, Run) else store.open_run(run) for run in (first, second)))
    if out is not None:
        from entrance_lens.studies.run_diff import write_diff_report

        with folders.claim(folder := Path(out).expanduser(), "diff.json"):
            store.write_json(folder / "diff.json", summary)
            write_diff_report(summary, folder)
    return summary


def describe(study: Study | Experiment) -> Iterator[str]:
    """Check the inputs, and say what would be run and what it would take. What needs no weights comes first."""
    if study.out:
        folders.check_folder(study.folder, store.MANIFEST)
    if isinstance(study, Experiment):
        from entrance_lens.studies import experiment_jobs

        yield from experiment_jobs.describe(study)
        return
    from entrance_lens.studies import forecast as foresee
    from entrance_lens.studies.growth import control_study
    from entrance_lens.studies.resolve import resolve

    resolved = resolve(study, pools=True)
    yield from resolved.describe()
    yield from foresee.plan_memory(resolved).lines()
    foreseen = foresee.forecast(resolved)
    yield from foreseen.details()
    yield str(foreseen)
    if study.control:
        yield f"the control's {foresee.forecast(resolve(control_study(resolved), pools=True))}"


def write_prompts(study: Study | Experiment, folder: Path) -> list[Path]:
    if isinstance(study, Experiment):
        raise InputError("This study trains its checkpoints, so no server can sample them. Drop --write-prompts.")
    from entrance_lens.studies.resolve import resolve
    from entrance_lens.studies.server_requests import write_requests

    return write_requests(resolve(study.model_copy(update={"samples_from": None}), pools=True), folder.expanduser())


def execute(
    study: Study | Experiment,
    *,
    figures: bool = True,
    loaded: Mapping[str, Any] = {},
    tokenizer: Any = None,
    base_work: Path | None = None,
) -> Run:
    """`base_work` is a folder in which comparisons with one base share what they measure on it."""
    folder = study.folder
    folders.check_folder(folder, store.MANIFEST)
    if (folder / store.MANIFEST).exists():
        store.read_manifest(folder)  # Another program's is refused before anything is written.
    if isinstance(study, Experiment):
        return _execute_experiment(study, folder, figures=figures)
    with fingerprints_held():
        return _execute_study(study, loaded, tokenizer, figures=figures, base_work=base_work)


def _execute_study(
    study: Study, loaded: Mapping[str, Any], tokenizer: Any, *, figures: bool, base_work: Path | None = None
) -> Run:
    from entrance_lens.report.telling import make_additions, store_additions
    from entrance_lens.report.writing import write_report
    from entrance_lens.studies.comparison import run_comparison
    from entrance_lens.studies.growth import check_control, control_study, manifest_for, resolve_for_folder

    folder = study.folder
    resolved = resolve_for_folder(study, loaded, tokenizer)
    with folders.claim(folder, store.MANIFEST):
        manifest = manifest_for(resolved, folder)
        if study.control and "tables" not in manifest:
            check_control(resolved, loaded, tokenizer)
        say("\n".join(resolved.describe()))
        if "tables" in manifest:
            work.tidy(folder)
            results = Run(folder, manifest)
        elif base_work:
            results = _run_sharing_the_base(resolved, manifest, base_work)
        else:
            results = run_comparison(resolved, folder, manifest)
        additions = make_additions(results, resolved.users_probes, resolved.claims)
        if isinstance(results, work.SoFar) and not results.report.exists():
            results = results.finish()  # There is no report to lose, and the tables need not wait for one.
        if study.control:
            _execute_study(control_study(resolved, results), loaded, tokenizer, figures=figures)
            results.manifest["control"] = study.control
        with drafting(results) as draft:
            store_additions(draft, additions)
            write_report(draft, figures=figures)
    return store.open_run(folder)


def _run_sharing_the_base(resolved: "Resolved", manifest: dict[str, Any], root: Path) -> work.SoFar:
    from entrance_lens.studies.base_work import BaseWork
    from entrance_lens.studies.comparison import check_given_samples, run_comparison

    folder = resolved.study.folder
    codec = resolved.codec
    reading = [sorted(codec.end_ids), codec.tokenizer.get_added_vocab(), resolved.length.room]
    base_work = BaseWork(root, manifest, reading)
    if base_work.shelf.exists():
        if not (folder / store.MANIFEST).exists():  # Parts with no manifest would be taken for a stranger's files.
            check_given_samples(resolved, manifest["memory"])
            store.write_json(folder / store.MANIFEST, manifest)
        base_work.lend(folder)
    try:
        return run_comparison(resolved, folder, manifest)
    finally:
        base_work.keep(folder)


def _execute_experiment(experiment: Experiment, folder: Path, *, figures: bool) -> Run:
    require_training()
    from entrance_lens.report.writing import write_report
    from entrance_lens.studies import experiment_jobs

    say("\n".join(experiment_jobs.describe(experiment)))
    with folders.claim(folder, store.MANIFEST):
        results = experiment_jobs.run_experiment(experiment, folder)
        if isinstance(results, work.SoFar) and not results.report.exists():
            results = results.finish()
        with drafting(results) as draft:
            write_report(draft, figures=figures)
    return store.open_run(folder)


def attribute(
    base: Any,
    rl: Any,
    *,
    outcome: str | Callable[[Any, str], float] | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> "Map":
    """Divide an outcome's gap, base minus RL, among every site and every kind of position.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same.
        outcome: `coverage` or `pass_at_1`. In free text also `pass_at_k`, `length`, `cut_off`, a unit of coverage, or a
            function `(problem, completion_text) -> float`, which need not be differentiable. By default coverage, or
            pass@k where solutions cannot be listed.
        tokenizer: For loaded models that have none.
        settings: Those of `compare`. With `out`, the run is kept there, and `Run.map` gives its other outcomes.

    Returns:
        A `Map`, whose cells sum to the gap.

    Example:
        found = attribute("organism:think-base", "organism:think-rl", outcome="length", problems=24, samples=8)
        found.by("block"), found.plot()
    """
    from entrance_lens.studies.resolve import resolve

    study, loaded = study_of(base, rl, settings, "attribute")
    resolved = resolve(study, loaded, tokenizer, pools=True)
    is_exact = resolved.is_exact
    if outcome not in (None, *(_EXACT if is_exact else _SAMPLED)) and (is_exact or not callable(outcome)):
        known = f"In a finite format they are {' and '.join(_EXACT)}" if is_exact else f"They are {', '.join(_SAMPLED)}"
        raise InputError(f"There is no outcome {outcome!r}. {known}, and in free text any function of a sample.")
    drawing = {"probes": ("attribution",), "attribute": COVERAGE} if is_exact else {"probes": ("map",)}
    study_is_kept = bool(study.out)
    with tempfile.TemporaryDirectory() as scratch:
        study = study.model_copy(update=drawing | {"out": study.out or scratch})
        run = execute(study, figures=False, loaded=loaded, tokenizer=tokenizer)
        if not study_is_kept:
            for name in run.tables:  # The folder is about to go.
                run.table(name)
        return replace(run.map(outcome or (COVERAGE if resolved.has_coverage else PASS_AT_K)), base=base)


def demo_study(quick: bool, out: Path | None) -> Study:
    if quick:
        return Study(
            base="organism:base",
            rl=("organism:rl",),
            problems=24,
            samples=32,
            probes=("likelihood", "attribution", "blends", "examples"),
            out=str(out or "runs/demo-quick"),
        )
    trajectory = ("organism:rl-50", "organism:rl-150", "organism:rl")
    return Study(base="organism:base", rl=trajectory, problems=64, out=str(out or "runs/demo"))
