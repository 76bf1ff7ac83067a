"""Judged samples for training, drawn by the engine, and their rewards."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import ROLES, Role, Sampling, Tree, sample, score
from entrance_lens.measuring.cases import Case, uncapped
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import Judgement

BELIEF_WEIGHT = 0.1
NO_BELIEF = -30.0
"""The log-probability of a right answer where none can follow."""


@dataclass(frozen=True, eq=False)
class Rollout:
    case: Case
    passage: Passage
    text: str
    judgement: Judgement
    logprobs: Sequence[float] | None = None
    """Under the policy that sampled it. None if it came from elsewhere."""
    entropy: float = float("nan")

    @property
    def ids(self) -> tuple[int, ...]:
        return self.passage.ids

    @classmethod
    def drawn(cls, case: Case, one: Sample) -> "Rollout":
        roles = tuple(ROLES[role] for role in one.roles)
        judgement = _judged(case, one.text, one.truncated)
        return cls(
            case, Passage(one.ids, roles), one.text, judgement, one.logprobs.tolist(), float(one.entropies.mean())
        )

    @classmethod
    def given(cls, case: Case, ids: tuple[int, ...], truncated: bool = False) -> "Rollout":
        roles = tuple(ROLES[role] for role in Tree(case.prompt, [ids]).step_roles[0])
        text = case.prompt.codec.decode(ids)
        return cls(case, Passage(ids, roles), text, _judged(case, text, truncated))


def _judged(case: Case, text: str, truncated: bool) -> Judgement:
    """A rollout that does not end earns nothing, whatever it holds. Otherwise running on would cost nothing."""
    judgement = case.task.verify(case.problem, text)
    is_cut_off = truncated and not case.task.format.has_ended(text)
    return judgement.cut_off(Reason.TRUNCATED) if is_cut_off else judgement


def draw(policy: Checkpoint, cases: Sequence[Case], count: int, sampling: Sampling, seed: int) -> list[list[Rollout]]:
    groups = sample(policy, [case.open_prompt for case in cases], count, sampling, seed=seed)
    return [[Rollout.drawn(case, one) for one in group] for case, group in zip(cases, groups, strict=True)]


def after_critique(failure: Rollout) -> Prompt:
    """The prompt, a failed attempt, and the verifier's reason in the format's words."""
    prompt = failure.case.open_prompt
    format = failure.case.task.format
    slots = failure.case.task.slots(failure.case.problem)
    text = format.until_stop(failure.text) + format.critique_of(failure.judgement.reason or "", slots)
    return dataclasses.replace(prompt, text=prompt.text + text, ids=prompt.ids + prompt.encode([text])[0])


def as_trees(rollouts: Iterable[Rollout]) -> tuple[list[Tree], list[Rollout]]:
    """One tree a problem, and the rollouts in the order of the trees' continuations."""
    groups: dict[Case, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.case, []).append(rollout)
    trees = [Tree(case.prompt, [rollout.passage for rollout in group]) for case, group in groups.items()]
    return trees, [rollout for group in groups.values() for rollout in group]


@dataclass(frozen=True)
class Groups:
    rollouts: Sequence[Sequence[Rollout]]
    policy: Checkpoint
    sampling: Sampling
    seed: int

    @property
    def flat(self) -> list[Rollout]:
        return [rollout for group in self.rollouts for rollout in group]


def verifier(groups: Groups) -> list[float]:
    return [float(rollout.judgement.correct) for rollout in groups.flat]


def shuffled(groups: Groups) -> list[float]:
    """A control: the verifier's rewards, dealt out at random over the batch."""
    return np.random.default_rng(groups.seed).permutation(verifier(groups)).tolist()


def calibration(groups: Groups) -> list[float]:
    """Correctness minus the Brier score. Stating no confidence earns the worst Brier score."""
    stated = (rollout.case.task.format.stated_confidence(rollout.text) for rollout in groups.flat)
    return [right - (1 if q is None else (q - right) ** 2) for right, q in zip(verifier(groups), stated, strict=True)]


def majority(groups: Groups) -> list[float]:
    """Agreement with the group's most frequent answer, the first of them in a tie. No label is read."""
    rewards = []
    for group in groups.rollouts:
        answers = [rollout.judgement.answer for rollout in group]
        leaders = [answer for answer, _ in Counter(filter(None, answers)).most_common(1)]
        rewards += [float(answer in leaders) for answer in answers]
    return rewards


@torch.no_grad()
def belief_shift(groups: Groups) -> list[float]:
    """Correctness, and a tenth of every rise in the policy's log-probability of a right answer from step to step."""
    beliefs = _listed_beliefs(groups) if groups.flat[0].case.task.format.finite else _answer_beliefs(groups)
    rises = (np.diff(belief.clip(min=NO_BELIEF)).clip(min=0).sum() for belief in beliefs)
    return [right + BELIEF_WEIGHT * float(rise) for right, rise in zip(verifier(groups), rises, strict=True)]


def _step_ends(rollout: Rollout) -> list[int]:
    """How many tokens are written at the start, and after each step but the last."""
    format = rollout.case.task.format
    piece = rollout.case.prompt.codec.piece
    return [
        0,
        *(n + 1 for n, token in enumerate(rollout.ids[:-1]) if any(mark in piece(token) for mark in format.step_ends)),
    ]


def _listed_beliefs(groups: Groups) -> list[np.ndarray]:
    """A sum over the listed solutions that go on from there."""
    beliefs = []
    trees = [group[0].case.solution_tree for group in groups.rollouts]
    for group, scored in zip(groups.rollouts, score(groups.policy, trees, groups.sampling), strict=True):
        rest = scored.token_logprobs.flip(1).cumsum(1).flip(1)
        for rollout in group:
            after_each_step = []
            for end in _step_ends(rollout):
                rows = [r for r, ids in enumerate(scored.tree.continuations) if ids[:end] == rollout.ids[:end]]
                after_each_step.append(float(rest[rows, end].logsumexp(0)) if rows else NO_BELIEF)
            beliefs.append(np.array(after_each_step))
    return beliefs


def _answer_beliefs(groups: Groups) -> list[np.ndarray]:
    """The problem's gold answer, forced after each step."""
    trees = []
    for rollout in groups.flat:
        prompt = rollout.case.prompt
        (ids,) = prompt.encode([str(rollout.case.task.gold(rollout.case.problem))])
        stems = [Passage(rollout.ids[:end], rollout.passage.roles[:end]) for end in _step_ends(rollout)]
        trees.append(Tree(prompt, [Passage(ids, (Role.OTHER,) * len(ids))] * len(stems), stems))
    return [scored.logprobs.numpy() for scored in score(groups.policy, trees, uncapped(trees, groups.sampling))]


REWARDS: dict[str, Callable[[Groups], list[float]]] = {
    "verifier": verifier,
    "shuffled": shuffled,
    "calibration": calibration,
    "majority": majority,
    "belief-shift": belief_shift,
}
