"""A run's methods paragraph, and the command that repeats it, from its manifest."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from entrance_lens.analysis.maps import slopes, stored_chain
from entrance_lens.analysis.naming import coverage_name, is_free, metric_name, sampling_words
from entrance_lens.analysis.statistics.intervals import DRAWS
from entrance_lens.runs import retired
from entrance_lens.runs.store import Run, kind_of, lacks_texts

BOOTSTRAP = f"Intervals are 95% intervals from {DRAWS:,} paired bootstrap resamples of the problems."


def paragraph(run: Run) -> str:
    sentences = {"comparison": _comparison, "scored": _scored, "experiment": _experiment}[kind_of(run)](run)
    if used := [f"{name} {version}" for name, version in run.manifest.get("versions", {}).items() if version]:
        sentences.append(f"We used {', '.join(used)}.")
    return " ".join(sentences)


def _comparison(run: Run) -> list[str]:
    manifest, study = run.manifest, run.manifest["study"]
    base, *later = (entry["name"] for entry in manifest["checkpoints"])
    subject, between = f"compared {later[-1]} with its reference {base}" if later else f"probed {base}", later[:-1]
    sampling, model = study["sampling"], manifest["model"]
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
    if slopes.TABLE in run.tables:
        sentences.append(
            "The sampled gaps were attributed to layers and positions by integrating their slopes along the straight "
            "path between the two sets of weights, with score-function estimates from samples drawn on that path."
        )
    if stored_chain.CHAIN in run.tables:
        sentences.append(
            "The sampled gaps were attributed to groups of layers and positions by giving one group after another the "
            "reference's modules, in a random order for each problem, and sampling after each step."
        )
    if "attribution" in run.tables:
        sentences.append(
            f"The gap in {metric_name(run)} was attributed to layers and position roles by integrating its exact "
            f"slopes between the two checkpoints, {'with' if manifest.get('metric_has_top_p') else 'without'} top-p. "
            "The largest cells were checked by exact swaps."
        )
    if "tempered" in run.tables:
        sentences.append("One temperature of the reference was fitted to RL's entrances, by their KL divergence.")
    if "control" in manifest:
        sentences.append(f"The control {manifest['control']} was studied in the same way, on the same problems.")
    if "blends" in study["probes"] and "arms" in run.tables:
        sentences.append(
            f"Weight blends were judged at alpha {study['alpha']:g}. A repair was chosen on a third of the problems "
            f"and judged on the others, with a pass@1 margin of {study['margin']:g}."
        )
    return [*sentences, BOOTSTRAP]


def _scored(run: Run) -> list[str]:
    manifest, study = run.manifest, run.manifest["study"]
    return [
        f"We scored {len(run.table('samples')):,} completions of {manifest['problems']['studied']:,} problems of the "
        f"task {study['task']}, from {', '.join(entry['name'] for entry in manifest['checkpoints'])}.",
        "They were sampled elsewhere, and their temperature and top-p are not recorded here.",
        "Only their labels were given." if lacks_texts(run) else f"Diversity is measured as {coverage_name(run)}.",
        BOOTSTRAP,
    ]


def _experiment(run: Run) -> list[str]:
    study, found = run.manifest["study"], run.manifest["experiment"]
    how = "exact sums over the listed solutions, except for thickets" if found["exact"] else "estimated from samples"
    return [
        f"Each of {len(study['arms'])} arms was trained with the seeds {', '.join(map(str, study['seeds']))}.",
        f"Its kept checkpoints were measured on {run.manifest['problems']['studied']} held-out problems at "
        f"{sampling_words(found['sampling'])}, with "
        f"{study['samples']} samples a problem.",
        f"Coverage, pass@1 and entrance entropy are {how}.",
        "Intervals are Welch's t intervals from the variance between seeds and that between problems; the crossover "
        "and the calibration measures pool the seeds and resample the problems.",
    ]


def command(run: Run) -> str | None:
    """A shell command, or a Python call where a setting has no flag."""
    if not (given := dict(run.manifest.get("given", {}))):
        return None
    if kind_of(run) == "experiment":
        return _shell("run", [given["file"]], {})
    if kind_of(run) == "scored":
        return _shell("score", given.pop("files"), given)
    given = retired.without_retired_settings(given) | _defaults_that_it_had(run)
    checkpoints = [given.pop("base"), *given.pop("rl")]
    if retired.is_first_edition(run.manifest) and run.manifest["study"]["format"]["name"] == "ramble":
        given["min_solutions"] = 1
    named = [*checkpoints, *given.get("probes", ()), *given.get("claims", ()), *map(given.get, ("attribute", "task"))]
    no_flag = "canonical_families" in given or any(isinstance(given.get(key), dict) for key in ("problems", "exclude"))
    if no_flag or any(str(name).startswith("<") for name in named):
        settings = "".join(f", {key}={value!r}" for key, value in given.items())
        return f"entrance_lens.compare({checkpoints[0]!r}, {checkpoints[1:]!r}{settings}, out='runs/again')"
    return _shell("compare", checkpoints, given)


def _defaults_that_it_had(run: Run) -> dict[str, Any]:
    """A run with no record of its lengths was made when the unit and the length limit had other defaults."""
    study = run.manifest["study"]
    if "length" in run.manifest:
        return {}
    settings: dict[str, Any] = {} if study["unit"] == "entropy" else {"unit": study["unit"]}
    settings |= {"min_solutions": study["min_solutions"]} if study.get("min_solutions") else {}
    return settings | ({"max_new_tokens": study["sampling"]["max_new_tokens"]} if is_free(run) else {})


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
