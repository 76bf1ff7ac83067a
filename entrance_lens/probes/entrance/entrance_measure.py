"""Access (is an entrance written?) and execution (is it then carried to a solution in its family?).

In a finite format both are exact. Execution is a sum over the listed solutions, and misses correct text in a spelling
that the format does not list.
"""

import random
from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd
import torch

from entrance_lens.engine.prompts import role_indices
from entrance_lens.engine.tree import Passage, Scored
from entrance_lens.hooks import ENTRANCE, ForcedPrefix, Record, Role, Sampling, Tree, sample, score
from entrance_lens.measuring.batch import Batch
from entrance_lens.measuring.cases import Case, Tables, stack
from entrance_lens.measuring.completions import judge_samples
from entrance_lens.measuring.free_cases import FreeCase
from entrance_lens.measuring.metrics import score_both_ways
from entrance_lens.measuring.rewinding import finish, generator, pick, under_top_p
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import FINAL_NORM, UNEMBEDDING

FORCED_SAMPLES = (4, 16)
"""A feasible opening is forced a quarter as often as there are samples, within this range."""
USUAL_OPENINGS = 10
"""About how many are forced, where an infeasible one counts for a quarter."""
NEGLIGIBLE_ACCESS = 0.002
"""An infeasible opening is not forced if it is rarer than this after every set of preambles and in every sample."""
TOP_TOKENS = 20
SAMPLES_PER_STAIR = 16
USUAL_STAIRS = 7


def access_and_execution(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`access`, keyed by problem and family, and `unit_probabilities`, by problem, unit and label."""
    cut, uncut = score_both_ways(checkpoint, [case.entrance_tree for case in cases], sampling)
    columns = [
        {
            "family": case.entrances.labels,
            "feasible": case.feasible,
            "access": case.entrances.probabilities(cut[index].logprobs),
            "access_no_top_p": case.entrances.probabilities(uncut[index].logprobs),
        }
        for index, case in enumerate(cases)
    ]
    access = stack(cases, columns).set_index(["problem", "family"])
    tables = _exact(checkpoint, cases, sampling)
    access["execution"] = tables.pop("carried").set_index(["problem", "family"])["mass"] / access["access_no_top_p"]
    access["execution_samples"] = 0
    return {"access": access.reset_index(), **tables}


def _exact(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """The entrance is weighted without top-p, so that a family that top-p cuts off still has an execution."""
    units = []
    carried = []
    both = score_both_ways(checkpoint, [case.solution_tree for case in cases], sampling)
    for case, cut, uncut in zip(cases, *both, strict=True):
        at_entrance = torch.as_tensor(np.isin(cut.tree.step_roles, role_indices(ENTRANCE)))
        logprobs = torch.where(at_entrance, uncut.token_logprobs, cut.token_logprobs).sum(-1)
        families = case.units["family"]
        carried.append({"family": families.labels, "mass": families.probabilities(logprobs)})
        by_unit = (
            {"unit": unit, "label": grouping.labels, "probability": grouping.probabilities(cut.logprobs).numpy()}
            for unit, grouping in case.units.items()
        )
        units.append(pd.concat(map(pd.DataFrame, by_unit)))
    return {"unit_probabilities": stack(cases, units), "carried": stack(cases, carried)}


@torch.no_grad()
def free_access(checkpoint: Checkpoint, label: str, cases: Sequence[FreeCase], sampling: Sampling, seed: int) -> Tables:
    """`access`, keyed by problem and family, and `crossed_access`, also by whose preambles they are.

    Where solutions are listed, `forced_samples` too, and `crossed_samples`: the other checkpoint's samples up to the
    end of their entrance, finished by this one.

    Access is averaged over sampled preambles, this checkpoint's own and the other's. What follows an opening is
    sampled, with the opening forced after the preambles that this checkpoint would write before it. An infeasible
    opening is forced too, since a trace can fail and then end in any solution.
    """
    cut, uncut = score_both_ways(checkpoint, [case.entrance_tree for case in cases], sampling)
    columns = [
        {
            "preambles": np.repeat(list(case.traces), len(case.entrances.labels)),
            "family": case.entrances.labels * len(case.traces),
            "feasible": case.feasible * len(case.traces),
            "access": case.access(under_top_p(with_top_p, without)).flatten(),
            "access_no_top_p": case.access(without.logprobs).flatten(),
        }
        for case, with_top_p, without in zip(cases, cut, uncut, strict=True)
    ]
    crossed = stack(cases, columns)
    access = crossed[crossed["preambles"] == label].drop(columns="preambles").set_index(["problem", "family"])
    tables = {"crossed_access": crossed}
    if cases[0].solutions:
        tables["forced_samples"] = forced = _forced(checkpoint, label, cases, uncut, sampling, seed)
        stayed = (forced["family"] == forced["forced"]).fillna(False).astype(float)
        by_opening = stayed.groupby([forced["problem"], forced["forced"].rename("family")])
        access["execution"] = by_opening.mean()
        access["execution_samples"] = by_opening.size().reindex(access.index, fill_value=0)
        for other in set(cases[0].traces) - {label}:
            tables["crossed_samples"] = _crossed(checkpoint, other, cases, sampling, seed)
    return {"access": access.reset_index(), **tables}


def _times_forced(samples: int) -> int:
    return int(np.clip(samples // 4, *FORCED_SAMPLES))


def _forced(
    checkpoint: Checkpoint,
    label: str,
    cases: Sequence[FreeCase],
    scores: Sequence[Scored],
    sampling: Sampling,
    seed: int,
) -> pd.DataFrame:
    starts = []
    openings = []
    numbers = []
    for case, scored in zip(cases, scores, strict=True):
        choices = case.entrance_choices
        tree = case.entrance_tree
        preamble_weights = (
            case.weights[list(case.traces).index(label)] + 1e-30
        )  # With no preamble of its own, the other's serve.
        joint = (choices.given_one(scored.logprobs) + preamble_weights.log()[choices.cut_of]).numpy()
        count = _times_forced(len(case.traces[label]))
        seen = {trace.spans[0].label for traces in case.traces.values() for trace in traces if trace.spans}
        likeliest = case.access(scored.logprobs).amax(0).tolist()
        for opening, feasible, access in zip(case.entrances.labels, case.feasible, likeliest, strict=True):
            rows = np.flatnonzero(np.array(choices.labels) == opening)
            if not len(rows) or not (feasible or opening in seen or access >= NEGLIGIBLE_ACCESS):
                continue
            uniforms = generator(case, seed, opening).random(count if feasible else count // 4)
            for number, row in enumerate(rows[pick(np.exp(joint[rows] - joint[rows].max()), uniforms)]):
                starts.append((case, f"{opening} {number}", tree.stems[row].ids + tree.continuations[row]))
                openings.append(opening)
                numbers.append(number)
    finished = finish(checkpoint, starts, sampling, seed)
    table = judge_samples([trace.case for trace in finished], [[trace] for trace in finished]).assign(sample=numbers)
    table.insert(1, "forced", openings)
    return table


def _crossed(
    checkpoint: Checkpoint, other: str, cases: Sequence[FreeCase], sampling: Sampling, seed: int
) -> pd.DataFrame:
    """A sample with no entrance has nothing to hand over, and stays as it is."""
    starts = [
        (case, f"crossed {number}", trace.ids[: trace.spans[0].stop])
        for case in cases
        for number, trace in enumerate(case.traces[other])
        if trace.spans
    ]
    finished = iter(finish(checkpoint, starts, sampling, seed))
    groups = [[next(finished) if trace.spans else trace for trace in case.traces[other]] for case in cases]
    return judge_samples(cases, groups)


def measure_access(batch: Batch) -> Tables:
    if batch.is_exact:
        return access_and_execution(batch.model, batch.cases, batch.sampling)
    cases = cast(Sequence[FreeCase], batch.cases)
    return free_access(batch.model, str(batch.checkpoint), cases, batch.sampling, batch.seed)


def access_completions(batch: Batch) -> int:
    is_forced = not batch.is_exact and bool(batch.cases[0].solutions)
    return USUAL_OPENINGS * _times_forced(batch.samples) + batch.samples if is_forced else 0


def first_token(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling) -> Tables:
    """`first_token`, keyed by problem and token id: the likeliest tokens and all that begin an entrance.

    The logits of the first token of the entrance. In free reasoning they are means over the sampled preambles.

    A first token may be a space or a bracket, or the first digit of several numbers: the access table, which sums over
    whole entrances, is the one to compare across tokenizers.
    """
    rows = [np.unique(case.entrance_tree.predictors[:, 0], return_index=True)[1] for case in cases]
    trees = [_first_tokens(case.entrance_tree, first_rows) for case, first_rows in zip(cases, rows, strict=True)]
    results = score(checkpoint, trees, sampling, record=Record([FINAL_NORM], [Role.FIRST_OPERAND]))
    columns = []
    for case, first_rows, scored in zip(cases, rows, results, strict=True):
        each = checkpoint.network.units[UNEMBEDDING](scored.recorded[FINAL_NORM].to(checkpoint.network.device))
        shares = (case.shares[first_rows] / case.shares[first_rows].sum()).to(each.device)
        logits = shares @ each
        openers = set(case.entrance_tree.targets[:, 0].tolist())
        top = logits.topk(min(TOP_TOKENS, len(logits))).indices.tolist()
        wanted = sorted(openers.union(top))
        ids = [wanted[place] for place in logits[wanted].argsort(descending=True, stable=True).tolist()]
        columns.append(
            {
                "token_id": ids,
                "token": [case.prompt.codec.decode([token]) or "(end)" for token in ids],
                "begins_entrance": [token in openers for token in ids],
                "logit": logits[ids].cpu(),
                "probability": (shares @ (each / sampling.temperature).softmax(-1))[ids].cpu(),
            }
        )
    return {"first_token": stack(cases, columns)}


def _first_tokens(tree: Tree, rows: np.ndarray) -> Tree:
    starts = [Passage(tree.continuations[row][:1], (Role.FIRST_OPERAND,)) for row in rows]
    return Tree(tree.prompt, starts, [tree.stems[row] for row in rows])


def staircase(checkpoint: Checkpoint, cases: Sequence[Case], sampling: Sampling, seed: int) -> Tables:
    """`staircase`, keyed by problem, stair and sample, with the chance rate of each stair.

    Each problem gets one solution, from a family drawn uniformly. Any correct completion counts. An infeasible entrance
    is the negative control: only a model that can start again may finish after one.
    """
    steps = [(case, name, *stair) for case in cases for name, stair in _stairs(case, seed).items()]
    owners, names, prefixes, chances = zip(*steps, strict=True)
    prompts = [case.prompt for case in owners]
    groups = sample(checkpoint, prompts, SAMPLES_PER_STAIR, sampling, seed=seed, edits=[ForcedPrefix(prefixes)])
    given = pd.DataFrame({"stair": names, "prefix": prefixes, "chance": chances})
    given = given.loc[given.index.repeat(SAMPLES_PER_STAIR)].reset_index(drop=True)
    return {"staircase": judge_samples(owners, groups).join(given)}


def _stairs(case: Case, seed: int) -> dict[str, tuple[str, float]]:
    task = case.enumerable
    rng = random.Random(f"{seed} {case.key}")
    family = rng.choice(case.units["family"].labels)
    solution = rng.choice([solution for solution in case.solutions if solution.family == family])
    starts = ({"retry cue": ""} if task.format.lead_in else {}) | dict(task.stairs(solution))
    spellings = (texts[0] for texts in task.entrances(case.problem).values())
    if infeasible := [text for text in spellings if _is_dead_end(case, text)]:
        starts["infeasible entrance"] = rng.choice(infeasible)
    return {"nothing": ("", task.chance(case.problem, ""))} | {
        name: (task.format.lead_in + text, task.chance(case.problem, text)) for name, text in starts.items()
    }


def _is_dead_end(case: Case, start: str) -> bool:
    leads_on = any(solution.text.startswith(start) for solution in case.solutions)
    return not leads_on and case.enumerable.chance(case.problem, start) == 0


def staircase_completions(batch: Batch) -> int:
    return USUAL_STAIRS * SAMPLES_PER_STAIR
