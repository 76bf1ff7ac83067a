"""Find a blend on some problems, confirm it by sampling on others, and save it only if it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from entrance_lens import folders
from entrance_lens.analysis import store
from entrance_lens.analysis.constants import ALPHA
from entrance_lens.analysis.intervals import MIN_PROBLEMS, mean, share
from entrance_lens.analysis.store import BASE, RL
from entrance_lens.analysis.verdicts import Verdict, decide
from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, WeightBlend, branches, memory_budget
from entrance_lens.hooks.plan import Plan
from entrance_lens.models.checkpoint import Checkpoint, refuse_thickets, save
from entrance_lens.probes.arms import Arm, sampled_arms
from entrance_lens.probes.cases import Case, without_top_p
from entrance_lens.probes.free_case import sampled_cases
from entrance_lens.probes.metrics import Metric, exact
from entrance_lens.probes.reweighting import reweighted
from entrance_lens.probes.windows import paper_windows, thirds
from entrance_lens.progress import bar, say
from entrance_lens.studies.manifest import study_manifest
from entrance_lens.studies.repair_card import REPAIR, Row, repair_card
from entrance_lens.studies.repair_search import Search, blend_arm
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.study import Study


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
    out = study.folder
    folders.check_folder(out, marker=None)
    resolved = resolve(study)
    refuse_thickets(*resolved.sources.values())
    study = resolved.study
    select, confirm = resolved.split(resolved.cases())
    if len(confirm) < MIN_PROBLEMS:
        raise InputError(f"A third of the problems select and {MIN_PROBLEMS} must be left to confirm. Give 30 or more.")
    say("\n".join(line for line in resolved.describe() if not line.startswith("probes")))
    base, rl = map(resolved.load, (BASE, RL))

    with memory_budget(study.memory):
        search = Search(base, rl, *_measures(base, rl, select, resolved), resolved.unit, study.margin, len(confirm))
        uniform = search.best_uniform()
        best = search.improve(uniform)
        repaired = blend_arm(REPAIR, base, rl, best.alphas)
        arms = [repaired, *_rivals(base, rl, uniform.alphas)]
        covered, accuracy = _confirm(arms, confirm, resolved)

    rows = {
        name: Row(
            share(covered[name]),
            share(accuracy[name]),
            mean(accuracy[name] - accuracy["RL"]),
            mean(covered[REPAIR] - covered[name]),
        )
        for name in (arm.kind for arm in arms)
    }
    contrasts = {
        "coverage gained": covered[REPAIR] - covered["RL"],
        "pass@1 change plus the margin": accuracy[REPAIR] - accuracy["RL"] + study.margin,
    }
    verdict, alphas = (
        decide(contrasts, len(resolved.problems)),
        dict(zip(search.layers, best.alphas.tolist(), strict=True)),
    )
    result = Repair(alphas, rows, verdict, repair_card(resolved, alphas, rows, verdict))
    if result.confirmed:
        _save(repaired, resolved, result, [case.key for case in confirm], out)
    return result


def _rivals(base: Checkpoint, rl: Checkpoint, uniform: np.ndarray) -> Iterator[Arm]:
    yield blend_arm(f"best uniform blend (alpha {uniform[0]:.3g})", base, rl, uniform)
    blocks = rl.network.blocks
    for name, own in {
        "the paper's window": paper_windows(blocks)["paper"],
        "the last third": thirds(blocks)["late"],
    }.items():
        title = f"{name} (blocks {own[0]} to {own[-1]}, alpha {ALPHA})"
        yield Arm.named(title, rl, [WeightBlend(base, branches(own), ALPHA)])
    yield Arm.named("RL", rl)


def _measures(
    base: Checkpoint, rl: Checkpoint, cases: Sequence[Case], resolved: Resolved
) -> tuple[Sequence[Case], dict[str, Metric], Sampling]:
    """What the search scores a blend by: exact sums, or in free reasoning reweighted samples."""
    study, sampling = resolved.study, resolved.sampling
    if resolved.task.format.finite:
        return cases, exact(study.samples), sampling
    say("Sampling the selection problems")
    free = sampled_cases({BASE: base, RL: rl}, cases, study.traces, study.traces, sampling, study.seed)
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
        store.write_json(partial / "repair.json", study_manifest(resolved) | record | {"confirmed_on": confirmed_on})
