"""Which tokens decide an outcome: decisive tokens, and forks.

Decisive tokens are the few at which the update changes the outcome.

1. The map says how much of the gap arises at each role. On the selection problems that is shared among the role's
   tokens by the Jensen-Shannon divergence between the checkpoints there, which gives each token's *worth*. So a role
   that only changes the wording has little, however much the two disagree on it.
2. The decisive tokens are those of most worth, as many as have 90% of it. On the other problems one checkpoint writes,
   and the other draws only those.
3. The controls hand over as many tokens, of the highest entropy or at random, or the entrance alone.

Cross-samples use the study's random numbers, and the tokens that are handed over are counted as they are drawn.
"""

import dataclasses
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from entrance_lens.analysis import arms
from entrance_lens.analysis.groups import position_of
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.distribution import entropy, next_token
from entrance_lens.engine.prompts import role_indices
from entrance_lens.errors import InputError
from entrance_lens.hooks import ENTRANCE, ROLES, ForcedPrefix, Hook, HookTokens, Sampling, Site, logit_mix, sample
from entrance_lens.measuring.batch import Batch, traces_of, tree_of, trees_of
from entrance_lens.measuring.cases import Case, Tables, Trace, by_step_and_role
from entrance_lens.measuring.completions import judge
from entrance_lens.measuring.interventions import Arm, sampled_arms, unedited
from entrance_lens.models.checkpoint import Checkpoint, Model, as_checkpoint
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.probes.layer_map.cells import credited
from entrance_lens.probes.tokens import token_results
from entrance_lens.probes.tokens.token_divergence import compared_tokens, jensen_shannon
from entrance_lens.probes.tokens.token_results import RECOVERED
from entrance_lens.runs.manifest import BASE, RL
from entrance_lens.tasks.task import Problem, Task

DOSES = {True: (0.5, 0.75, RECOVERED, 0.99), False: (RECOVERED,)}
"""Shares of all worth: in a finite format, and in free text, where a sample costs far more."""
ROUNDING = 1e-5
"""Nats. A smaller divergence is none."""
OTHER = {BASE: RL, RL: BASE}
Rule = Callable[[Tensor, HookTokens], Bool[Tensor, " token"]]
"""From the writer's logits: which tokens the other checkpoint draws."""
Lottery = Callable[[HookTokens], Float[Tensor, " token"]]
CUTS, ENDINGS = {True: 16, False: 6}, {True: 16, False: 4}
"""At most, in a finite format and in free text."""
_SENTENCE_END = re.compile(r"[.!?;](?=\s)|\n+")
Cut = tuple[Trace, int]
"""A trace, and how many of its tokens are kept."""


def divergence(logits: Tensor, theirs: Tensor, sampling: Sampling) -> Float[Tensor, " token"]:
    """Jensen-Shannon, in nats, from two sets of logits and after temperature and top-p."""
    return jensen_shannon(*(next_token(x, sampling).probabilities(x.shape[1]) for x in (logits, theirs)))


def _entropy(logits: Tensor, sampling: Sampling) -> Float[Tensor, " token"]:
    return entropy(next_token(logits, sampling).logprobs)


def token_table(batch: Batch, case: Case, writer: str) -> pd.DataFrame:
    """For each token of the writer's first samples: its step and role, the divergence, and the writer's entropy."""
    trees = trees_of(traces_of(batch, case, writer, batch.traces))
    tokens = pd.concat(compared_tokens(batch.base, batch.rl, trees, batch.sampling))
    return tokens[["step", "role", "divergence"]].assign(entropy=tokens[f"{writer}_entropy"].to_numpy())


def thresholds(batch: Batch) -> Tables:
    """By writer and dose: each role's `rates` of worth for a nat, the least `worth`, and the controls' thresholds."""
    rows = []
    by_position = credited(batch.results, batch.problems, "position")
    parts = (by_position.mean() - by_position.sem().fillna(0)).clip(lower=0)  # Or noise would give idle roles some.
    positions = np.array([role.value if batch.is_exact else position_of(role) for role in ROLES])
    for writer in OTHER:
        tokens = pd.concat(token_table(batch, case, writer) for case in batch.cases)
        nats = tokens["divergence"].groupby(positions[tokens["role"]]).sum()
        rates = (parts / nats[nats > ROUNDING]).reindex(positions).fillna(0).to_numpy()
        rates = rates / rates.max() if rates.any() else np.ones(len(ROLES))
        worth = np.sort(_worth(tokens, rates))[::-1]
        for dose in DOSES[batch.is_exact]:
            least = max(ROUNDING, worth[min(np.searchsorted(worth.cumsum(), dose * worth.sum()), len(worth) - 1)])
            share = (worth >= least).mean()
            unsure = tokens["entropy"].quantile(1 - share)
            rows.append(
                {"writer": writer, "dose": dose, "rates": rates, "worth": least, "entropy": unsure, "share": share}
            )
    return {"decisive_fit": pd.DataFrame(rows)}


def _worth(tokens: pd.DataFrame, rates: np.ndarray) -> np.ndarray:
    return tokens["divergence"].to_numpy() * rates[tokens["role"]]


class Handover:
    """A hook on the logits, which counts each problem's tokens, and those that the donor draws."""

    def __init__(self, rule: Rule, problems: int, device: torch.device) -> None:
        self.rule = rule
        self.handed, self.tokens = torch.zeros(2, problems, dtype=torch.long, device=device)

    def __call__(self, logits: Tensor, site: Site, tokens: HookTokens) -> Tensor:
        assert tokens.donor is not None and tokens.samples is not None
        chosen = self.rule(logits, tokens)
        self.handed.index_add_(0, tokens.prompts, tokens.samples * chosen)
        self.tokens.index_add_(0, tokens.prompts, tokens.samples)
        return torch.where(chosen[:, None], tokens.donor, logits)


def _rules(batch: Batch, level: Any, lottery: Lottery) -> dict[str, Rule]:
    """For a row of `decisive_fit`. One dose has the controls."""
    rates = torch.tensor(level.rates, dtype=torch.float32, device=batch.rl.network.device)

    def is_decisive(logits: Tensor, tokens: HookTokens) -> Tensor:
        assert tokens.donor is not None
        return divergence(logits, tokens.donor, batch.sampling) * rates[tokens.roles] >= level.worth

    controls: dict[str, Rule] = {
        token_results.HIGH_ENTROPY: lambda logits, _: _entropy(logits, batch.sampling) > level.entropy,
        arms.RANDOM: lambda _, tokens: lottery(tokens) < level.share,
    }
    return {token_results.DECISIVE: is_decisive} | (controls if level.dose == RECOVERED else {})


def _lottery(batch: Batch) -> Lottery:
    """A number in [0, 1) for each token, which depends on its problem, position and id alone."""

    def numbers(name: str, count: int) -> np.ndarray:
        return np.random.default_rng([zlib.crc32(name.encode()), batch.seed]).random(count, np.float32)

    longest = max(len(case.prompt.ids) for case in batch.cases) + batch.sampling.max_new_tokens
    tables = (
        np.stack([numbers(case.key, longest) for case in batch.cases]),
        numbers("", batch.rl.model.config.vocab_size),
    )
    by_position, by_id = (torch.as_tensor(table, device=batch.rl.network.device) for table in tables)
    return lambda tokens: (by_position[tokens.prompts, tokens.positions] + by_id[tokens.ids]) % 1


def _sampled(batch: Batch, *arms: Arm) -> pd.DataFrame:
    return sampled_arms(arms, batch.cases, batch.samples, batch.sampling, batch.seed)["arms"]


def _cross_samples(batch: Batch, writer: str, along: dict[str, pd.DataFrame]) -> Iterator[pd.DataFrame]:
    model = batch.load(writer)
    donor = batch.load(OTHER[writer])
    lottery = _lottery(batch)
    for level in batch.results.table("decisive_fit").query("writer == @writer").itertuples():
        for method, rule in _rules(batch, level, lottery).items():
            counter = Handover(rule, len(batch.cases), model.network.device)
            arm = Arm(method, writer, level.dose, model, [Hook(counter, UNEMBEDDING, donor=donor)])
            yield _sampled(batch, arm).assign(handed=counter.handed.tolist(), tokens=counter.tokens.tolist())
    edits = [logit_mix(donor, 1.0, ENTRANCE)]
    arm = Arm(token_results.ENTRANCE_ALONE, writer, 0.0, model, edits, None if batch.is_exact else "entrance", writer)
    handed = [int(written["role"].isin(role_indices(ENTRANCE)).sum()) for written in along.values()]
    yield _sampled(batch, arm).assign(handed=handed, tokens=list(map(len, along.values())))


def decisive_tokens(batch: Batch) -> Tables:
    """`divergence` by step and role, `decisive_roles`: the tokens above each threshold, and `cross_sampling`."""
    by_step = []
    by_role = []
    arms = [_sampled(batch, *unedited(batch.base, batch.rl)).assign(handed=0, tokens=0)]
    for writer, levels in batch.results.table("decisive_fit").groupby("writer", sort=False):
        along = {case.key: token_table(batch, case, writer) for case in batch.cases}
        for problem, tokens in along.items():
            keys = {"problem": problem, "writer": writer}
            by_step.append(
                by_step_and_role(*(tokens[name].to_numpy() for name in ("step", "role", "divergence"))).assign(**keys)
            )
            for level in levels.itertuples():
                above = pd.Series(_worth(tokens, level.rates) >= level.worth).groupby(tokens["role"].to_numpy()).sum()
                by_role += [
                    keys | {"dose": level.dose, "role": ROLES[role].value, "tokens": n} for role, n in above.items()
                ]
        arms += _cross_samples(batch, writer, along)
    return {
        "divergence": pd.concat(by_step),
        "decisive_roles": pd.DataFrame(by_role),
        "cross_sampling": pd.concat(arms),
    }


def decisive_completions(batch: Batch) -> int:
    return 2 * (len(DOSES[batch.is_exact]) + 4) * batch.samples


def resample_from(
    checkpoint: Model,
    task: Task,
    problem: Problem,
    completion: str | Sample,
    sampling: Sampling,
    *,
    at: Literal["sentence", "token"] | Sequence[int] = "sentence",
    samples: int = 8,
    seed: int = 0,
) -> pd.DataFrame:
    """Finish a completion again from each of its sentences or tokens, to see where its outcome is decided.

    Args:
        checkpoint: The one that finishes it. It need not be the one that wrote it.
        task: From `load_task`.
        problem: One of the task's.
        completion: Its text, or a result of `hooks.sample`.
        sampling: The temperature, top-p and length limit.
        at: `sentence`, `token`, or how many tokens to keep at each cut.
        samples: Endings for each cut.
        seed: For the random numbers.

    Returns:
        A row for each ending: the `step` of its cut, the whole `completion`, whether it is `correct` or `truncated`,
        its `outcome` (the solution's name, `correct` or `wrong`), and whether that is the `same` as the original's.

    Example:
        resample_from(rl, task, problem, text, sampling).groupby("step")["same"].mean()
    """
    checkpoint = as_checkpoint(checkpoint)
    case = Case(task, problem, checkpoint.codec)
    if isinstance(completion, str):
        trace = Trace(case, case.prompt.encode_exactly(completion), truncated=False)
    else:
        trace = Trace(case, completion.ids, completion.truncated)
    named = {"sentence": sentence_starts(trace), "token": range(len(trace.ids))}
    steps = named.get(at, ()) if isinstance(at, str) else at
    if not len(steps) or not all(0 <= step < len(trace.ids) for step in steps):
        raise InputError(f"`at` is 'sentence', 'token', or steps from 0 to {len(trace.ids) - 1}. Got {at!r}.")
    return endings(checkpoint, [(trace, int(step)) for step in steps], samples, sampling, seed).drop(columns="cut")


def sentence_starts(trace: Trace) -> list[int]:
    ends = trace.case.prompt.codec.offsets(trace.ids)
    steps = {bisect_left(ends, found.end()) + 1 for found in _SENTENCE_END.finditer(trace.text)}
    return sorted(step for step in {0, *steps} if step < len(trace.ids))


def endings(checkpoint: Checkpoint, cuts: Sequence[Cut], count: int, sampling: Sampling, seed: int) -> pd.DataFrame:
    """The cuts of one trace share what they keep, so it is computed once."""
    prompts = [dataclasses.replace(trace.case.prompt, key=f"{trace.case.key} fork {step}") for trace, step in cuts]
    kept = ForcedPrefix([trace.ids[:step] for trace, step in cuts])
    rows = []
    for number, ((trace, step), group) in enumerate(
        zip(cuts, sample(checkpoint, prompts, count, sampling, seed=seed, edits=[kept]), strict=True)
    ):
        original = _ending(trace.case, trace)["outcome"]
        found = (_ending(trace.case, one) for one in group)
        rows += [{"cut": number, "step": step, **one, "same": one["outcome"] == original} for one in found]
    return pd.DataFrame(rows)


def _ending(case: Case, one: Sample | Trace) -> dict[str, Any]:
    judged = judge(case, one)
    outcome = (judged.canonical or "correct") if judged.correct else "wrong"
    return {"completion": one.text, "correct": judged.correct, "truncated": one.truncated, "outcome": outcome}


def _cut_steps(trace: Trace, roles: np.ndarray, most: int) -> list[int]:
    """The start and both ends of the entrance. Then, evenly thinned, each sentence's start and each change of role."""
    entrance = np.flatnonzero(np.isin(roles, role_indices(ENTRANCE))).tolist()
    always = {0, *entrance[:1], *(step + 1 for step in entrance[-1:])} - {len(roles)}
    others = sorted({*sentence_starts(trace), *(np.flatnonzero(np.diff(roles)) + 1).tolist()} - always)
    count = min(len(others), most - len(always))
    return sorted({*always, *(others[int((place + 0.5) * len(others) / count)] for place in range(count))})


def forks(batch: Batch) -> pd.DataFrame:
    """For each checkpoint's first sample, finished by each: a row for each cut, and one for the whole trace.

    `role` is the commonest one among the tokens since the cut before.

    Forks: cut a trace, let a checkpoint finish it many times, and see how often it still ends as the trace did.

    That share starts at the outcome's own frequency and ends at 1. Where it rises, the outcome was decided.
    """
    cuts = list[Cut]()
    rows = []
    wholes = []
    for case in batch.cases:
        for writer in (BASE, RL):
            (trace,) = traces_of(batch, case, writer, 1)
            roles = tree_of([trace]).step_roles[0]
            steps = [*_cut_steps(trace, roles, CUTS[batch.is_exact]), len(roles)]
            passed = ["", *(ROLES[Counter(roles[a:b].tolist()).most_common(1)[0][0]].value for a, b in pairwise(steps))]
            keys = {"problem": case.key, "writer": writer, "length": len(roles)}
            *at_cuts, whole = (keys | {"step": step, "role": role} for step, role in zip(steps, passed, strict=True))
            cuts += [(trace, step) for step in steps[:-1]]
            rows += at_cuts
            wholes.append(
                whole | {"same": 1.0, "correct": float(judge(case, trace).correct), "truncated": float(trace.truncated)}
            )
    tables = []
    for finisher in (BASE, RL):
        drawn = endings(batch.load(finisher), cuts, ENDINGS[batch.is_exact], batch.sampling, batch.seed)
        shares = drawn.groupby("cut")[["same", "correct", "truncated"]].mean()
        tables += [table.assign(finisher=finisher) for table in (pd.DataFrame(rows).join(shares), pd.DataFrame(wholes))]
    return pd.concat(tables).sort_values(["writer", "finisher", "step"], ignore_index=True)


def fork_completions(batch: Batch) -> int:
    return 4 * CUTS[batch.is_exact] * ENDINGS[batch.is_exact]
