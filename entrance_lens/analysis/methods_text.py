"""A run's methods paragraph, and the command that repeats it, from its manifest."""

import shlex

from entrance_lens.analysis.intervals import DRAWS
from entrance_lens.analysis.naming import coverage_name, metric_name
from entrance_lens.analysis.store import Run


def paragraph(run: Run) -> str:
    manifest, study = run.manifest, run.manifest["study"]
    base, *between, rl = (entry["name"] for entry in manifest["checkpoints"])
    sampling, model, versions = study["sampling"], manifest["model"], manifest["versions"]
    sentences = [
        f"We compared {rl} with its reference {base} ({model['parameters']:,} parameters, {model['blocks']} blocks)"
        f"{f', with {len(between)} more between them,' if between else ''} on {manifest['problems']['studied']} "
        f"problems of the task {study['task']}, in the format {study['format']['name']}.",
        f"Each checkpoint drew {study['samples']} samples a problem at temperature {sampling['temperature']:g} and "
        f"top-p {sampling['top_p']:g}, of up to {sampling['max_new_tokens']} tokens, on the same random numbers "
        f"(seed {manifest['seed']}), in {study['dtype']} on {manifest['device']}.",
        f"Diversity is measured as {coverage_name(run)}.",
    ]
    if "attribution" in run.tables:
        sentences.append(
            f"The gap in {metric_name(run)} was attributed to layers and position roles by integrated gradients over "
            "gates between the two checkpoints' modules, without top-p. "
            "The largest cells were checked by exact swaps."
        )
    if "blends" in study["probes"] and "arms" in run.tables:
        sentences.append(
            f"Weight blends were judged at alpha {study['alpha']:g}. A repair was chosen on a third of the problems "
            f"and judged on the others, with a pass@1 margin of {study['margin']:g}."
        )
    sentences += [
        f"Intervals are 95% intervals from {DRAWS:,} paired bootstrap resamples of the problems.",
        f"We used {', '.join(f'{name} {version}' for name, version in versions.items() if version)}.",
    ]
    return " ".join(sentences)


def command(run: Run) -> str | None:
    """A shell command, or a Python call where a setting has no flag."""
    if not (given := dict(run.manifest.get("given", {}))):
        return None
    checkpoints = [given.pop("base"), *given.pop("rl")]
    has_flags = "canonical_families" not in given and not any(
        isinstance(given.get(k), dict) for k in ("problems", "exclude")
    )
    if not has_flags or any(name.startswith("<model") for name in checkpoints):
        settings = "".join(f", {key}={value!r}" for key, value in given.items())
        return f"entrance_lens.compare({checkpoints[0]!r}, {checkpoints[1:]!r}{settings}, out='runs/again')"
    words = ["entrance-lens", "compare", *checkpoints]
    for key, value in given.items():
        if isinstance(value, dict):
            value = [f"{field}={name}" for field, name in value.items()]
        flag, text = f"--{key.replace('_', '-')}", ",".join(value) if isinstance(value, list) else str(value)
        words += [flag] * value if isinstance(value, bool) else [flag, text]
    return shlex.join([*words, "--out", "runs/again"])
