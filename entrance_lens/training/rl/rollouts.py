"""Judged samples for training, drawn by the engine."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from entrance_lens.engine.packing.tree import Passage
from entrance_lens.engine.prompts import Prompt
from entrance_lens.engine.sampling.draws import Sample
from entrance_lens.hooks import ROLES, Sampling, Tree, sample
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.task import Judgement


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
    prompt, format = failure.case.open_prompt, failure.case.task.format
    slots = failure.case.task.slots(failure.case.problem)
    text = format.until_stop(failure.text) + format.critique_of(failure.judgement.reason or "", slots)
    return dataclasses.replace(prompt, text=prompt.text + text, ids=prompt.ids + prompt.encode([text])[0])


def as_trees(rollouts: Iterable[Rollout]) -> tuple[list[Tree], list[Rollout]]:
    """One tree a problem, and the rollouts in the order of the trees' continuations."""
    groups: dict[Case, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.case, []).append(rollout)
    trees = [Tree(case.prompt, [rollout.passage for rollout in own]) for case, own in groups.items()]
    return trees, [rollout for own in groups.values() for rollout in own]
