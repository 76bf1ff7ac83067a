"""Find a blend on some problems, confirm it by sampling on others, and save it only if it holds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from entrance_lens import folders
from entrance_lens.analysis import store
from entrance_lens.analysis.intervals import MIN_PROBLEMS, Estimate, mean
from entrance_lens.analysis.naming import UNIT_NAMES
from entrance_lens.analysis.store import BASE, RL
from entrance_lens.analysis.verdicts import Verdict, decide
from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, WeightBlend, branches
from entrance_lens.hooks.plan import Plan
from entrance_lens.models.checkpoint import Checkpoint, refuse_thickets, save
from entrance_lens.probes.arms import Arm, sampled_arms
from entrance_lens.probes.cases import Case, without_top_p
from entrance_lens.probes.free_case import free_cases
from entrance_lens.probes.metrics import Metric, exact
from entrance_lens.probes.reweighting import reweighted
from entrance_lens.probes.samples import draw_samples
from entrance_lens.probes.windows import paper_windows, thirds
from entrance_lens.progress import bar, say
from entrance_lens.studies.api import output_folder
from entrance_lens.studies.repair_search import Search, blend_arm
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.study import Study

PAPER_ALPHA = 0.5
REPAIR = "repair"


@dataclass(frozen=True)
class Row:
    """One blend's sampled results on the confirmation problems."""

    coverage: Estimate
    pass_at_1: Estimate
    pass_at_1_change: Estimate
    repair_leads_by: Estimate
    """The repair's coverage minus this one's."""


@dataclass(frozen=True)
class Repair:
    alphas: dict[str, float]
    rows: dict[str, Row]
    verdict: Verdict
    card: str
    """All of it, in Markdown."""

    @property
    def confirmed(self) -> bool:
        return self.verdict.verdict == "supported"


def repair(study: Study) -> Repair:
    out = output_folder(study)
    folders.check_folder(out, marker=None)
    resolved = resolve(study)
    refuse_thickets(*resolved.sources.values())
    study = resolved.study
    selection, cases = resolved.selection, resolved.cases()
    select, confirm = ([case for case in cases if (case.key in selection) == side] for side in (True, False))
    if len(confirm) < MIN_PROBLEMS:
        raise InputError(f"A third of the problems select and {MIN_PROBLEMS} must be left to confirm. Give 30 or more.")
    say("\n".join(line for line in resolved.describe() if not line.startswith("probes")))
    base, rl = map(resolved.load, (BASE, RL))

    search = Search(base, rl, *_measures(base, rl, select, resolved), resolved.unit, study.margin, len(confirm))
    uniform = search.best_uniform()
    best = search.improve(uniform)

    blocks = rl.network.blocks
    recipes = {"the paper's window": paper_windows(blocks)["paper"], "the last third": thirds(blocks)["late"]}
    arms = [
        repaired := blend_arm(REPAIR, base, rl, best.alphas),
        blend_arm(f"best uniform blend (alpha {uniform.alphas[0]:.3g})", base, rl, uniform.alphas),
        *(
            Arm(
                f"{name} (blocks {w[0]} to {w[-1]}, alpha {PAPER_ALPHA})",
                "",
                0.0,
                rl,
                [WeightBlend(base, branches(w), PAPER_ALPHA)],
            )
            for name, w in recipes.items()
        ),
        Arm("RL", "", 0.0, rl),
    ]
    covered, accuracy = _confirm(arms, confirm, resolved)
    rows = {
        name: Row(
            mean(covered[name]),
            mean(accuracy[name]),
            mean(accuracy[name] - accuracy["RL"]),
            mean(covered[REPAIR] - covered[name]),
        )
        for name in (arm.kind for arm in arms)
    }
    contrasts = {
        "coverage gained": covered[REPAIR] - covered["RL"],
        "pass@1 change plus the margin": accuracy[REPAIR] - accuracy["RL"] + study.margin,
    }
    verdict, alphas = decide(contrasts, len(cases)), dict(zip(search.layers, best.alphas.tolist(), strict=True))
    result = Repair(alphas, rows, verdict, _card(resolved, alphas, rows, verdict))
    if result.confirmed:
        _save(repaired, resolved, result, [case.key for case in confirm], out)
    return result


def _measures(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], resolved: Resolved
) -> tuple[Sequence[Case], dict[str, Metric], Sampling]:
    """What the search scores a blend by: exact sums, or in free reasoning reweighted samples."""
    study, sampling = resolved.study, resolved.sampling
    if resolved.task.format.finite:
        return cases, exact(study.samples), sampling
    say("Sampling the selection problems")
    tables = [
        draw_samples(checkpoint, cases, study.traces, sampling, study.seed)["samples"].assign(checkpoint=label)
        for label, checkpoint in ((BASE, base), (RL, rl))
    ]
    free = free_cases(cases, pd.concat(tables), (BASE, RL), study.traces)
    return free, reweighted(base, rl, free, study.samples, sampling), without_top_p(sampling)


def _confirm(arms: list[Arm], cases: list[Case], resolved: Resolved) -> tuple[pd.DataFrame, pd.DataFrame]:
    """[problem, arm]: sampled coverage and pass@1."""
    parts, study = [], resolved.study
    with bar("confirming by sampling", len(cases)) as advance:
        for chunk in np.array_split(np.arange(len(cases)), -(-len(cases) // 32)):
            own = [cases[index] for index in chunk.tolist()]
            parts.append(sampled_arms(arms, own, study.samples, resolved.sampling, study.seed)["arms"])
            advance(len(own))
    table = pd.concat(parts).pivot(index="problem", columns="kind")
    return table[resolved.unit], table["pass_at_1"]


def _card(resolved: Resolved, alphas: dict[str, float], rows: dict[str, Row], verdict: Verdict) -> str:
    study, sampling, selected = resolved.study, resolved.sampling, len(resolved.selection)
    outcome = "Confirmed" if verdict.verdict == "supported" else "Not confirmed"
    lines = [
        "# A blend of an RL checkpoint toward its base",
        "",
        f"RL: `{resolved.sources[RL].name}`. Base: `{resolved.sources[BASE].name}`.",
        "Each layer's weights are RL + alpha (base - RL):",
        "",
        f"| {' | '.join(alphas)} |",
        f"|{'---|' * len(alphas)}",
        f"| {' | '.join(f'{alpha:.2f}' for alpha in alphas.values())} |",
        "",
        f"The alphas were chosen on {selected} Countdown problems in the format `{resolved.task.format.name}`.",
        f"The results are from {study.samples} samples of each of {len(resolved.problems) - selected} others, at "
        f"temperature {sampling.temperature:g} and top-p {sampling.top_p:g},",
        "with 95% bootstrap intervals. No other task was measured.",
        "",
        f"| Blend | {UNIT_NAMES[resolved.unit]} coverage@{study.samples} | pass@1 | pass@1 against RL "
        "| Inside the margin | The repair's lead in coverage |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {row.coverage} | {row.pass_at_1} | {row.pass_at_1_change:+.3f} "
            f"| {'shown' if row.pass_at_1_change.low > -study.margin else 'not shown'} "
            f"| {'' if name == REPAIR else format(row.repair_leads_by, '+.3f')} |"
            for name, row in rows.items()
        ),
        "",
        f"{outcome}: the intervals must show a gain in coverage, and a cost in pass@1 of less than {study.margin:g}.",
    ]
    return "\n".join([*lines, verdict.reason]).rstrip() + "\n"


@torch.no_grad()
def _save(arm: Arm, resolved: Resolved, result: Repair, confirmed_on: list[str], out: Path) -> None:
    """Writes the blend into the RL model, which is not used afterwards. It is float32 if any part had to be."""
    rl, sampling = arm.recipient, resolved.sampling
    blended = Plan(rl, arm.edits, ()).network()
    if any(unit.dtype == torch.float32 for unit in blended.units.values()):
        rl.model.float()
    for site, unit in rl.network.units.items():
        unit.load_state_dict(blended.units[site].state_dict())
    rl.model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        top_k=0,
        eos_token_id=list(resolved.codec.end_ids),
        pad_token_id=resolved.codec.tokenizer.pad_token_id,
        **sampling.model_dump(),
    )
    record = {key: value for key, value in asdict(result).items() if key != "card"}
    folders.check_folder(out, marker=None)
    with folders.atomic(out.resolve()) as partial:
        save(rl.model, resolved.codec.tokenizer, partial)
        (partial / "README.md").write_text(result.card, encoding="utf-8")
        store.write_json(partial / "repair.json", resolved.manifest() | record | {"confirmed_on": confirmed_on})
