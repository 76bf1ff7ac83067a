"""A whole study as one call. Torch is imported only once the cheap checks have passed."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from entrance_lens import folders
from entrance_lens.analysis.coverage import COVERAGE, CUT_OFF, LENGTH, PASS_AT_1, PASS_AT_K
from entrance_lens.errors import InputError
from entrance_lens.fingerprints import fingerprints_held
from entrance_lens.pool import Resources, on_threads, open_pool, require_ray
from entrance_lens.progress import say
from entrance_lens.runs import store, work
from entrance_lens.runs.manifest import BASE, RL, digest
from entrance_lens.runs.store import Run
from entrance_lens.runs.work import drafting
from entrance_lens.studies.study import Experiment, Study, parse_experiment, study_values
from entrance_lens.tasks.countdown.puzzles import Puzzle
from entrance_lens.tasks.format import load_format
from entrance_lens.tasks.task import UNITS
from entrance_lens.training.recipe import Recipe, Sharpening

if TYPE_CHECKING:
    from entrance_lens.probes.layer_map.map import Map
    from entrance_lens.studies.forecast import Forecast
    from entrance_lens.studies.resolve import Resolved

StrPath = str | os.PathLike[str]
_EXACT = (COVERAGE, PASS_AT_1)
_SAMPLED = (*_EXACT, *UNITS, PASS_AT_K, LENGTH, CUT_OFF)
SEVERAL_RUNS = "runs.json"
"""Marks a folder that holds several runs from one base."""
BASE_WORK = ".base-work"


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
    study, loaded = _study_of(base, rl, {"out": out, **settings}, "compare")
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
    return reckon(resolve(*_study_of(base, rl, settings, "forecast"), tokenizer, pools=True))


def _study_of(base: Any, rl: Any, settings: Mapping[str, Any], caller: str) -> tuple[Study, dict[str, Any]]:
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
    from entrance_lens.studies.across_runs import summarise_seeds, write_seeds_report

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
    from entrance_lens.studies.across_runs import summarise_diff

    summary = summarise_diff(*(run if isinstance(run, Run) else store.open_run(run) for run in (first, second)))
    if out is not None:
        from entrance_lens.studies.across_runs import write_diff_report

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
    from entrance_lens.studies.across_runs import BaseWork
    from entrance_lens.studies.comparison import _check_given_samples, run_comparison

    folder = resolved.study.folder
    codec = resolved.codec
    reading = [sorted(codec.end_ids), codec.tokenizer.get_added_vocab(), resolved.length.room]
    base_work = BaseWork(root, manifest, reading)
    if base_work.shelf.exists():
        if not (folder / store.MANIFEST).exists():  # Parts with no manifest would be taken for a stranger's files.
            _check_given_samples(resolved, manifest["memory"])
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

    study, loaded = _study_of(base, rl, settings, "attribute")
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


def compare_runs(
    base: Any,
    runs: Mapping[str, Any] | Sequence[Any],
    *,
    out: StrPath | None = None,
    tokenizer: Any = None,
    figures: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Set several RL runs beside the base that they share, which is sampled once.

    Each gets the comparison that `compare` would give it. An interval is over problems, and says nothing of another
    training seed. A sample that is cut off counts as wrong, so read `cut_off` too.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        runs: Each run's checkpoint by a name of your choice, or a list of checkpoints.
        out: A folder to keep, with a run under each name for `open_run` and `diff_runs`. The same call resumes it,
            and with a further name samples that checkpoint alone.
        tokenizer: For loaded models that have none.
        figures: Whether the reports in `out` have figures.
        settings: Those of `compare`. By default no probe runs, and `samples_from` goes by `base` and the runs' names.

    Returns:
        The `estimate`, `low`, `high` and `n` by `outcome` and by what it is `of`: the base, each run, and each
        difference, paired by problem. The outcomes are `pass_at_1`, `pass_at_k` for k = `samples`, `length`, `cut_off`
        and sampled `coverage`. That is `solutions_found` where a task names solutions and cannot list them, and the
        first calculation's `entropy` where it does neither.

    Example:
        table = compare_runs("organism:base", {"early": "organism:rl-50", "late": "organism:rl"}, problems=24)
        table.loc["coverage"]
    """
    from entrance_lens.studies.across_runs import table_of_runs
    from entrance_lens.studies.resolve import resolve

    checkpoints = _by_name(runs)
    files = settings.pop("samples_from", None) or {}
    if not isinstance(files, Mapping) or not files.keys() <= {BASE, *checkpoints}:
        raise InputError(f"Give `samples_from` as a dict of files, under any of: {', '.join([BASE, *checkpoints])}.")
    studies = {}
    for name, checkpoint in checkpoints.items():
        by_label = {label: files[key] for label, key in ((BASE, BASE), (RL, name)) if key in files}
        given = {"probes": "samples", **settings, "samples_from": by_label or None}
        studies[name] = _study_of(base, checkpoint, given, "compare_runs")
    _require_one_study({name: resolve(*study, tokenizer, pools=True) for name, study in studies.items()})

    finished = {}
    with _folder_of_runs(out) as root:
        for name, (study, loaded) in studies.items():
            in_its_folder = study.model_copy(update={"out": str(root / _folder_name(name))})
            finished[name] = execute(
                in_its_folder, figures=figures, loaded=loaded, tokenizer=tokenizer, base_work=root / BASE_WORK
            )
        return table_of_runs(finished)


def _by_name(runs: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    if not isinstance(runs, Mapping | list | tuple) or not runs:
        raise InputError('Give the runs by name, as in {"grpo": "runs/grpo/rl", "dapo": "runs/dapo/rl"}, or as a list.')
    if isinstance(runs, Mapping):
        names = list(map(str, runs))
        checkpoints = list(runs.values())
    else:
        checkpoints = list(runs)
        names = [
            os.fspath(one) if isinstance(one, str | os.PathLike) else f"run {number}"
            for number, one in enumerate(runs, 1)
        ]
    taken = {"", BASE, SEVERAL_RUNS}
    for name, checkpoint in zip(names, checkpoints, strict=True):
        folder = _folder_name(name).casefold()
        if folder in taken:
            raise InputError(f"A run's name is also its folder, and {name!r} is taken. Give each a name of its own.")
        if checkpoint is None or (isinstance(checkpoint, list | tuple) and not checkpoint):
            raise InputError(f"The run {name!r} has no checkpoint. Give it one, or leave it out.")
        taken.add(folder)
    return dict(zip(names, checkpoints, strict=True))


def _folder_name(name: str) -> str:
    """
    >>> _folder_name("org/model@step 50"), _folder_name("../lr=1e-6")
    ('org-model-step-50', 'lr=1e-6')
    """
    return re.sub(r"[^\w.=+-]+", "-", name).strip("-.")


def _require_one_study(by_name: Mapping[str, "Resolved"]) -> None:
    """A checkpoint brings a default task and format, and runs are comparable only under the same."""
    (first_name, first), *others = by_name.items()
    for name, other in others:
        if other.choice.name != first.choice.name:
            raise InputError(f"'{first_name}' and '{name}' were trained on different tasks. Choose one with task=.")
        first_format, other_format = (one.task.format.model_dump(exclude={"name"}) for one in (first, other))
        difference = folders.first_difference(first_format, other_format)
        if difference:
            raise InputError(
                f"'{first_name}' and '{name}' get different formats ({difference}). Choose one for all with format=."
            )


@contextmanager
def _folder_of_runs(out: StrPath | None) -> Iterator[Path]:
    """`out`, claimed, or else a folder that goes afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(out or scratch).expanduser()
        with folders.claim(root, SEVERAL_RUNS):
            store.write_json(root / SEVERAL_RUNS, {"format_version": store.FORMAT_VERSION})
            yield root


def compare_prompts(
    base: Any,
    rl: Any,
    *,
    base_format: StrPath | Mapping[str, Any],
    out: StrPath | None = None,
    tokenizer: Any = None,
    figures: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """The baseline of each checkpoint under its own prompt: how much of a gap is the base's being asked in RL's way?

    A comparison gives both checkpoints RL's prompt. This makes that one, and then samples the base under its own, with
    its own tokenizer. The problems, temperature, top-p and random numbers stay. Each format keeps its length limit
    and stop texts, and a sample that is cut off counts as wrong. Coverage is of the solutions that both can write.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same.
        base_format: The base's: a built-in name, a TOML file, or a dict of such a file's keys, as in
            `{"extends": "math", "chat": False}`. It also replaces any `prompt` column of the problems.
        out: A folder to keep, with the comparison in `pair` and a run for each of the base's formats. The same call
            resumes it, and with another `base_format` samples the base alone.
        tokenizer: For loaded models that have none.
        figures: Whether the reports in `out` have figures.
        settings: Those of `compare`, in which `format` is RL's. By default no probe runs.

    Returns:
        The table of `compare_runs`, of `base_own` (the base under `base_format`), `base` (under RL's prompt), `rl`,
        and their differences, paired by problem.

    Example:
        own = {"extends": "ramble", "prompt": "Be creative.\\nMake {target} from {numbers}."}
        table = compare_prompts("organism:think-base", "organism:think-rl", base_format=own, problems=24, samples=8)
        table.xs("base_own minus rl", level="of")
    """
    from entrance_lens.studies.across_runs import table_of_prompts
    from entrance_lens.studies.resolve import resolve

    if not isinstance(base_format, str | os.PathLike | Mapping):
        raise InputError(
            'Give `base_format` as a name, a TOML file, or a dict, as in {"extends": "math", "chat": False}.'
        )
    study, loaded = _study_of(base, rl, {"probes": "samples", **settings}, "compare_prompts")
    if not study.rl:
        raise InputError("There is no RL checkpoint. To probe the base alone, use compare(base, format=..., out=...).")
    pair = resolve(study, loaded, tokenizer, pools=True)
    with _folder_of_runs(out) as root:
        own_study = _under_its_own_format(pair, base_format, root / "inputs")
        own = resolve(own_study, loaded, tokenizer, pools=True)
        _require_comparable(pair, own)
        own_folder = f"base-{_folder_name(own.task.format.name)}-{digest(own.task.format.model_dump(mode='json'))}"
        pair_run, own_run = (
            execute(
                one.model_copy(update={"out": str(root / name)}), figures=figures, loaded=loaded, tokenizer=tokenizer
            )
            for one, name in ((study, "pair"), (own_study, own_folder))
        )
        return table_of_prompts(pair_run, own_run)


def _under_its_own_format(pair: "Resolved", format: StrPath | Mapping[str, Any], inputs: Path) -> Study:
    """The base alone, with all that the pair's format decides about problems and sampling made explicit.

    What has no file is written to `inputs`, so that workers and the report's command can name it.
    """
    changes = {
        **pair.study.model_dump(include={"samples", "min_solutions"}),
        **pair.sampling.model_dump(exclude={"max_new_tokens"}),
        **dict.fromkeys(("steps", "control", "samples_from", "groups")),
        "rl": (),
        "task": pair.study.task,
        "problems": pair.study.problems,
        "format": _format_file(format, inputs) if isinstance(format, Mapping) else os.fspath(format),
        "columns": {**pair.study.columns, "prompt": "a column that no file has"},
        "dtype": pair.dtype_name,
        "probes": ("samples",),
        "claims": (),
        "attribute": "auto",
        "save_residuals": False,
    }
    puzzles = [problem for problem in pair.problems if isinstance(problem, Puzzle)]
    if puzzles:  # Each format would draw others, from ranges of its own.
        rows = [json.dumps({"numbers": puzzle.numbers, "target": puzzle.target}) for puzzle in puzzles]
        changes |= {"problems": _written(inputs, ".jsonl", rows), "columns": {}, "exclude": None, "min_solutions": None}
    return pair.given.model_copy(update=changes)


def _format_file(keys: Mapping[str, Any], folder: Path) -> str:
    values = {"name": "own", **keys}
    if str(values.get("extends")).endswith(".toml"):
        values["extends"] = str(Path(values["extends"]).expanduser().resolve())
    path = _written(folder, ".toml", [f"{_as_toml(key)} = {_as_toml(value)}" for key, value in values.items()])
    try:
        load_format(path)
    except InputError as error:
        raise InputError(str(error).replace(path, "base_format")) from None
    return path


def _written(folder: Path, suffix: str, lines: Sequence[str]) -> str:
    """The path of a file with these lines. It is named by them, so no earlier run's file changes."""
    path = folder / f"{digest(lines)}{suffix}"
    folders.write_text(path, "".join(f"{line}\n" for line in lines))
    return str(path.resolve())


def _as_toml(value: Any) -> str:
    """
    >>> print(_as_toml({"stop": ["\\n"], "chat": False}))
    {"stop" = ["\\n"], "chat" = false}
    """
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    if not isinstance(value, str | int | float):
        raise InputError(f"A format cannot hold {value!r}. Give text, numbers, True, False, lists and dicts.")
    return json.dumps(value, ensure_ascii=False)


def _require_comparable(pair: "Resolved", own: "Resolved") -> None:
    """Before anything is sampled."""
    if any(problem.prompt is not None for problem in own.problems):
        raise InputError("The task gives each problem a `prompt`, which no format changes. Give the question alone.")
    if own.sampling.top_k != pair.sampling.top_k:
        raise InputError("Only the base's format has a top_k. Take it out, or give both one with top_k=.")
    if (own.unit, own.enumerable) != (pair.unit, pair.enumerable):
        raise InputError("Only one of the formats lists the task's solutions. Give both the same `style`.")
    if pair.unit == "family" and own.task.format.opening != pair.task.format.opening:
        raise InputError("The formats open a solution in different ways, so their families differ. Drop unit='family'.")
    if not {problem.key for problem in own.problems} & {problem.key for problem in pair.problems}:
        raise InputError("The two formats leave no problem in common. Give problems that both can solve.")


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
