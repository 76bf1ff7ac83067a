"""What the map by block and role found, in plain sentences."""

from collections.abc import Iterator

import pandas as pd

from entrance_lens.analysis.maps import attribution
from entrance_lens.analysis.measures import coverage, judgement
from entrance_lens.analysis.naming import layer_name, metric_name, role_name
from entrance_lens.analysis.statistics.contrasts import clear_leader
from entrance_lens.analysis.statistics.estimators import label_entropies
from entrance_lens.analysis.statistics.intervals import MIN_PROBLEMS, mean, ratio
from entrance_lens.runs.store import Run
from entrance_lens.tasks.roles import ENTRANCE, Role


def _convergence(run: Run, whole: attribution.Completeness) -> Iterator[str]:
    if not whole.converged:
        yield (
            f"Warning: after {whole.most_steps} integration steps the cells still miss the gap by "
            f"{whole.relative_error:.1%} per problem. Treat the map as rough."
            + ("" if run.manifest["study"]["dtype"] == "float32" else " Rounding may be why: try --dtype float32.")
        )


def main_map(run: Run) -> Iterator[str]:
    whole, study = attribution.completeness(run), run.manifest["study"]
    if run.manifest["metric"] == "coverage":
        sampled = mean(coverage.gap(coverage.sampled(run, study["unit"])))
        yield f"The attributed gap in {metric_name(run)}, base minus RL, is {whole.gap:+.3f}, beside a sampled gap of {sampled:+.3f}."
    elif run.manifest["metric"] == "own":
        yield f"The attributed gap in {metric_name(run)}, base minus RL, is {whole.gap:+.3f}."
    else:
        drawn = label_entropies(run.table("samples"), ["problem", "checkpoint"], "entrance")
        yield (
            f"{_why_entropy(run)} Its gap, base minus RL, is {whole.gap:+.3f} nats, beside a sampled gap of "
            f"{mean(coverage.gap(drawn['corrected'].unstack())):+.3f}."
        )
    if whole.too_small:
        yield "That gap is too small to attribute."
        return
    yield from _convergence(run, whole)
    is_established = whole.gap.excludes_zero
    if run.manifest["metric"] == "coverage":
        is_established &= judgement.is_established(run, study["unit"]) or judgement.loss(run).gap.n < MIN_PROBLEMS
    if not attribution.top_cells(run).empty:
        yield from _margins(run, shares=is_established)
        yield from _largest_cell(run)


def _largest_cell(run: Run) -> Iterator[str]:
    cells = attribution.cells(run).set_index("problem").groupby(["layer", "role"])["value"]
    if (leader := clear_leader(dict(iter(cells)))) is None:
        return
    layer, role = leader
    told = f"The largest cell ({layer_name(layer)}, {role_name(run, role)}) is {mean(cells.get_group(leader)):+.3f}."
    if "cell_swaps" in run.tables:
        swapped = run.table("cell_swaps").query("layer == @layer and role == @role").set_index("problem")["effect"]
        told += f" Swapping that cell alone gives {mean(swapped):+.3f}." * bool(len(swapped))
    yield told


def _why_entropy(run: Run) -> str:
    study = run.manifest["study"]
    if study["format"]["style"] == "free":
        return (
            "The map by block and role is of entrance entropy, with the preambles held fixed: it shows where the "
            "opening narrowed, and not whether that cost anything."
        )
    reason = "As asked" if study["attribute"] == "entropy" else "As no loss of coverage is shown"
    return f"{reason}, the change in entrance entropy is attributed instead of coverage."


def _margins(run: Run, shares: bool) -> Iterator[str]:
    """Shares of a gap that may be zero would mean nothing, so they are then given as amounts."""
    roles, layers = attribution.by_problem(run, "role"), attribution.by_problem(run, "layer")
    total = layers.sum(axis=1)

    def part(values: pd.Series) -> str:
        return f"{ratio(values, total):.0%}" if shares else f"{mean(values):+.3f}"

    roles = roles.reindex(columns=list(Role), fill_value=0.0)
    later = roles.drop(columns=[*ENTRANCE, Role.PROMPT, Role.PREAMBLE]).sum(axis=1)
    yield (
        f"Of that gap, the entrance's positions carry {part(roles[list(ENTRANCE)].sum(axis=1))}, the positions "
        f"before it {part(roles[Role.PROMPT] + roles[Role.PREAMBLE])}"
        + (f", and the positions after it {part(later)}." if later.any() else ".")
    )
    blocks = layers[[layer for layer in layers if layer.isdigit()]]
    leader = clear_leader(dict(blocks.items()))
    largest = (
        f"The largest part, {part(blocks[leader])}, is in block {leader}." if leader else "No block clearly leads."
    )
    yield f"{largest} The embedding, final norm and unembedding carry {part(total - blocks.sum(axis=1))}."


def checks_on_the_map(run: Run) -> Iterator[str]:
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
