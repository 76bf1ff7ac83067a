"""Find a blend on some problems, confirm it by sampling on others, and save it only if it holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from entrance_lens import folders
from entrance_lens.analysis import unknown
from entrance_lens.analysis.arms import ALPHA
from entrance_lens.analysis.claim import Verdict, decide
from entrance_lens.analysis.groups import paper_windows, thirds
from entrance_lens.analysis.naming import UNIT_NAMES, sampling_words
from entrance_lens.engine.plan import Plan
from entrance_lens.errors import InputError
from entrance_lens.hooks import WeightBlend, branches, memory_budget
from entrance_lens.measuring.cases import Case, joined_tables, solution_table, split_cases
from entrance_lens.measuring.completions import draw_samples, with_more_tokens
from entrance_lens.measuring.interventions import Arm, sampled_arms
from entrance_lens.models.checkpoint import Checkpoint, refuse_thickets, save
from entrance_lens.pool import on_threads
from entrance_lens.progress import bar, say
from entrance_lens.runs import store
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import MIN_PROBLEMS, Estimate, mean, share
from entrance_lens.studies.record import study_manifest
from entrance_lens.studies.repair_search import Blend, Removal, Search, layers
from entrance_lens.studies.resolve import Resolved, resolve
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown.parser import Reason

REPAIR = "repair"


@dataclass(frozen=True)
class Row:
    """One blend's sampled results on the confirmation problems."""

    coverage: Estimate
    """Or pass@k, where no solutions are listed."""
    pass_at_1: Estimate
    pass_at_1_change: Estimate
    repair_leads_by: Estimate
    """The repair's coverage minus this one's."""


@dataclass(frozen=True)
class Repair:
    alphas: dict[str, float]
    """Those of the best blend, by layer."""
    rows: dict[str, Row]
    verdict: Verdict
    card: str
    """All of it, in Markdown."""
    removal: Removal | None = None
    """The repair, if it beat that blend."""

    @property
    def confirmed(self) -> bool:
        return self.verdict.verdict == "supported"


def repair(study: Study) -> Repair:
    out = study.folder
    folders.check_folder(out, marker=None)
    resolved = resolve(study)
    refuse_thickets(*resolved.sources.values())
    study = resolved.study
    measure = _measure(resolved)
    select, confirm = split_cases(resolved.cases())
    if len(confirm) < MIN_PROBLEMS:
        raise InputError(f"A third of the problems select and {MIN_PROBLEMS} must be left to confirm. Give 30 or more.")
    say("\n".join(line for line in resolved.describe() if not line.startswith("probes")))
    base, rl = map(resolved.load, (BASE, RL))

    with memory_budget(study.memory), on_threads(study.choose_threads()):
        resolved = _with_settled_limit(resolved, {BASE: base, RL: rl}, select)
        uniform, best, removal, removal_wins = Search(base, rl, resolved, measure).best()
        blend = best.arm("the best blend", base, rl)
        removed = removal.arm(str(removal), base, rl)
        winner, runner_up = (removed, blend) if removal_wins else (blend, removed)
        repaired = replace(winner, kind=REPAIR)
        arms = [repaired, runner_up, *_rivals(base, rl, uniform)]
        drawn = _confirm(arms, confirm, resolved)

    covered, accuracy = _outcomes(drawn, measure)
    rows = {
        name: Row(
            share(covered[name]),
            share(accuracy[name]),
            mean(accuracy[name] - accuracy["RL"]),
            mean(covered[REPAIR] - covered[name]),
        )
        for name in (arm.kind for arm in arms)
    }
    verdict = _verdict(drawn, resolved, measure)
    alphas = dict(zip(layers(rl), best.alphas, strict=True))
    chosen = removal if removal_wins else None
    result = Repair(alphas, rows, verdict, repair_card(resolved, chosen or alphas, rows, verdict), chosen)
    if result.confirmed:
        _save(repaired, resolved, result, [case.key for case in confirm], out)
    return result


def _verdict(drawn: Run, resolved: Resolved, measure: str) -> Verdict:
    """A repair is confirmed only if it would be however the samples that are cut off or not graded ended."""

    def judged(run: Run) -> Verdict:
        covered, accuracy = _outcomes(run, measure)
        contrasts = {
            f"{diversity_word(resolved)} gained": covered[REPAIR] - covered["RL"],
            "pass@1 change plus the margin": accuracy[REPAIR] - accuracy["RL"] + resolved.study.margin,
        }
        return decide(contrasts, len(resolved.problems))

    verdict = judged(drawn)
    extremes = unknown.extremes(drawn, "arm_samples", f"kind == {REPAIR!r}")
    if verdict.verdict == "inconclusive" or all(judged(run).verdict == verdict.verdict for run in extremes):
        return verdict
    reason = "It depends on how the samples that are cut off or not graded would end."
    return replace(verdict, verdict="inconclusive", reason=reason)


def _outcomes(drawn: Run, measure: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """[problem, arm]: the measure and pass@1."""
    table = drawn.table("arms").pivot(index="problem", columns="kind")
    return table[measure], table["pass_at_1"]


def _with_settled_limit(resolved: Resolved, pair: Mapping[str, Checkpoint], cases: Sequence[Case]) -> Resolved:
    """Without a budget, the length limit that a study of these problems would reach."""
    if resolved.length.is_budget:
        return resolved
    count = resolved.study.samples
    seed = resolved.study.seed
    drawn = {label: draw_samples(model, cases, count, resolved.sampling, seed) for label, model in pair.items()}
    while True:
        samples = {label: tables["samples"] for label, tables in drawn.items()}
        higher = resolved.length.next_limit(resolved.sampling.max_new_tokens, samples)
        if higher is None:
            return resolved
        resolved = resolved.with_limit(higher)
        drawn = {label: with_more_tokens(drawn[label], pair[label], cases, resolved.sampling, seed) for label in pair}


def _rivals(base: Checkpoint, rl: Checkpoint, uniform: Blend) -> Iterator[Arm]:
    yield uniform.arm(f"best uniform blend (alpha {uniform.alphas[0]:.3g})", base, rl)
    blocks = rl.network.blocks
    for name, window in {
        "the paper's window": paper_windows(blocks)["paper"],
        "the last third": thirds(blocks)["late"],
    }.items():
        title = f"{name} (blocks {window[0]} to {window[-1]}, alpha {ALPHA})"
        yield Arm.named(title, rl, [WeightBlend(base, branches(window), ALPHA)])
    yield Arm.named("RL", rl)


def _measure(resolved: Resolved) -> str:
    """What a repair is to raise: coverage in the study's unit or, where no solutions are listed, pass@k."""
    if resolved.enumerable:
        return resolved.unit
    if resolved.task.judge(resolved.problems[0], "").reason == Reason.NOT_VERIFIED:
        raise InputError("A repair must keep pass@1, and this task has no verifier. Give it a `correct` method.")
    if resolved.study.samples < 2:
        raise InputError("With one sample a problem, pass@k is pass@1 and there is nothing to repair. Add --samples.")
    return "pass_at_k"


def _confirm(arms: list[Arm], cases: list[Case], resolved: Resolved) -> Run:
    """The arms' samples and outcomes, as a run that is not stored."""
    parts = []
    study = resolved.study
    with bar("confirming by sampling", len(cases)) as advance:
        for chunk in np.array_split(np.arange(len(cases)), -(-len(cases) // 32)):
            some = [cases[index] for index in chunk.tolist()]
            parts.append(sampled_arms(arms, some, study.samples, resolved.sampling, study.seed))
            advance(len(some))
    tables = joined_tables(parts)
    return Run(Path(), {"study": {"unit": resolved.unit}, "tables": []}, tables | {"solutions": solution_table(cases)})


@torch.no_grad()
def _save(arm: Arm, resolved: Resolved, result: Repair, confirmed_on: list[str], out: Path) -> None:
    """Writes the blend into the RL model, which is not used afterwards."""
    rl = arm.recipient
    sampling = resolved.sampling
    for edit in arm.edits:
        assert isinstance(edit, WeightBlend)
        # A few sites at a time, so that no second model is held. Those outside the blocks may be tied to each other.
        for block in {site.block for site in edit.sites}:
            sites = [site for site in edit.sites if site.block == block]
            blended = Plan(rl, [replace(edit, sites=sites)], ()).network()
            for site in sites:
                rl.network.units[site].load_state_dict(blended.units[site].state_dict())
    rl.model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        eos_token_id=list(resolved.codec.end_ids),
        pad_token_id=resolved.codec.tokenizer.pad_token_id,
        **sampling.model_dump() | {"top_k": sampling.top_k or 0},
    )
    record = {key: value for key, value in asdict(result).items() if key != "card"}
    folders.check_folder(out, marker=None)
    with folders.atomic(out.resolve()) as partial:
        save(rl.model, resolved.codec.tokenizer, partial)
        (partial / "README.md").write_text(result.card, encoding="utf-8")
        store.write_json(partial / "repair.json", study_manifest(resolved) | record | {"confirmed_on": confirmed_on})


def diversity_word(resolved: Resolved) -> str:
    return "coverage" if resolved.enumerable else f"pass@{resolved.study.samples}"


def _recipe(made: dict[str, float] | Removal) -> list[str]:
    if isinstance(made, Removal):
        return [f"In each weight matrix, RL's change from the base has {made}. That beat the best blend."]
    return [
        "Each layer's weights are RL + alpha (base - RL):",
        "",
        f"| {' | '.join(made)} |",
        f"|{'---|' * len(made)}",
        f"| {' | '.join(f'{alpha:.2f}' for alpha in made.values())} |",
    ]


def repair_card(resolved: Resolved, made: dict[str, float] | Removal, rows: dict[str, Row], verdict: Verdict) -> str:
    study = resolved.study
    sampling = resolved.sampling
    selected = len(resolved.problems[::3])
    outcome = "Confirmed" if verdict.verdict == "supported" else "Not confirmed"
    word = diversity_word(resolved)
    measure = f"{UNIT_NAMES[resolved.unit]} coverage@{study.samples}" if resolved.enumerable else word

    def against_rl(name: str, change: Estimate) -> str:
        return "|" if name == "RL" else f"{change:+.3f} | {'shown' if change.low > -study.margin else 'not shown'}"

    lines = [
        "# A blend of an RL checkpoint toward its base",
        "",
        f"RL: `{resolved.sources[RL].name}`. Base: `{resolved.sources[BASE].name}`.",
        *_recipe(made),
        "",
        f"It was chosen on {selected} problems in the format `{resolved.task.format.name}`.",
        f"The results are from {study.samples} samples of each of {len(resolved.problems) - selected} others, at "
        f"{sampling_words(sampling.model_dump())},",
        "with 95% bootstrap intervals. No other task was measured.",
        "",
        f"| Blend | {measure} | pass@1 | pass@1 against RL | Inside the margin | The repair's lead in {word} |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {row.coverage} | {row.pass_at_1} | {against_rl(name, row.pass_at_1_change)} "
            f"| {'' if name == REPAIR else format(row.repair_leads_by, '+.3f')} |"
            for name, row in rows.items()
        ),
        "",
        f"{outcome}: the intervals must show a gain in {word}, and a cost in pass@1 of less than {study.margin:g}.",
    ]
    return "\n".join([*lines, verdict.reason]).rstrip() + "\n"
