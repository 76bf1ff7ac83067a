"""The contents of summary.json."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from entrance_lens.analysis.claims.caveats import caveats
from entrance_lens.analysis.claims.claims import CLAIMS, verdicts, wording
from entrance_lens.analysis.claims.questions import QUESTIONS, question
from entrance_lens.analysis.claims.supporting_evidence import beside
from entrance_lens.analysis.claims.verdicts import Verdict
from entrance_lens.analysis.maps import against_control, attribution, layer_map, swaps
from entrance_lens.analysis.measures import (
    attempts,
    coverage,
    entrances,
    judgement,
    preambles,
    sharpening,
    training_probes,
    unknown,
    votes,
)
from entrance_lens.analysis.measures.pass_curve import curve_entries
from entrance_lens.analysis.naming import labels_by_pattern
from entrance_lens.analysis.statistics.estimators import label_entropies
from entrance_lens.analysis.statistics.intervals import Estimate, mean, ratio, share
from entrance_lens.report.findings.overview import findings, findings_alone
from entrance_lens.report.summaries.changes import summarise_changes
from entrance_lens.runs.control import control_run
from entrance_lens.runs.store import Run, is_alone
from entrance_lens.tasks.task import UNITS

COVER_LEVELS = (0.2, 0.5, 0.8)
"""Cover@tau is the share of problems that are solved in at least tau of their samples."""


def summarise(run: Run) -> dict[str, Any]:
    if is_alone(run):
        return {"claims": {}, "findings": findings_alone(run), "checkpoints": checkpoint_summaries(run)}
    loss = judgement.loss(run)
    summary = {
        "claims": claim_summaries(run),
        "findings": findings(run),
        "coverage_loss": {"unit": run.manifest["study"]["unit"], "status": loss.status, **vars(loss.gap)},
        "checkpoints": checkpoint_summaries(run),
        "pass_at_k_curve": curve_entries(run),
        "map": layer_map.summary(run),
        "attribution": _attribution(run) if "attribution" in run.tables else None,
        **training_probes.entries(run),
    }
    if attribution.TRACE_MAP in run.tables:
        summary["trace_attribution"] = _attribution(run, attribution.TRACE_MAP)
    if swaps.TABLE in run.tables:
        summary["swaps"] = {outcome: _swaps(run, outcome) for outcome in swaps.judged_outcomes(run)}
    if "crossed_access" in run.tables:
        parts, of_entropy = preambles.split(run), preambles.entropy_split(run)
        summary["loss_split"] = {name: vars(mean(parts[name])) for name in parts}
        summary["preamble_share"] = vars(ratio(of_entropy["preamble"], of_entropy.sum(axis=1)))
    if sharpening.is_measured(run):
        explained = {name: vars(value) for name, value in sharpening.explained(run).items()}
        summary["sharpening"] = {"temperature": sharpening.best_temperature(run), **explained}
    if control := control_run(run):
        summary["control"] = {
            "name": run.manifest["control"],
            "verdicts": {name: found.verdict for name, found in verdicts(control).items()},
            "map": {outcome: asdict(found) for outcome, found in against_control.maps(run).items()},
        }
    if changes := summarise_changes(run):
        summary["changes"] = changes
    if "likelihood" in run.tables:
        summary["shift_ratios"] = {name: vars(value) for name, value in entrances.shift_ratios(run).items()}
    return summary


def _swaps(run: Run, outcome: str) -> dict[str, Any]:
    found = swaps.swapped(run, outcome)
    parts = {name: vars(mean(getattr(found, name))) for name in ("gap", "by_the_map", "in_rl", "in_base", "both_ways")}
    return {"blocks": list(found.blocks), "agreement": found.agreement, **parts}


def claim_summaries(run: Run) -> dict[str, Any]:
    return {name: _claim(run, name) for name in CLAIMS}


def checkpoint_summaries(run: Run) -> list[dict[str, Any]]:
    return [entry | _checkpoint(run, entry["label"]) for entry in run.manifest["checkpoints"]]


def claim_entry(found: Verdict, rule: str, figure: str, shown: Mapping[str, Estimate] = {}) -> dict[str, Any]:
    return {
        "verdict": found.verdict,
        **vars(found.effect),
        "contrast": found.contrast,
        "rule": rule,
        "reason": found.reason,
        "problems_to_settle": found.problems_to_settle,
        "figure": f"figures/{figure}.png" if found.contrasts else None,
        "contrasts": {label: vars(estimate) for label, estimate in found.contrasts.items()},
        "p_values": found.p_values,
        "caveats": [],
        "question": rule,
        "effects": {label: vars(estimate) for label, estimate in found.contrasts.items()},
        "beside": {label: vars(estimate) for label, estimate in shown.items()},
    }


def _claim(run: Run, name: str) -> dict[str, Any]:
    found, claim = verdicts(run)[name], CLAIMS[name]
    shown = beside(run).get(name, {}) if found.contrasts else {}
    flagged = [caveat for caveat, names in caveats(run).items() if name in names] if found.contrasts else []
    return claim_entry(found, claim.rule.format(**wording(run)), claim.figure, shown) | {
        "caveats": flagged,
        "question": question(run, name),
        "effects": {label: vars(own) for label, own in QUESTIONS[name].effects(run).items()} if found.contrasts else {},
    }


def measures_by_problem(run: Run, label: str) -> dict[str, pd.Series]:
    own = "checkpoint == @label"
    samples, labels = run.table("samples").query(own), entrances.label_entropy(run).query(own)
    measures = {
        "pass_at_1": coverage.sampled(run, "pass", 1)[label],
        "pass_at_n": coverage.sampled(run, "pass")[label],
        **{f"{unit}_coverage": coverage.sampled(run, unit)[label] for unit in UNITS if coverage.enumerated(run)},
        "first_calculation_entropy": labels["plug_in"],
        "first_calculation_entropy_corrected": labels["corrected"],
        "first_calculation_entropy_among_correct": labels["among_correct"],
    }
    if not coverage.verified(run):
        measures = {name: values for name, values in measures.items() if "pass" not in name and "correct" not in name}
    else:
        accuracy = measures["pass_at_1"].dropna()
        measures |= {f"cover_at_{tau}": (accuracy >= tau - 1e-9).astype(float) for tau in COVER_LEVELS}
    if entrances.has_solving_openings(run):
        measures["solving_family_coverage"] = entrances.solving_family_coverage(run)[label]
    if attempts.has_retries(run):
        measures["first_attempt_coverage"] = attempts.first_attempt_coverage(run)[label]
    if votes.are_cast(run):
        measures["majority_vote"] = votes.majority(run)[label]
    measures["sampled_entrance_entropy"] = label_entropies(samples, ["problem"], "entrance")["corrected"]
    measures["no_entrance_rate"] = samples["entrance"].isna().groupby(samples["problem"]).mean()
    if "entrance_step" in samples:
        measures |= dict(preambles.habits(run).loc[label].items())
    if labels_by_pattern(run):
        measures = {name: values for name, values in measures.items() if not name.startswith("first_calculation")}
    if "access" in run.tables:
        measures["entrance_entropy"] = entrances.exact_entropy(run)[label]
    if "access" in run.tables and coverage.has_texts(run):
        mass = entrances.entrance_mass(run).query(own)
        measures |= {f"{kind}_access": mass[kind] for kind in ("feasible", "infeasible", "other_text")}
    if "unit_probabilities" in run.tables:
        measures |= {f"predicted_{unit}_coverage": coverage.predicted(run, unit)[label] for unit in UNITS}
    return measures


def _checkpoint(run: Run, label: str) -> dict[str, Any]:
    samples, measures = run.table("samples").query("checkpoint == @label"), measures_by_problem(run, label)
    counts = {
        "samples": len(samples),
        "correct": samples["correct"].sum(),
        "truncated": samples["truncated"].sum(),
        "unknown": unknown.flags(samples).sum(),
        "no_entrance": samples["entrance"].isna().sum(),
        "no_first_calculation": samples["first_calculation"].isna().sum(),
    }
    if labels_by_pattern(run):
        del counts["no_first_calculation"]
    if coverage.enumerated(run):
        listed = samples["problem"].isin(run.table("solutions")["problem"].unique())
        counts["correct_in_no_family"] = (samples["correct"] & samples["family"].isna() & listed).sum()
    if run.manifest["study"].get("pooled"):
        counts["correct_but_unnamed"] = (samples["correct"] & samples["canonical"].isna()).sum()
    if "unit_probabilities" in run.tables:
        counts["correct_but_not_listed"] = (samples["correct"] & ~samples["listed"]).sum()
    return {
        "measures": {name: vars(share(values)) for name, values in measures.items()},
        "counts": {name: int(count) for name, count in counts.items()},
        "roles": {position: vars(found) for position, found in attempts.token_shares(run).get(label, {}).items()},
        "failures": {reason: int(count) for reason, count in samples["reason"].value_counts().items()},
    }


def _attribution(run: Run, name: str = attribution.MAP) -> dict[str, Any]:
    whole = attribution.completeness(run, name)
    layers, roles = attribution.by_problem(run, "layer", name), attribution.by_problem(run, "role", name)
    blocks = [layer for layer in layers if layer.isdigit()]
    other = layers.drop(columns=blocks).sum(axis=1)
    return {
        "metric": run.manifest["metric" if name == attribution.MAP else "trace_metric"],
        "total": whole.gap.estimate,
        "blocks": layers[blocks].mean().tolist(),
        "other": float(other.mean()),
        "relative_error": whole.relative_error,
        "converged": whole.converged,
        "most_steps": whole.most_steps,
        **({"note": run.retired[name]} if name in run.retired else {}),
        "intervals": {
            "total": vars(whole.gap),
            "blocks": [vars(attribution.part(run, layers[block], name)) for block in blocks],
            "other": vars(attribution.part(run, other, name)),
            "roles": {role: vars(attribution.part(run, roles[role], name)) for role in roles},
        },
    }
