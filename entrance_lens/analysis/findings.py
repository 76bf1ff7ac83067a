"""What a run found, in plain sentences. Every number and every verb is chosen from the tables."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis import arms, attribution, coverage, entrances, preambles, training_probes
from entrance_lens.analysis.beside import matched_baselines
from entrance_lens.analysis.claims import wording
from entrance_lens.analysis.estimators import label_entropies
from entrance_lens.analysis.intervals import MIN_PROBLEMS, mean, ratio
from entrance_lens.analysis.naming import coverage_name, entropy_name, layer_name, metric_name, split_name, words
from entrance_lens.analysis.store import BASE, RL, Run
from entrance_lens.tasks.roles import ENTRANCE, Role


def findings(run: Run) -> list[str]:
    found = ["The base and the RL checkpoint have identical weights."] if run.manifest.get("identical") else []
    found += accuracy_and_coverage(run)
    if "access" in run.tables:
        found.append(_change("Entrance entropy (nats)", entrances.exact_entropy(run)))
    if "entrance_step" in run.table("samples"):
        found += _free_reasoning(run)
    if "attribution" in run.tables:
        found += _attribution(run)
        found += _checks_on_the_map(run)
    if attribution.TRACE_MAP in run.tables:
        found += _trace_attribution(run)
    if "likelihood" in run.tables:
        found.append(_shift(run))
    if "blend" in arms.kinds(run) and coverage.loss(run).status == "shown":
        found += _baselines(run)
    return [*found, *training_probes.sentences(run)]


def _change(name: str, values: pd.DataFrame) -> str:
    values = coverage.paired(values)
    change = mean(-coverage.gap(values))
    if not change.n:
        return f"{name[0].upper()}{name[1:]} is not defined: no problem has a value in both checkpoints."
    clear = change.n >= MIN_PROBLEMS and change.excludes_zero
    verb = "goes" if not clear else "rises" if change.estimate > 0 else "falls"
    return (
        f"{name[0].upper()}{name[1:]} {verb} from {values[BASE].mean():.3f} in the base to {values[RL].mean():.3f} "
        f"after RL, a change of {change:+.3f}{'' if clear else ', which these problems do not establish'}."
    )


def accuracy_and_coverage(run: Run) -> Iterator[str]:
    loss, study = coverage.loss(run), run.manifest["study"]
    accuracy = coverage.sampled(run, "pass", 1)
    if loss.status == "barely_solved":
        weak = accuracy[[BASE, RL]].mean().max() < 0.25
        yield (
            f"{'These checkpoints barely solve the task' if weak else 'Too few samples were drawn'}: pass@1 is "
            f"{mean(accuracy[BASE])} in the base and {mean(accuracy[RL])} in the RL checkpoint, and neither solves "
            f"more than {loss.solved_twice} of {loss.gap.n} problems twice in {study['samples']} samples. "
            "No claim is made about coverage."
        )
        return
    if coverage.verified(run):
        for k in dict.fromkeys([1] if coverage.enumerated(run) else [1, study["samples"]]):
            yield _change(f"pass@{k}", coverage.sampled(run, "pass", k)).replace("Pass@", "pass@")
    yield _change(coverage_name(run), coverage.sampled(run, study["unit"]))
    if not coverage.enumerated(run):
        return
    if loss.status == "too_few_problems":
        yield f"With fewer than {MIN_PROBLEMS} problems, no claim is made about coverage."
    if study["unit"] != "distinct":
        yield _change(coverage_name(run, "distinct"), coverage.sampled(run, "distinct"))
    lost, lost_in_any_order = (coverage.gap(coverage.sampled(run, unit)) for unit in ("family", "any_order"))
    if loss.status == "shown" and mean(lost).low > 0:
        yield (
            f"Reordering alone accounts for {ratio(lost - lost_in_any_order, lost):.0%} of the lost family coverage: "
            "the family is no longer written, but a solution that it writes is still found under another opening."
        )


def _free_reasoning(run: Run) -> Iterator[str]:
    habits, samples = preambles.habits(run), run.table("samples")
    missing = samples["entrance"].isna().groupby(samples["checkpoint"]).agg(["sum", "size"])
    yield (
        f"No entrance is found in {missing.loc[BASE, 'sum']:,} of the base's {missing.loc[BASE, 'size']:,} samples, "
        f"and in {missing.loc[RL, 'sum']:,} of RL's. They retry in {mean(habits.loc[BASE, 'retry_rate']):.0%} and "
        f"{mean(habits.loc[RL, 'retry_rate']):.0%} of their samples."
    )
    if "switch_rate" in habits and coverage.loss(run).status != "barely_solved":
        yield (
            f"Of the correct samples, {mean(habits.loc[BASE, 'switch_rate']):.0%} in the base and "
            f"{mean(habits.loc[RL, 'switch_rate']):.0%} after RL end in a solution that their entrance cannot write."
        )
    measurable = "crossed_access" in run.tables and coverage.loss(run).status != "barely_solved"
    if measurable and len(parts := preambles.split(run)):
        total = parts.sum(axis=1)
        clear = len(parts) >= MIN_PROBLEMS and mean(total).excludes_zero
        told = [f"{ratio(parts[name], total):.0%}" if clear else f"{mean(parts[name]):+.3f}" for name in parts]
        yield (
            f"Crossing both models with both sets of preambles gives a gap in {split_name(run)} of {mean(total):+.3f}. "
            f"The preamble carries {told[0]} of it, {'and ' * (len(told) < 3)}the choice of entrance {told[1]}"
            + (f", and what follows it {told[2]}." if len(told) > 2 else ".")
        )


def _trace_attribution(run: Run) -> Iterator[str]:
    whole = attribution.completeness(run, attribution.TRACE_MAP)
    yield f"Over whole traces, the gap in {metric_name(run, attribution.TRACE_MAP)} is {whole.gap:+.3f}."
    yield from _convergence(run, whole)
    yield from _margins(run, whole.gap.excludes_zero, attribution.TRACE_MAP)


def _convergence(run: Run, whole: attribution.Completeness) -> Iterator[str]:
    if not whole.converged:
        yield (
            f"Warning: after {whole.most_steps} integration steps the cells still miss the gap by "
            f"{whole.relative_error:.1%} per problem. Treat the map as rough."
            + ("" if run.manifest["study"]["dtype"] == "float32" else " Rounding may be why: try --dtype float32.")
        )


def _attribution(run: Run) -> Iterator[str]:
    whole, name = attribution.completeness(run), metric_name(run)
    sampled = mean(coverage.gap(coverage.sampled(run, run.manifest["study"]["unit"])))
    if not coverage.enumerated(run):
        yield (
            f"The attributed gap in {name}, with the preambles held fixed, is {whole.gap:+.3f}, beside a sampled gap "
            f"in {entropy_name(run)} of {sampled:+.3f}."
        )
    elif run.manifest["metric"] == "entropy":
        asked = run.manifest["study"]["attribute"] == "entropy"
        drawn = label_entropies(run.table("samples"), ["problem", "checkpoint"], "entrance")
        yield (
            f"{'As asked' if asked else 'As no loss of coverage is shown'}, the change in entrance entropy is "
            f"attributed instead of coverage. Its gap, base minus RL, is {whole.gap:+.3f} nats, beside a sampled gap "
            f"of {mean(coverage.gap(drawn['corrected'].unstack())):+.3f}."
        )
    else:
        yield f"The attributed gap in {name} is {whole.gap:+.3f}, beside a sampled gap of {sampled:+.3f}."
    if attribution.explains_too_little(run):
        yield (
            f"The choice of entrance explains under half of the sampled gap, so draw no conclusion about "
            f"{wording(run)['measure']} from this map."
        )
    yield from _convergence(run, whole)
    if not (top := attribution.top_cells(run)).empty:
        yield from _margins(run, shares=whole.gap.excludes_zero)
        layer, role = top.iloc[0][["layer", "role"]]
        here = "layer == @layer and role == @role"
        sentence = (
            f"The largest cell ({layer_name(layer)}, {words(role)}) is "
            f"{mean(attribution.cells(run).query(here)['value']):+.3f}"
        )
        if "cell_swaps" in run.tables:
            sentence += f". Swapping that cell alone gives {mean(run.table('cell_swaps').query(here)['effect']):+.3f}"
        yield f"{sentence}."


def _margins(run: Run, shares: bool, name: str = attribution.MAP) -> Iterator[str]:
    """Shares of a gap that may be zero would mean nothing, so they are then given as amounts."""
    roles, layers = attribution.by_problem(run, "role", name), attribution.by_problem(run, "layer", name)
    total = layers.sum(axis=1)

    def part(values: pd.Series) -> str:
        return f"{ratio(values, total):.0%}" if shares else f"{mean(values):+.3f}"

    roles = roles.reindex(columns=list(Role), fill_value=0.0)
    later = roles.drop(columns=[*ENTRANCE, Role.PROMPT, Role.PREAMBLE]).sum(axis=1)
    yield (
        f"Of that gap, the entrance's positions carry {part(roles[list(ENTRANCE)].sum(axis=1))}, the positions "
        f"before it {part(roles[Role.PROMPT] + roles[Role.PREAMBLE])}"
        + (f", and the positions after it {part(later)}." if later.any() else ".")
        + (f" The openings of retries alone carry {part(roles[Role.RETRY])}." if roles[Role.RETRY].any() else "")
    )
    blocks = layers[[layer for layer in layers if layer.isdigit()]]
    largest = blocks.mean().abs().sort_values(ascending=False, kind="stable").index[:3]
    yield (
        f"By layer, the largest parts are {', '.join(f'{part(blocks[b])} in block {b}' for b in largest)}. "
        f"The embedding, final norm and unembedding carry {part(total - blocks.sum(axis=1))}."
    )


def _checks_on_the_map(run: Run) -> Iterator[str]:
    if "weights" in run.tables and (factor := attribution.sharpening(run)):
        yield f"This is sharpening in the unembedding: its weights are the base's, rescaled by {factor:.2f}."
    if "shapley" in run.tables:
        table = attribution.shapley_check(run)
        differences = [
            f"{row.group} ({row.estimate:+.3f} against the map's {row.estimate_map:+.3f})"
            for row in table[table["disagree"]].itertuples()
        ]
        yield (
            f"Exact Shapley values disagree with the map on {', '.join(differences)}."
            if differences
            else f"Exact Shapley values over {len(table)} groups of layers show no clear disagreement with the map."
        )


def _baselines(run: Run) -> Iterator[str]:
    """A supported `late_layers` says that late blocks beat other blocks. Something simpler may beat them all."""
    for name, leads in matched_baselines(run).items():
        covered, accuracy = (mean(-lead) for lead in leads)
        if covered.n >= MIN_PROBLEMS and covered.low > 0:
            yield (
                f"At the nearest pass@1, {name} has more {wording(run)['measure']} than the late blend: "
                f"{covered:+.3f}, with a difference in pass@1 of {accuracy:+.3f}."
            )


def _shift(run: Run) -> str:
    per_token = entrances.shift_by_group(run)["per_token"]
    retry = mean(per_token["first_retry"])
    return (
        f"From base to RL, the negative log-likelihood of the enumerated solutions shifts by "
        f"{mean(per_token['entrance']):+.2f} nats a token at the entrance, {mean(per_token['later_choices']):+.2f} at "
        f"later choices, and {mean(per_token['all_later']):+.2f} over all later tokens."
        + (f" At the first retry's opening it shifts by {retry:+.2f}." if retry.n else "")
    )
