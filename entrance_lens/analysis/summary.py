"""The contents of summary.json."""

from typing import Any

from entrance_lens.analysis import attribution, coverage, entrances
from entrance_lens.analysis.beside import beside
from entrance_lens.analysis.claims import CLAIMS, verdicts
from entrance_lens.analysis.findings import findings
from entrance_lens.analysis.intervals import mean
from entrance_lens.analysis.store import FORMAT_VERSION, Run
from entrance_lens.tasks.task import UNITS


def summarise(run: Run) -> dict[str, Any]:
    loss = coverage.loss(run)
    summary = {
        "format_version": FORMAT_VERSION,
        "claims": {name: _claim(run, name) for name in CLAIMS},
        "findings": findings(run),
        "coverage_loss": {"unit": run.manifest["study"]["unit"], "status": loss.status, **vars(loss.gap)},
        "checkpoints": [entry | _checkpoint(run, entry["label"]) for entry in run.manifest["checkpoints"]],
        "attribution": _attribution(run) if "attribution" in run.tables else None,
    }
    if "likelihood" in run.tables:
        summary["shift_ratios"] = {name: vars(value) for name, value in entrances.shift_ratios(run).items()}
    return summary


def _claim(run: Run, name: str) -> dict[str, Any]:
    found = verdicts(run)[name]
    shown = beside(run).get(name, {}) if found.contrasts else {}
    return {
        "verdict": found.verdict,
        **vars(found.effect),
        "contrast": found.contrast,
        "rule": CLAIMS[name].rule.format(**run.manifest["study"]),
        "reason": found.reason,
        "problems_to_settle": found.problems_to_settle,
        "figure": f"figures/{CLAIMS[name].figure}.png" if found.contrasts else None,
        "contrasts": {label: vars(estimate) for label, estimate in found.contrasts.items()},
        "beside": {label: vars(estimate) for label, estimate in shown.items()},
    }


def _checkpoint(run: Run, label: str) -> dict[str, Any]:
    own = "checkpoint == @label"
    samples, labels = run.table("samples").query(own), entrances.label_entropy(run).query(own)
    measures = {
        "pass_at_1": coverage.sampled(run, "pass", 1)[label],
        "pass_at_n": coverage.sampled(run, "pass")[label],
        **{f"{unit}_coverage": coverage.sampled(run, unit)[label] for unit in UNITS},
        "first_calculation_entropy": labels["plug_in"],
        "first_calculation_entropy_corrected": labels["corrected"],
    }
    if "access" in run.tables:
        mass = entrances.entrance_mass(run).query(own)
        measures["entrance_entropy"] = entrances.exact_entropy(run)[label]
        measures |= {f"{kind}_access": mass[kind] for kind in ("feasible", "infeasible", "other_text")}
    if "unit_probabilities" in run.tables:
        measures |= {f"predicted_{unit}_coverage": coverage.predicted(run, unit)[label] for unit in UNITS}
    counts = {
        "samples": len(samples),
        "correct": samples["correct"].sum(),
        "truncated": samples["truncated"].sum(),
        "no_entrance": samples["entrance"].isna().sum(),
        "no_first_calculation": samples["first_calculation"].isna().sum(),
        "correct_in_no_family": (samples["correct"] & samples["family"].isna()).sum(),
    }
    if "unit_probabilities" in run.tables:
        counts["correct_but_not_listed"] = (samples["correct"] & ~samples["listed"]).sum()
    return {
        "measures": {name: vars(mean(values)) for name, values in measures.items()},
        "counts": {name: int(count) for name, count in counts.items()},
        "failures": {reason: int(count) for reason, count in samples["reason"].value_counts().items()},
    }


def _attribution(run: Run) -> dict[str, Any]:
    whole = attribution.completeness(run)
    layers, roles = attribution.by_problem(run, "layer"), attribution.by_problem(run, "role")
    blocks = [layer for layer in layers if layer.isdigit()]
    other = layers.drop(columns=blocks).sum(axis=1)
    return {
        "metric": run.manifest["metric"],
        "total": whole.gap.estimate,
        "blocks": layers[blocks].mean().tolist(),
        "other": float(other.mean()),
        "relative_error": whole.relative_error,
        "converged": whole.converged,
        "most_steps": whole.most_steps,
        "intervals": {
            "total": vars(whole.gap),
            "blocks": [vars(mean(layers[block])) for block in blocks],
            "other": vars(mean(other)),
            "roles": {role: vars(mean(roles[role])) for role in roles},
        },
    }
