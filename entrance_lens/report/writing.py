"""summary.json, the figures, and one self-contained report.html, all from a run's tables."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import joblib

from entrance_lens.analysis.claim import ANSWERS
from entrance_lens.analysis.naming import coverage_name, entrance_in_words, is_free, sampling_words, window_names
from entrance_lens.drawing.panels import Plot
from entrance_lens.progress import bar
from entrance_lens.report import explorer, telling
from entrance_lens.report.explorer import wrong_samples
from entrance_lens.report.page import Drawn, save_figure, write_page
from entrance_lens.runs import migrations, store
from entrance_lens.runs.store import Run, is_a_pair_of_models, kind_of, lacks_texts
from entrance_lens.stats.intervals import DRAWS

FIGURES_FOR_A_PROCESS = 6
"""To start one takes as long as to draw three figures."""
IDLE_SECONDS = 10
"""After so long, a process with no figure to draw ends."""
BOOTSTRAP = f"Intervals are 95% intervals from {DRAWS:,} paired bootstrap resamples of the problems."


def _save_figures(run: Run, plots: Sequence[Plot]) -> dict[str, Drawn]:
    """On up to as many cores as the run had threads. Only tables go to other processes, and no code of the user's."""
    processes = max(1, min(run.manifest.get("threads", 1), joblib.cpu_count(), len(plots) // FIGURES_FOR_A_PROCESS))
    folder = run.folder.absolute() / "figures"
    drawn = {}
    with bar("figures", len(plots)) as advance:
        work = [joblib.delayed(save_figure)(telling.table_of(run, plot), folder / plot.name) for plot in plots]
        saved = joblib.Parallel(processes, "loky", return_as="generator", idle_worker_timeout=IDLE_SECONDS)(work)
        for plot, figure in zip(plots, saved, strict=True):
            drawn[plot.name] = figure
            advance(1)
    return drawn


def write_report(run: Run, *, figures: bool = True) -> None:
    told = telling.all_told(run)
    summary = telling.summary_of(run, told)
    if not figures:
        for claim in told["claims"].values():
            claim["figure"] = None
    store.write_json(run.folder / "summary.json", summary)
    sections = telling.sections(run) if figures else {}
    plots = {plot.name: plot for in_section in sections.values() for plot in in_section}
    content: dict[str, Any] = {
        "manifest": run.manifest,
        "study": run.manifest["study"],
        "summary": summary,
        "sections": sections,
        "drawn": _save_figures(run, list(plots.values())),
        "methods": paragraph(run, told["methods"]),
        "command": command(run),
    }
    if kind_of(run) == "experiment":
        write_page(run.report, "experiment.html", **content)
        return
    leading = [plots[name] for offered in reversed(told["lead"]) for name in offered if name in plots]
    lead = next(iter(leading), None)
    trail = telling.first_told(run, "trail") if lead else None
    content |= {"lead": lead, "trail": trail, "wrong": wrong_samples(run), "answers": ANSWERS}
    content["terms"] = terms(run) | _terms_of_the_map(trail)
    if is_a_pair_of_models(run):
        content["problems"] = explorer.problems(run, told["details"], telling.first_told(run, "shifts"))
        content["unit"] = coverage_name(run)
    write_page(run.report, "report.html", **content)


def _terms_of_the_map(trail: Mapping[str, Any] | None) -> dict[str, str]:
    if not trail:
        return {}
    columns = {column["name"]: column["meaning"] for one in trail["maps"] for column in one["columns"]}
    return {
        "cell": "The part of a gap that arises in some layers (a row), as they predict one kind of token (a column).",
        "block": "One attention layer and one MLP. Blocks are numbered from 0.",
    } | {f"column “{name}”": meaning for name, meaning in columns.items()}


def terms(run: Run) -> dict[str, str]:
    found = {
        "base, RL": "The checkpoints before and after reinforcement learning. A gap is the base's value minus RL's.",
        "pass@k": "The share of problems that k samples solve. pass@1 is accuracy.",
        "coverage@k": "The share of a problem's distinct solutions, ways to begin or spellings that k samples find. "
        "Where solutions cannot be listed, it is their number.",
        "entrance": f"Where a solution begins: {entrance_in_words(run)}. One way to write it is an opening.",
        "way to begin": "All the solutions with one opening. The paper calls it a family.",
        "distinct solution, spelling": "30 + 20 - 7 and 30 - (7 - 20) are two spellings of one distinct solution. "
        "Tables call a spelling a canonical solution.",
        "unknown": "A sample that is cut off or not graded. A change or an answer is stated only if it holds however "
        "such samples would end.",
    }
    if kind_of(run) == "scored":
        return found
    windows = window_names(run)
    found |= {
        "access, execution": "The chance of beginning with an opening, and of finishing it once it is forced.",
        "blend": "RL with some layers' weights moved a share alpha of the way back to the base's.",
        "late, the paper's window": f"Late is the last third, here {windows['late']}. The paper blends from 56% to 80% "
        f"of the depth, here {windows['paper']}. Blocks are numbered from 0.",
        "nats": "A difference in natural log-probability. One nat is a factor of 2.7.",
    }
    predicted = (
        "Computed from the exact probability of every solution, with no sampling. It differs a little from the "
        "sampled value."
    )
    return found if is_free(run) else found | {"predicted": predicted}


def paragraph(run: Run, of_probes: Sequence[str]) -> str:
    """With the sentences that the probes add."""
    sentences = list(of_probes)
    if kind_of(run) != "experiment":
        sentences = [*(_scored(run) if kind_of(run) == "scored" else _comparison(run)), *sentences, BOOTSTRAP]
    if used := [f"{name} {version}" for name, version in run.manifest.get("versions", {}).items() if version]:
        sentences.append(f"We used {', '.join(used)}.")
    return " ".join(sentences)


def _comparison(run: Run) -> list[str]:
    manifest = run.manifest
    study = run.manifest["study"]
    base, *later = (entry["name"] for entry in manifest["checkpoints"])
    subject = f"compared {later[-1]} with its reference {base}" if later else f"probed {base}"
    between = later[:-1]
    sampling = study["sampling"]
    model = manifest["model"]
    given = study.get("samples_from")
    numbers = f"those of {' and '.join(given)} in another engine" if given else "on the same random numbers"
    sentences = [
        f"We {subject} ({model['parameters']:,} parameters, {model['blocks']} blocks)"
        f"{f', with {len(between)} more between them,' if between else ''} on {manifest['problems']['studied']} "
        f"problems of the task {study['task']}, in the format {study['format']['name']}.",
        f"Each checkpoint drew {study['samples']} samples a problem at {sampling_words(sampling)}, "
        f"of up to {sampling['max_new_tokens']} tokens, {numbers} "
        f"(seed {manifest['seed']}), in {study['dtype']} on {manifest['device']}.",
        f"Diversity is measured as {coverage_name(run)}.",
    ]
    if "control" in manifest:
        sentences.append(f"The control {manifest['control']} was studied in the same way, on the same problems.")
    return sentences


def _scored(run: Run) -> list[str]:
    manifest = run.manifest
    study = run.manifest["study"]
    return [
        f"We scored {len(run.table('samples')):,} completions of {manifest['problems']['studied']:,} problems of the "
        f"task {study['task']}, from {', '.join(entry['name'] for entry in manifest['checkpoints'])}.",
        "They were sampled elsewhere, and their temperature and top-p are not recorded here.",
        "Only their labels were given." if lacks_texts(run) else f"Diversity is measured as {coverage_name(run)}.",
    ]


def command(run: Run) -> str | None:
    """A shell command, or a Python call where a setting has no flag."""
    if not (given := dict(run.manifest.get("given", {}))):
        return None
    if kind_of(run) == "experiment":
        return _shell("run", [given["file"]], {})
    if kind_of(run) == "scored":
        return _shell("score", given.pop("files"), given)
    given = migrations.settings_that_repeat(run.manifest)
    checkpoints = [given.pop("base"), *given.pop("rl")]
    named = [*checkpoints, *given.get("probes", ()), *given.get("claims", ()), *map(given.get, ("attribute", "task"))]
    no_flag = "canonical_families" in given or any(isinstance(given.get(key), dict) for key in ("problems", "exclude"))
    if no_flag or any(str(name).startswith("<") for name in named):
        settings = "".join(f", {key}={value!r}" for key, value in given.items())
        return f"entrance_lens.compare({checkpoints[0]!r}, {checkpoints[1:]!r}{settings}, out='runs/again')"
    return _shell("compare", checkpoints, given)


def _shell(verb: str, arguments: Sequence[str], settings: Mapping[str, Any]) -> str:
    words = ["entrance-lens", verb, *arguments]
    for key, value in settings.items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, dict):
            value = [f"{field}={name}" for field, name in value.items()]
        if value is True:
            words.append(flag)
        elif value is not False:
            words += [flag, ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return shlex.join([*words, "--out", "runs/again"])
