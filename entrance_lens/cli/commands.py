"""The commands. Each imports what it needs when it runs, so that `--help` and `solve` stay quick."""

import json
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from entrance_lens.errors import InputError

if TYPE_CHECKING:
    from entrance_lens.analysis.store import Run
    from entrance_lens.studies.study import Study

app = typer.Typer(
    help="Find which layers and token positions lost solution coverage between two checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check the inputs and print the plan; load no weights.")]
FORMATS_OWN = "[default: the format's]"


@app.command()
def demo(quick: Annotated[bool, Option("--quick", help="Fewer problems and probes.")] = False, out: Out = None) -> None:
    """Study the built-in tiny model before and after GRPO. Needs no network."""
    from entrance_lens.studies.demo import demo_study

    _execute(demo_study(quick, out), dry_run=False)


@app.command()
def compare(
    base: Annotated[str, Argument(help="The reference: a hub id, a folder or organism:base.")],
    rl: Annotated[list[str], Argument(help="One or more RL checkpoints, in training order.")],
    out: Out = None,
    problems: Annotated[str | None, Option(metavar="N|FILE", help="How many, or a file. [default: 100]")] = None,
    samples: Annotated[int | None, Option(help="Completions a problem. [default: 64]")] = None,
    format: Annotated[
        str | None, Option(metavar="NAME|FILE", help="steps, direct, think, think-plain or a TOML file.")
    ] = None,
    task: Annotated[str | None, Option(help="[default: countdown]")] = None,
    temperature: Annotated[float | None, Option(help=FORMATS_OWN)] = None,
    top_p: Annotated[float | None, Option(help=FORMATS_OWN)] = None,
    max_new_tokens: Annotated[int | None, Option(help=FORMATS_OWN)] = None,
    probes: Annotated[
        str | None, Option(metavar="A,B", help="Probe names, default or all; e.g. default,sweeps.")
    ] = None,
    unit: Annotated[str | None, Option(help="What coverage counts: family, canonical or distinct.")] = None,
    attribute: Annotated[str | None, Option(help="auto, coverage or entropy. [default: auto]")] = None,
    alpha: Annotated[float | None, Option(help="Strength of the weight blends. [default: 0.5]")] = None,
    save_residuals: Annotated[bool, Option("--save-residuals", help="Save residual streams as safetensors.")] = False,
    seed: Annotated[int | None, Option(help="For problems and samples. [default: 0]")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1, ... [default: auto]")] = None,
    dtype: Annotated[str | None, Option(help="auto, float32, bfloat16 or float16. [default: auto]")] = None,
    dry_run: DryRun = False,
) -> None:
    """Compare checkpoints and write a report. Run it again to resume."""
    given: dict[str, Any] = {key: value for key, value in locals().items() if value is not None and key != "dry_run"}
    from entrance_lens.studies.study import Study

    _execute(Study.parse(given, "compare"), dry_run)


@app.command()
def run(study: Annotated[Path, Argument(help="A TOML study file.")], out: Out = None, dry_run: DryRun = False) -> None:
    """Run a study file. Run it again to resume."""
    from entrance_lens.studies.api import study_from_file

    _execute(study_from_file(study, out), dry_run)


@app.command()
def report(folder: Annotated[Path, Argument(help="A finished run's folder.")]) -> None:
    """Rebuild a run's figures, summary and report from its tables."""
    from entrance_lens.studies.api import rebuild_report

    _print_results(rebuild_report(folder))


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
    from entrance_lens.tasks import solver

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
    recipe: Annotated[str, Argument(help="organism, or a TOML recipe.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the checkpoints.")],
    seed: Annotated[int | None, Option(help="[default: the recipe's]")] = None,
) -> None:
    """Train a base and RL checkpoints to study. Run it again to go on after the last finished stage."""
    from entrance_lens.training.recipe import load_recipe

    settings = load_recipe(recipe, seed)
    if not find_spec("trl"):
        raise InputError("Training needs the training extra. In a clone, run: pip install '.[training]'")
    from entrance_lens.training.train import train as run_recipe

    run_recipe(settings, out)
    print(out.resolve())


def _execute(study: "Study", dry_run: bool) -> None:
    from entrance_lens.studies import api

    if dry_run:
        print(*api.describe(study), sep="\n")
    else:
        _print_results(api.execute(study))


def _print_results(results: "Run") -> None:
    for finding in results.summary["findings"]:
        print(textwrap.fill(finding, 110, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
    print(f"\n{results.report.resolve()}")
