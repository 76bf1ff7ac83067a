"""A run's methods paragraph, and the command that repeats it, from its manifest."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from entrance_lens.analysis.naming import coverage_name, sampling_words
from entrance_lens.runs import migrations
from entrance_lens.runs.store import Run, kind_of, lacks_texts
from entrance_lens.stats.intervals import DRAWS

BOOTSTRAP = f"Intervals are 95% intervals from {DRAWS:,} paired bootstrap resamples of the problems."


def paragraph(run: Run, of_probes: Sequence[str]) -> str:
    """With the sentences that the probes add."""
    sentences = list(of_probes)
    if kind_of(run) != "experiment":
        sentences = [*(_scored(run) if kind_of(run) == "scored" else _comparison(run)), *sentences, BOOTSTRAP]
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
    if "control" in manifest:
        sentences.append(f"The control {manifest['control']} was studied in the same way, on the same problems.")
    return sentences


def _scored(run: Run) -> list[str]:
    manifest, study = run.manifest, run.manifest["study"]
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
