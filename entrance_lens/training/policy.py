"""TRL's GRPO trainer, with the engine as its sampler and every variant as a loss or a reward.

TRL schedules the updates, normalises the groups' rewards, logs and resumes. `rollout_func` and `compute_loss`, both
public, are ours: they run on prefix trees, so a prompt is computed once for its group.
"""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from jaxtyping import Bool, Float
from safetensors.torch import load_file, save_file
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from entrance_lens.engine.tree import Scored
from entrance_lens.errors import InputError
from entrance_lens.hooks import ENTRANCE, Record, Role, sample, score
from entrance_lens.measuring.cases import Case
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import FINAL_NORM
from entrance_lens.training.demonstrations import written_out
from entrance_lens.training.recipe import Rl
from entrance_lens.training.rollouts import REWARDS, Groups, Rollout, after_critique, as_trees, draw
from entrance_lens.training.setting import Setting

PerToken = Float[Tensor, " token"]
CLIP_COV_SHARE = 0.0002
CLIP_COV_RANGE = (1.0, 5.0)
KL_COV_SHARE, KL_COV_WEIGHT = 0.002, 1.0
SHAPING = 0.1
GAE_LAMBDA, VALUE_WEIGHT = 0.95, 0.1
REHEARSAL_PROBLEMS = 256
MASTERED = 0.75
"""The share of the reference's samples that must be correct."""
PATIENCE = 50
"""So many batches with no reward end the run."""
VALUE_RATE = 10
"""The value head starts from nothing, so it learns this many times faster than the policy."""
KL_ROLES = {"all": tuple(Role), "entrance": ENTRANCE, "later-choice": (Role.SECOND_OPENING, Role.RETRY)}
Key = tuple[tuple[int, ...], tuple[int, ...]]
"""A rollout's prompt and completion, which is all that TRL hands back of it."""


@dataclass(frozen=True)
class Update:
    """The tokens of one update."""

    logprobs: PerToken
    old: PerToken
    advantages: PerToken
    clip: tuple[float, float] = (0.8, 1.2)
    seed: int = 0

    @property
    def ratio(self) -> PerToken:
        return (self.logprobs - self.old).exp()

    @property
    def clipped(self) -> Bool[Tensor, " token"]:
        return torch.where(self.advantages > 0, self.ratio > self.clip[1], self.ratio < self.clip[0])

    @property
    def covariance(self) -> PerToken:
        return ((self.advantages - self.advantages.mean()) * (self.logprobs - self.logprobs.mean())).detach()


def clipped_ratio(update: Update) -> PerToken:
    """GRPO, PPO and clip-higher."""
    return -update.advantages * torch.where(update.clipped, update.ratio.clamp(*update.clip), update.ratio)


def gppo(update: Update) -> PerToken:
    """The clipped loss's value, with a gradient for clipped tokens too."""
    shrink = (update.ratio.clamp(*update.clip) / update.ratio.clamp(min=1e-30)).detach()
    return -update.advantages * update.ratio * torch.where(update.clipped, shrink, 1)


def clip_cov(update: Update) -> PerToken:
    """No loss on a few unclipped tokens, drawn from those whose advantage and log-probability covary most."""
    low, high = CLIP_COV_RANGE
    candidates = (~update.clipped & (update.covariance > low) & (update.covariance < high)).nonzero()[:, 0]
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(update.seed))
    return clipped_ratio(update).index_fill(0, candidates[order[: _token_count(update, CLIP_COV_SHARE)]], 0)


def kl_cov(update: Update) -> PerToken:
    """Unclipped, with a pull toward the sampling policy on the tokens that covary most."""
    top = update.covariance.topk(_token_count(update, KL_COV_SHARE)).indices
    pull = KL_COV_WEIGHT * (update.logprobs - update.old)[top].abs()
    return (-update.advantages * update.ratio).index_add(0, top, pull)


def _token_count(update: Update, share: float) -> int:
    return max(1, int(share * len(update.logprobs)))


LOSSES: dict[str, Callable[[Update], PerToken]] = {
    "grpo": clipped_ratio,
    "ppo": clipped_ratio,
    "clip-cov": clip_cov,
    "kl-cov": kl_cov,
    "gppo": gppo,
}


def off_policy(update: Update) -> PerToken:
    """For tokens that the policy did not sample. The weight p / (p + 0.1) lets unlikely ones be learnt."""
    chance = update.logprobs.exp()
    return -update.advantages * chance / (chance + SHAPING)


def reference_kl(update: Update, reference: PerToken) -> PerToken:
    """KL from the policy to the reference, as TRL estimates it."""
    return update.ratio * forward_kl(reference - update.logprobs)


def forward_kl(log_ratio: PerToken) -> PerToken:
    """u - 1 - ln u. On the reference's samples, with u = policy / reference, it is KL from the reference."""
    return log_ratio.exp() - 1 - log_ratio


def jensen_shannon(log_ratio: PerToken) -> PerToken:
    u = log_ratio.exp()
    return u * log_ratio - (u + 1) * ((u + 1) / 2).log()


def gae(values: Float[Tensor, " step"], reward: float) -> Float[Tensor, " step"]:
    """Generalised advantages of one completion, with no discount, whose only reward follows its last token."""
    surprises = values.diff(append=values.new_tensor([reward]))
    advantages = []
    later = 0.0
    for surprise in reversed(surprises.tolist()):
        advantages.append(later := surprise + GAE_LAMBDA * later)
    return values.new_tensor(advantages[::-1])


def value_loss(values: PerToken, returns: PerToken) -> PerToken:
    return VALUE_WEIGHT * (values - returns).square() / 2


@dataclass
class GroupSource:
    """Where a stage's rollouts come from: the policy, a teacher or a solver, and the reference for a rehearsal."""

    policy: Checkpoint
    reference: Checkpoint | None
    setting: Setting
    stage: Rl

    def groups(self, cases: Sequence[Case], seed: int) -> list[list[Rollout]]:
        """An off-policy member takes the place of a rollout, so that every method has the same budget."""
        kind = self.stage.off_policy
        sampling = self.setting.sampling
        groups = draw(self.policy, cases, self.stage.rollouts - bool(kind), sampling, seed)
        if kind:
            last = self._refinements(groups, seed + 1) if kind == "critique" else self._demonstrations(cases, seed + 1)
            lacking = [case for case in cases if case not in last]
            last |= {one.case: one for (one,) in draw(self.policy, lacking, 1, sampling, seed + 1)}
            groups = [[*group, last[case]] for case, group in zip(cases, groups, strict=True)]
        return groups

    def _refinements(self, groups: Sequence[Sequence[Rollout]], seed: int) -> dict[Case, Rollout]:
        failures = list(filter(None, (next((r for r in group if not r.judgement.correct), None) for group in groups)))
        again = sample(self.policy, list(map(after_critique, failures)), 1, self.setting.sampling, seed=seed)
        return {
            r.case: Rollout.given(r.case, one.ids, one.truncated) for r, (one,) in zip(failures, again, strict=True)
        }

    def _demonstrations(self, cases: Sequence[Case], seed: int) -> dict[Case, Rollout]:
        if teacher := self.setting.teacher:
            drawn = (one for (one,) in draw(teacher, cases, 1, self.setting.sampling, seed))
            return {r.case: Rollout.given(r.case, r.ids) for r in drawn if r.judgement.correct}
        rng = random.Random(seed)
        return {case: Rollout.given(case, ids) for case in cases if (ids := written_out(case, rng))}

    @cached_property
    def _mastered(self) -> list[Rollout]:
        assert self.reference
        cases = list(map(self.setting.case, range(min(REHEARSAL_PROBLEMS, len(self.setting.problems)))))
        groups = draw(self.reference, cases, self.stage.rollouts, self.setting.sampling, self.setting.seed_at(-1))
        correct = ([r for r in group if r.judgement.correct] for group in groups)
        if not (kept := [r for group in correct if len(group) >= MASTERED * self.stage.rollouts for r in group]):
            raise InputError(
                f"The base has mastered none of the first {len(cases)} problems ({MASTERED:.0%} of its samples "
                "correct), so there is nothing to rehearse. Add easier problems, or drop kl_at."
            )
        return kept

    def rehearsed(self, seed: int) -> list[Rollout]:
        return random.Random(seed).sample(self._mastered, min(self.stage.prompts, len(self._mastered)))


class PolicyTrainer(GRPOTrainer):
    def __init__(self, model: Any, reference: Checkpoint | None, setting: Setting, stage: Rl, **common: Any) -> None:
        self.setting = setting
        self.stage = stage
        self.reference = reference
        self.critic = torch.nn.Linear(model.config.hidden_size, 1) if stage.loss == "ppo" else None
        groups: list[dict[str, Any]] = [{"params": [weight for weight in model.parameters() if weight.requires_grad]}]
        if self.critic:
            self.critic.load_state_dict({name: 0 * value for name, value in self.critic.state_dict().items()})
            groups.append({"params": list(self.critic.parameters()), "lr": VALUE_RATE * stage.learning_rate})
        optimizer = torch.optim.AdamW(groups, stage.learning_rate, weight_decay=0.0)
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())  # The trainer clears the model's alone.
        config = GRPOConfig(
            **common,
            per_device_train_batch_size=stage.size // stage.micro_batches,
            num_generations=stage.rollouts,
            max_completion_length=setting.sampling.max_new_tokens,
            temperature=setting.sampling.temperature,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            disable_dropout=True,
        )
        batches = setting.batches(stage.steps // stage.reuse, stage.prompts)
        data = Dataset.from_dict({"prompt": batches.repeat(stage.reuse, axis=0).flatten().astype(str)})
        with warnings.catch_warnings(action="ignore"):  # TRL calls `rollout_func` experimental.
            super().__init__(
                model,
                _reward,
                args=config,
                train_dataset=data,
                processing_class=setting.codec.tokenizer,
                optimizers=(optimizer, None),
                rollout_func=lambda prompts, _: self.roll_out(prompts[:: stage.rollouts]),
            )
        self.policy = setting.live(self.model)
        self.source = GroupSource(self.policy, reference, setting, stage)
        self.rewarded = False

    def roll_out(self, numbers: Sequence[str]) -> dict[str, Any]:
        """A batch is sampled once, and handed over for each of its updates."""
        step = self.state.global_step
        stage = self.stage
        if step % stage.reuse == 0:
            cases = [self.setting.case(int(number)) for number in numbers]
            seed = self.setting.seed_at(step)
            self._take(Groups(self.source.groups(cases, seed), self.policy, self.setting.sampling, seed))
            self._require_reward(cases, last=step + stage.reuse == stage.steps or step // stage.reuse + 1 == PATIENCE)
        return self.batch

    def _take(self, groups: Groups) -> None:
        """Make these the batch: their rewards for TRL, and what our loss needs of the reference and the critic."""
        rollouts = groups.flat
        rewards = REWARDS[self.stage.reward](groups)
        self.rollouts: dict[Key, Rollout] = {(r.case.prompt.ids, r.ids): r for r in rollouts}
        self.batch = {
            "prompt_ids": [list(r.case.prompt.ids) for r in rollouts],
            "completion_ids": [list(r.ids) for r in rollouts],
            "logprobs": [r.logprobs or [math.nan] * len(r.ids) for r in rollouts],
            "earned": rewards,
            "accuracy": [r.judgement.correct if r.logprobs else None for r in rollouts],
            "entropy": [r.entropy if r.logprobs else None for r in rollouts],
        }
        self.rewarded |= max(rewards) > 0 or any(r.judgement.correct for r in rollouts if r.logprobs)
        self.rewarded |= any(entry.get("accuracy") for entry in self.state.log_history)
        self.reference_logprobs: dict[Key, Tensor] = {}
        if self.reference and self.stage.kl_at in KL_ROLES:
            with torch.no_grad():
                self.reference_logprobs = {
                    _key(r): logprobs for r, logprobs, _ in self._score(self.reference, rollouts)
                }
        if self.critic:
            self.estimated = self._advantages(rollouts, rewards)

    def _require_reward(self, cases: Sequence[Case], last: bool) -> None:
        if last and not self.rewarded:
            example = next(iter(self.rollouts.values()))
            raise InputError(
                f"No rollout earned a reward in {self.state.global_step // self.stage.reuse + 1} batches, so there "
                f"is nothing to learn from. For '{cases[0].key}' the model wrote {example.text[:200]!r} "
                f"({example.judgement.reason}). Use easier problems, another format, more tokens or an [sft] stage."
            )

    @torch.no_grad()
    def _advantages(self, rollouts: Sequence[Rollout], rewards: Sequence[float]) -> dict[Key, tuple[Tensor, Tensor]]:
        """PPO's advantages, whitened over the batch, and the returns that the value head is fitted to."""
        values = {r: per_token for r, _, per_token in self._score(self.policy, rollouts)}
        found = [gae(values[r], reward) for r, reward in zip(rollouts, rewards, strict=True)]
        spread, centre = torch.std_mean(torch.cat(found))
        pairs = zip(rollouts, found, strict=True)
        return {_key(r): ((advantage - centre) / (spread + 1e-8), advantage + values[r]) for r, advantage in pairs}

    def _score(self, model: Checkpoint, rollouts: Sequence[Rollout]) -> list[tuple[Rollout, Tensor, Tensor]]:
        """Each rollout with its tokens' log-probabilities, and their values if there is a value head."""
        trees, ordered = as_trees(rollouts)
        record = Record([FINAL_NORM]) if self.critic else None
        results = score(model, trees, self.setting.sampling, record=record)
        logprobs = [row for scored in results for row in scored.token_logprobs]
        values = [row for scored in results for row in self._values(scored)]
        return [(r, a[: len(r.ids)], b[: len(r.ids)]) for r, a, b in zip(ordered, logprobs, values, strict=True)]

    def _values(self, scored: Scored) -> Tensor:
        if not self.critic:
            return scored.token_logprobs.detach()
        return self.critic(scored.recorded[FINAL_NORM].float())[:, 0][scored.tree.predictors]

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        """The sum over this part of the batch, over the number of tokens in the whole of it."""
        stage = self.stage
        given = {name: value.cpu() for name, value in inputs.items()}
        rows = self._rows_with_gradient(given["advantages"])
        rollouts = [self.rollouts[_key_in(given, row)] for row in rows.tolist()]
        scores = {r: rest for r, *rest in self._score(self.policy, list(dict.fromkeys(rollouts)))}
        logprobs, values = (torch.cat(column) for column in zip(*(scores[r] for r in rollouts), strict=True))
        written = given["completion_mask"][rows].bool()
        old = given["sampling_per_token_logps"][rows][written]
        advantages = given["advantages"][rows].repeat_interleave(written.sum(1))
        loss = torch.zeros(())
        if self.critic:
            advantages, returns = map(torch.cat, zip(*(self.estimated[_key(r)] for r in rollouts), strict=True))
            loss = value_loss(values, returns).sum()

        seed = self.setting.seed_at(self.state.global_step)
        outside = old.isnan()
        update = Update(logprobs, old.where(~outside, logprobs.detach()), advantages, stage.clip, seed)
        loss = loss + torch.where(outside, off_policy(update), LOSSES[stage.loss](update)).sum()
        if self.reference_logprobs:
            loss = loss + stage.kl * self._reference_kl(rollouts, update, ~outside)
        loss = loss / given["num_items_in_batch"]
        if stage.kl_at.startswith("rehearsal"):
            loss = loss + stage.kl * self._rehearsal(seed) / stage.micro_batches
        return loss.to(self.args.device)

    def _rows_with_gradient(self, advantages: Tensor) -> np.ndarray:
        """In plain GRPO, a group with equal rewards has none. One row always stays, so that there is a loss."""
        if self.stage.loss in ("grpo", "gppo") and not self.reference_logprobs:
            return np.union1d(np.flatnonzero(advantages), [0])
        return np.arange(len(advantages))

    def _reference_kl(self, rollouts: Sequence[Rollout], update: Update, sampled: Tensor) -> Tensor:
        here = torch.tensor([role in KL_ROLES[self.stage.kl_at] for r in rollouts for role in r.passage.roles])
        reference = torch.cat([self.reference_logprobs[_key(r)] for r in rollouts])
        return reference_kl(update, reference)[here & sampled].sum()

    def _rehearsal(self, seed: int) -> Tensor:
        rollouts = self.source.rehearsed(seed)
        ratios = [logprobs - torch.tensor(r.logprobs) for r, logprobs, _ in self._score(self.policy, rollouts)]
        divergence = jensen_shannon if self.stage.kl_at == "rehearsal-js" else forward_kl
        return divergence(torch.cat(ratios)).mean()

    def save_extra(self, folder: Path) -> None:
        if self.critic:
            save_file(self.critic.state_dict(), folder / "value_head.safetensors")

    def load_extra(self, folder: Path) -> None:
        if self.critic:
            self.critic.load_state_dict(load_file(folder / "value_head.safetensors"))


def _reward(earned: list[float], accuracy: list[Any], entropy: list[Any], log_metric: Any, **_: Any) -> list[float]:
    for name, values in {"accuracy": accuracy, "entropy": entropy}.items():
        log_metric(name, float(np.mean([value for value in values if value is not None])))
    return earned


def _key(rollout: Rollout) -> Key:
    return rollout.case.prompt.ids, rollout.ids


def _key_in(batch: dict[str, Tensor], row: int) -> Key:
    prompt, completion = (batch[f"{p}_ids"][row][batch[f"{p}_mask"][row].bool()] for p in ("prompt", "completion"))
    return tuple(prompt.tolist()), tuple(completion.tolist())
