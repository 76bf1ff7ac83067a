"""Small runs of every kind, to show that a change to the code changes no result.

    python benchmarks/pinned_runs.py before             # on the old code
    python benchmarks/pinned_runs.py after before       # on the new code: exits 1 if anything differs

It compares the tables, the keys of the work, the summaries and the figures' tables, to rounding. With `--reports`, no
model is run: the old runs' tables are reported again. `--only A,B` takes some of the runs.
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import pandas as pd

import entrance_lens as el
from entrance_lens import figures
from entrance_lens.progress import silenced

ROOT = Path(__file__).parents[1]
STEPS = ("organism:base", ["organism:rl-50", "organism:rl"])
THINK = ("organism:think-base", "organism:think-rl")
TOLERANCE = 1e-4
EXPERIMENTS = {
    "thickets": """
votes = [2, 8]
recipe = { extends = "adapter", limit = 8, rl = { steps = 2, prompts = 4 } }
arms = { one = { rl.save_at = [1] }, two = { thicket = { members = 2, controls = false, shards = "target" } } }
""",
    "remedies": """
samples_between = 2
recipe.limit = 8
arms.grpo = { extends = "grpo", rl = { steps = 4, prompts = 4, save_at = [2] } }
arms.sft = { extends = "sft-1", sft = { steps = 2, batch = 32, save_at = [] } }
""",
}


def compare(pair, out, **settings):
    return el.compare(*pair, out=out, figures=False, device="cpu", threads=1, **settings)


def math_run(out):
    """As math, the organism is asked for one step, and is right if that comes to the two largest numbers' sum."""
    task = el.load_task("countdown", "steps")
    rows = [
        {"question": task.prompt(problem), "prompt": task.prompt(problem), "answer": sum(problem.numbers[2:])}
        for problem in el.load_problems(task, 21)
    ]
    problems = out.with_suffix(".jsonl")
    problems.write_text("\n".join(map(json.dumps, rows)))
    format = out.with_suffix(".toml")
    format.write_text('extends = "plain"\nstop = " ;"')
    settings = {"samples": 8, "max_new_tokens": 24, "probes": "default,heads", "groups": "thirds"}
    return compare(("organism:base", "organism:rl"), out, task="math", problems=problems, format=format, **settings)


def experiment(out):
    study = out.with_suffix(".toml")
    study.write_text(f"seeds = [0, 1]\nproblems = 3\nsamples = 8\nmapped = 2\nthreads = 1{EXPERIMENTS[out.name]}")
    return el.run_study(study, out=out, figures=False)


def thicket(out):
    trained = out.parent / "thickets" / "trained" / "two" / "seed-0"
    return compare(("organism:sums", trained), out, problems=3, samples=8)


RUNS = {
    "exact": lambda out: compare(STEPS, out, problems=30, samples=16, probes="default,decisive,when,spectrum"),
    "changes": lambda out: compare(STEPS, out, problems=4, samples=8, probes="all", save_residuals=True, unit="family"),
    "control": lambda out: compare(
        ("organism:base", "organism:rl"), out, problems=20, samples=16, control="organism:rl-150", probes="blends"
    ),
    "free": lambda out: compare(THINK, out, problems=30, samples=8, attribute="coverage", probes="default,heads"),
    "free_changes": lambda out: compare(
        THINK, out, problems=3, samples=4, max_new_tokens=64, attribute="coverage", probes="all"
    ),
    "entropy": lambda out: compare(THINK, out, problems=3, samples=4, attribute="entropy", probes="heads,shapley"),
    "alone": lambda out: compare(("organism:base", []), out, problems=4, samples=8),
    "math": math_run,
    "scored": lambda out: el.score_files(ROOT / "tests/fixtures/completions/clean.jsonl", out=out),
    "remedies": experiment,
    "thickets": experiment,
    "thicket": thicket,
}


def leaves(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {inner: leaf for key, item in items for inner, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value}


def record(run):
    """All that a run tells, apart from its tables. Findings may change places, so each is its own key."""
    summary = run.summary
    summary["findings"] = dict.fromkeys(summary["findings"], True)
    drawn = {name: figures.figure_table(run, name) for name in figures.figure_names(run)}
    ledger = run.folder / "work.json"
    work = json.loads(ledger.read_text())["work"] if ledger.exists() else []
    told = {
        "summary": summary,
        "figures": {name: json.loads(table.to_json(orient="records")) for name, table in drawn.items()},
        "notes": {name: table.attrs["note"] for name, table in drawn.items()},
        "work": {json.dumps([entry["work"], entry["checkpoint"]], sort_keys=True): entry["problems"] for entry in work},
    }
    return {path.replace(str(run.folder.parent), ""): value for path, value in leaves(told).items()}


def differences(old_folder, new_folder):
    old, new = (json.loads((folder / "pinned.json").read_text()) for folder in (old_folder, new_folder))
    for path in sorted(old.keys() | new.keys()):
        before, after = (str(told.get(path, "absent")) for told in (old, new))
        before = before.replace(str(old_folder.parent), str(new_folder.parent))
        are_numbers = all(isinstance(told.get(path), float) for told in (old, new))
        if before != after and not (are_numbers and math.isclose(old[path], new[path], abs_tol=TOLERANCE)):
            yield f"{path}: {before} became {after}"
    old_run, new_run = el.open_run(old_folder), el.open_run(new_folder)
    for name in sorted({*old_run.tables, *new_run.tables}):
        try:
            pd.testing.assert_frame_equal(old_run.table(name), new_run.table(name), atol=TOLERANCE, check_like=True)
        except (AssertionError, el.InputError) as error:
            yield f"the table {name}: {' '.join(str(error).split())[:200]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("against", type=Path, nargs="?")
    parser.add_argument("--only", default=",".join(RUNS))
    parser.add_argument("--reports", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    differs = False
    for name in arguments.only.split(","):
        out = arguments.out.resolve() / name
        shutil.rmtree(out, ignore_errors=True)
        with silenced():
            if arguments.reports:
                from entrance_lens.report.writing import write_report

                run = el.open_run(shutil.copytree(arguments.against / name, out))
                write_report(run, figures=name == "scored")
            else:
                run = RUNS[name](out)
        (out / "pinned.json").write_text(json.dumps(record(run)))
        found = list(differences(arguments.against.resolve() / name, out)) if arguments.against else []
        print(f"{name}: {len(found)} differences", *(line[:330] for line in found[:20]), sep="\n  ", flush=True)
        differs |= bool(found)
    sys.exit(differs)


if __name__ == "__main__":
    main()
