"""The commands. Each imports what it needs when it runs, so that `--help` and `solve` stay quick."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from entrance_lens.errors import InputError

if TYPE_CHECKING:
    from entrance_lens.studies.study import Experiment, Study

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_FORMATS_OWN = "[default: the format's]"
Base = Annotated[str, Argument(help="The reference: a hub id, a folder or organism:base.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check the inputs and forecast tokens, time and memory.")]
WritePrompts = Annotated[
    Path | None, Option(metavar="DIR", help="Only write the prompts, as an OpenAI batch file for each checkpoint.")
]
SamplesFrom = Annotated[
    str | None, Option(metavar="base=FILE,rl=FILE", help="Take these checkpoints' samples from files.")
]
NoFigures = Annotated[bool, Option("--no-figures", help="Write the report without figures, which is quicker.")]
Samples = Annotated[int | None, Option(help="Completions a problem. [default: 64, or the format's]")]
Format = Annotated[str | None, Option(metavar="NAME|FILE", help="think, math, another built-in one, or a file.")]
Task = Annotated[str | None, Option(help="countdown, sums, math, text, paths, reasoning-gym:NAME or FILE.py:NAME.")]
Entrance = Annotated[str | None, Option(metavar="PATTERN", help="A regular expression that finds the entrance.")]
Limit = Annotated[int | None, Option(metavar="N", help="Study only the first N problems of a file.")]
Exclude = Annotated[str | None, Option(metavar="FILE", help="Problems to leave out, such as the training set.")]
Columns = Annotated[str | None, Option(metavar="FIELD=NAME,...", help="The file's own column names.")]
MinSolutions = Annotated[
    int | None,
    Option(metavar="N", help="Only problems with N or more distinct solutions. [default: 1, or the format's]"),
]
Groups = Annotated[str | None, Option(metavar="A-B,C-D", help="Groups of blocks, thirds, or blocks for each one.")]
Traces = Annotated[int | None, Option(help="Samples a problem to teacher-force in free reasoning. [default: 16]")]
Temperature = Annotated[float | None, Option(help=_FORMATS_OWN)]
TopP = Annotated[float | None, Option(help=_FORMATS_OWN)]
TopK = Annotated[int | None, Option(help="Draw only from the K likeliest tokens. [default: all]")]
Answer = Annotated[
    str | None, Option(metavar="last|first", help="Which of several answers counts. [default: the last before a stop]")
]
MaxNewTokens = Annotated[int | None, Option(help="A budget. [default: the format's, or as many as bring answers]")]
Unit = Annotated[str | None, Option(help="Count distinct solutions, family (ways to begin) or canonical (spellings).")]
Margin = Annotated[float | None, Option(help="How much pass@1 a repair may cost. [default: 0.02]")]
Seed = Annotated[int | None, Option(help="For problems and samples. [default: 0]")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1, ... [default: auto]")]
DeviceMap = Annotated[str | None, Option(metavar="auto|A,B", help="Spread the blocks over all GPUs, or these.")]
Memory = Annotated[float | None, Option(metavar="GB", help="Working memory. [default: 1, or most of a GPU]")]
Workers = Annotated[int | None, Option(metavar="N", help="Spread the work over N Ray actors.")]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="A running Ray cluster, or auto.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. [default: all, or 1 a worker]")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16. [default: auto]")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"entrance-lens {metadata.version('entrance-lens')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find which layers and token positions lost solution coverage between two checkpoints."""


@app.command()
def demo(quick: Annotated[bool, Option("--quick", help="Fewer problems and probes.")] = False, out: Out = None) -> None:
    """Study the built-in tiny model before and after GRPO. Needs no network."""
    from entrance_lens.studies.api import demo_study

    _execute(demo_study(quick, out), dry_run=False)


@app.command()
def compare(
    base: Base,
    rl: Annotated[
        list[str] | None, Argument(help="RL checkpoints in training order, or a run's folder. None probes BASE alone.")
    ] = None,
    out: Out = None,
    problems: Annotated[
        str | None, Option(metavar="N|FILE", help="How many, a file or a data set. [default: 100]")
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="0,A,B", help="Each checkpoint's training step. [default: from their names]")
    ] = None,
    limit: Limit = None,
    exclude: Exclude = None,
    columns: Columns = None,
    min_solutions: MinSolutions = None,
    samples: Samples = None,
    samples_from: SamplesFrom = None,
    traces: Traces = None,
    format: Format = None,
    task: Task = None,
    entrance: Entrance = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    answer: Answer = None,
    max_new_tokens: MaxNewTokens = None,
    probes: Annotated[str | None, Option(metavar="A,B", help="Names, default, all, or FILE.py:NAME.")] = None,
    claims: Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own claims, to judge as well.")] = None,
    unit: Unit = None,
    attribute: Annotated[str | None, Option(help="auto, coverage, entropy or FILE.py:NAME. [default: auto]")] = None,
    control: Annotated[
        str | None, Option(metavar="DIR", help="A checkpoint from `train sharpen`, to map beside RL.")
    ] = None,
    groups: Groups = None,
    alpha: Annotated[float | None, Option(help="Strength of the weight blends. [default: 0.5]")] = None,
    margin: Margin = None,
    save_residuals: Annotated[bool, Option("--save-residuals", help="Save residual streams as safetensors.")] = False,
    seed: Seed = None,
    device: Device = None,
    dtype: Dtype = None,
    device_map: DeviceMap = None,
    memory: Memory = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    threads: Threads = None,
    dry_run: DryRun = False,
    write_prompts: WritePrompts = None,
    no_figures: NoFigures = False,
) -> None:
    """Compare checkpoints and write a report. Run it again to resume, or with more to grow the run."""
    _execute(_study("compare", locals() | {"rl": rl or []}), dry_run, write_prompts, figures=not no_figures)


@app.command()
def run(
    study: Annotated[Path, Argument(help="A TOML study file.")],
    out: Out = None,
    memory: Memory = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    threads: Threads = None,
    dry_run: DryRun = False,
    write_prompts: WritePrompts = None,
    samples_from: SamplesFrom = None,
    no_figures: NoFigures = False,
) -> None:
    """Run a study file. Run it again to resume."""
    from entrance_lens.studies.api import study_from_file

    where = {"memory": memory, "workers": workers, "ray_address": ray_address, "threads": threads}
    _execute(
        study_from_file(study, out, samples_from=samples_from, **where), dry_run, write_prompts, figures=not no_figures
    )


@app.command()
def check(
    base: Base,
    rl: Annotated[str, Argument(help="The RL checkpoint, or a training run's folder for its last one.")],
    device: Device = None,
    dtype: Dtype = None,
    device_map: DeviceMap = None,
    memory: Memory = None,
    threads: Threads = None,
) -> None:
    """Say what differs between two checkpoints, and test the engine on them. Exits 1 if a test fails."""
    study = _study("check", locals())
    from entrance_lens.cli.printing import print_check
    from entrance_lens.studies.check import check_checkpoints

    print_check(found := check_checkpoints(study))
    raise typer.Exit(0 if all(proof.holds for proof in found.proofs) else 1)


@app.command()
def score(
    files: Annotated[list[str], Argument(help="Files, folders or patterns of completions; - for standard input.")],
    task: Task = None,
    entrance: Entrance = None,
    format: Annotated[
        str | None, Option(metavar="NAME|FILE", help="[default: free text that ends in an answer]")
    ] = None,
    problems: Annotated[str | None, Option(metavar="FILE", help="Problems, joined by id or by prompt.")] = None,
    columns: Columns = None,
    base: Annotated[str | None, Option(metavar="NAME", help="The reference checkpoint. [default: by name]")] = None,
    rl: Annotated[str | None, Option(metavar="NAME", help="The one to set against it. [default: the last]")] = None,
    checkpoint: Annotated[str | None, Option(metavar="NAME", help="Take all files as this one checkpoint's.")] = None,
    answer: Answer = None,
    partial: Annotated[bool | None, Option("--partial", help="Read a file that is cut off as far as it goes.")] = None,
    samples: Annotated[int | None, Option(help="The n of pass@n and coverage@n. [default: the median count]")] = None,
    unit: Unit = None,
    workers: Annotated[int | None, Option(help="Processes that judge. [default: the cores, up to 8]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write tables, figures and a report here.")] = None,
) -> None:
    """Score completions that were sampled elsewhere, and compare their checkpoints. Needs no model."""
    given = _given(locals(), but=["as_json"])
    import joblib

    from entrance_lens.cli.printing import print_scored
    from entrance_lens.studies.scoring import score_files

    given.setdefault("workers", min(joblib.cpu_count(), 8))
    run = score_files(**given)
    if as_json:
        print(json.dumps(run.summary, indent=2))
        return
    print_scored(run.summary)
    if out:
        print(f"\n{run.report.resolve()}")


@app.command()
def report(folder: Annotated[Path, Argument(help="A finished run's folder.")]) -> None:
    """Rebuild a run's figures, summary and report, and export its tables as CSV and LaTeX."""
    from entrance_lens.cli.printing import print_run
    from entrance_lens.studies.api import rebuild_report

    print_run(rebuild_report(folder))


@app.command()
def seeds(
    runs: Annotated[list[Path], Argument(help="Finished runs of one study, one for each training seed.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
) -> None:
    """Set runs from several training seeds side by side. Adds a t interval across them."""
    from entrance_lens.cli.printing import print_seeds
    from entrance_lens.studies.api import report_seeds

    print_seeds(report_seeds(runs, out))
    print(f"\n{(out / 'report.html').resolve()}")


@app.command()
def diff(
    first: Annotated[Path, Argument(help="A finished run's folder.")],
    second: Annotated[Path, Argument(help="Another, on the same problems.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Write diff.json, figures and a report here.")] = None,
) -> None:
    """The second run minus the first, paired by problem."""
    from entrance_lens.cli.printing import print_diff
    from entrance_lens.studies.api import diff_runs

    print_diff(diff_runs(first, second, out=out))
    if out:
        print(f"\n{(out / 'report.html').resolve()}")


@app.command()
def repair(
    base: Base,
    rl: Annotated[str, Argument(help="The RL checkpoint.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the repaired checkpoint.")],
    problems: Annotated[str, Option(metavar="N|FILE", help="A third select, and the others confirm.")] = "600",
    limit: Limit = None,
    exclude: Exclude = None,
    columns: Columns = None,
    min_solutions: MinSolutions = None,
    margin: Margin = None,
    samples: Samples = None,
    groups: Groups = None,
    format: Format = None,
    task: Task = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    answer: Answer = None,
    max_new_tokens: MaxNewTokens = None,
    unit: Unit = None,
    seed: Seed = None,
    device: Device = None,
    dtype: Dtype = None,
    device_map: DeviceMap = None,
    memory: Memory = None,
    threads: Threads = None,
) -> None:
    """Find the blend with the most coverage or pass@k, confirm it and save it. Exits 1 if none holds."""
    study = _study("repair", locals())
    from entrance_lens.studies.repair import repair as find_repair

    result = find_repair(study)
    print(result.card)
    print(out.resolve() if result.confirmed else "No blend was confirmed, and nothing was saved.")
    raise typer.Exit(0 if result.confirmed else 1)


@app.command()
def validate(
    quick: Annotated[bool, Option("--quick", help="One seed, and four smaller pairs.")] = False,
    out: Out = None,
    seed: Annotated[int | None, Option(min=0, help="Run this seed alone. [default: 0, 1 and 2]")] = None,
    pairs: Annotated[str, Option(metavar="A,B", help="Run these pairs alone, such as preamble,retries.")] = "",
) -> None:
    """Check that planted causes are recovered. Exits 1 if one is missed."""
    from entrance_lens.cli.printing import print_validation
    from entrance_lens.studies import validate as known

    chosen = range(3) if seed is None and not quick else range(seed or 0, (seed or 0) + 1)
    folder = out or Path("runs/validate-quick" if quick else "runs/validate")
    outcomes = known.validate(folder, quick=quick, seeds=chosen, only=pairs.lower().replace(",", " ").split())
    print_validation(outcomes)
    raise typer.Exit(0 if known.passed(outcomes) else 1)


@app.command()
def solve(
    numbers: Annotated[list[int], Argument(help="Two to six numbers, each used once.")],
    target: Annotated[int, Option(help="The number to make.")],
    as_json: Annotated[bool, Option("--json", help="Print the families and counts as JSON.")] = False,
    canonical_families: Annotated[
        bool, Option("--canonical-families", help="Take families from canonical strings only, as the paper does.")
    ] = False,
) -> None:
    """List a Countdown problem's solutions and entrance families."""
    from entrance_lens.tasks.countdown import solver

    solved = solver.solve(numbers, target, canonical_families=canonical_families)
    if as_json:
        counts = {"solutions": len(solved.canonical), "distinct": len(solved.distinct)}
        print(json.dumps({"families": solved.families, **counts}))
    elif not solved.canonical:
        print(f"No solution: {', '.join(map(str, numbers))} cannot make {target}.")
    else:
        print(f"Families ({len(solved.families)}): {' '.join(solved.families)}")
        print(f"Canonical solutions: {len(solved.canonical)}")
        print(f"Distinct solutions ({len(solved.distinct)}):", *solved.distinct, sep="\n  ")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A built-in name, such as grpo, thicket or sharpen, or a TOML file.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the checkpoints.")],
    base: Annotated[str | None, Option(help="The checkpoint to start from.")] = None,
    like: Annotated[str | None, Option(metavar="RL", help="sharpen: the checkpoint to be as narrow as.")] = None,
    match: Annotated[str | None, Option(help="sharpen: coverage or entropy. [default: coverage, if any]")] = None,
    samples: Annotated[int | None, Option(help="sharpen: the n of coverage@n. [default: 64, or the format's]")] = None,
    unit: Annotated[str | None, Option(help="sharpen: what that coverage counts. [default: distinct]")] = None,
    task: Task = None,
    format: Format = None,
    problems: Annotated[str | None, Option(metavar="FILE", help="To train on. [default: generated]")] = None,
    max_new_tokens: MaxNewTokens = None,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train a LoRA adapter of this rank.")] = None,
    steps: Annotated[int | None, Option(help="For each stage. [default: the recipe's]")] = None,
    seed: Annotated[int | None, Option(help="[default: the recipe's]")] = None,
    workers: Workers = None,
    ray_address: RayAddress = None,
    threads: Threads = None,
) -> None:
    """Train checkpoints to study. Run it again to resume."""
    given = _given(locals(), but=["recipe", "out"])
    from entrance_lens.pool import Resources
    from entrance_lens.studies import api
    from entrance_lens.training.recipe import load_recipe

    resources = Resources.parse({key: given.pop(key) for key in Resources.model_fields if key in given}, "train")
    if recipe.lower() == "sharpen":
        print(api.train_control(given, out, resources))
    elif only_there := [key for key in ("like", "match", "samples", "unit") if key in given]:
        raise InputError(f"--{only_there[0]} is for `train sharpen` alone. Drop it.")
    else:
        changes = given | ({} if lora is None else {"lora": {"rank": lora}})
        with _resumable(out):
            api.train(load_recipe(recipe, changes=changes), out, resources)
    print(out.resolve())


def _execute(study: "Study | Experiment", dry_run: bool, prompts: Path | None = None, *, figures: bool = True) -> None:
    from entrance_lens.cli.printing import print_run
    from entrance_lens.studies import api

    if dry_run:
        for line in api.describe(study):
            print(line, flush=True)
    elif prompts:
        print(*api.write_prompts(study, prompts), sep="\n")
    else:
        with _resumable(study.folder):
            print_run(api.execute(study, figures=figures))


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"Stopped. What was finished is kept in {folder}. To resume, run the same command.", file=sys.stderr)
        raise


def _study(command: str, arguments: dict[str, Any]) -> "Study":
    """A command's arguments are named as a study file's keys are."""
    from entrance_lens.studies.study import Study

    return Study.parse(_given(arguments, but=["dry_run", "write_prompts", "no_figures"]), command)


def _given(arguments: dict[str, Any], but: list[str]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None and key not in but}
