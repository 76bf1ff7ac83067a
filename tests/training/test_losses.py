"""Each loss and reward on an example that is worked by hand."""

import dataclasses
import math

import pytest
import torch

from entrance_lens import Countdown, Puzzle, load_checkpoint, load_format
from entrance_lens.hooks import Tree, score
from entrance_lens.measuring.cases import Case
from entrance_lens.training import policy, rollouts
from entrance_lens.training.rollouts import Rollout, after_critique

RATIOS, ADVANTAGES = [1.5, 1.25, 0.5, 0.5, 1.5], [1.0, 2.0, -1.0, 1.0, -2.0]


def worked(loss, ratios=RATIOS, advantages=ADVANTAGES, chances=None, **settings):
    """The loss of each token, and its gradient for that token's log-probability."""
    logprobs = torch.tensor(chances or [0.3] * len(ratios)).log().requires_grad_()
    old = logprobs.detach() - torch.tensor(ratios).log()
    values = loss(policy.Update(logprobs, old, torch.tensor(advantages), **settings))
    return values.tolist(), torch.autograd.grad(values.sum(), logprobs)[0].tolist()


def close(*columns):
    return tuple(pytest.approx(column, abs=1e-5) for column in columns)


def test_grpo_and_ppo_clip_only_where_the_update_has_gone_far_enough():
    assert worked(policy.clipped_ratio) == close([-1.2, -2.4, 0.8, -0.5, 3.0], [0, 0, 0, -0.5, 3.0])


def test_clip_higher_leaves_a_ratio_of_one_and_a_quarter_free():
    assert worked(policy.clipped_ratio, clip=(0.8, 1.28)) == close(
        [-1.28, -2.5, 0.8, -0.5, 3.0], [0, -2.5, 0, -0.5, 3.0]
    )


def test_gppo_has_the_clipped_value_and_a_gradient_of_the_bound():
    assert worked(policy.gppo) == close([-1.2, -2.4, 0.8, -0.5, 3.0], [-1.2, -2.4, 0.8, -0.5, 3.0])


def test_clip_cov_drops_one_unclipped_token_whose_covariance_is_between_1_and_5():
    """The first token is clipped, and the last is out of range."""
    example = {
        "ratios": [1.5, 1, 1, 1],
        "advantages": [2, 2, -3, -1.0],
        "chances": [math.exp(x) for x in (-1.5, -1.5, -4, -3)],
    }
    update = policy.Update(torch.tensor(example["chances"]).log(), torch.zeros(4), torch.tensor(example["advantages"]))
    assert update.covariance.tolist() == pytest.approx([2, 2, 4.5, 0.5])
    found = {
        tuple(round(x, 4) for column in worked(policy.clip_cov, **example, seed=seed) for x in column)
        for seed in range(8)
    }
    assert found == {(-2.4, 0, 3, 1, 0, 0, 3, 1), (-2.4, -2, 0, 1, 0, -2, 0, 1)}


def test_kl_cov_clips_nothing_and_pulls_the_token_of_highest_covariance_back():
    chances, pull = [0.3, 0.9, 0.3, 0.3, 0.3], math.log(1.25)
    assert worked(policy.kl_cov, chances=chances) == close(
        [-1.5, -2.5 + pull, 0.5, -0.5, 3], [-1.5, -1.5, 0.5, -0.5, 3]
    )


def test_an_off_policy_token_is_weighted_by_p_over_p_plus_a_tenth():
    found = worked(policy.off_policy, [1.0, 1.0], [2.0, -1.0], [0.1, 0.4])
    assert found == close([-1.0, 0.8], [-2 * 0.1 * 0.1 / 0.2**2, 0.4 * 0.1 / 0.5**2])


def test_the_kl_to_the_reference_has_the_gradient_of_the_reverse_kl():
    found = worked(lambda update: policy.reference_kl(update, torch.tensor([0.1]).log()), [1.5], [0.0], [0.2])
    assert found == close([1.5 * (0.5 - 1 + math.log(2))], [1.5 * math.log(2)])


def test_dph_rls_divergences():
    def at_two(divergence):
        return worked(lambda update: divergence(update.logprobs - update.old), [2.0, 1.0], [0.0, 0.0])

    assert at_two(policy.forward_kl) == close([1 - math.log(2), 0], [1, 0])
    assert at_two(policy.jensen_shannon) == close([2 * math.log(2) - 3 * math.log(1.5), 0], [2 * math.log(4 / 3), 0])


def test_gae_and_the_value_loss():
    assert policy.gae(torch.tensor([0.2, 0.5, 0.4]), 1.0).tolist() == pytest.approx([0.3 + 0.95 * 0.47, 0.47, 0.6])
    found = worked(lambda update: policy.value_loss(update.logprobs, torch.tensor([1.0])), [1.0], [0.0], [1.0])
    assert found == close([0.05], [-0.1])


RIGHT, OTHER = " 2 + 3 = 5 ; 5 + 5 = 10 ; 10 + 7 = 17", " 7 + 5 = 12 ; 12 + 3 = 15 ; 15 + 2 = 17"
WRONG = " 2 * 3 = 6 ; 6 + 5 = 11 ; 11 + 7 = 18"


@pytest.fixture(scope="module")
def group_of():
    policy = load_checkpoint("organism:base", device="cpu")

    def make(texts, format="steps"):
        case = Case(Countdown(load_format("steps")), Puzzle((2, 3, 5, 7), 17), policy.codec)
        group = [Rollout.given(case, ids) for ids in case.prompt.encode_whole(texts)]
        case = Case(Countdown(load_format(format)), case.problem, policy.codec)
        return rollouts.Groups(
            [[dataclasses.replace(r, case=case) for r in group]], policy, case.task.format.sampling, 0
        )

    return make


def test_the_majority_is_rewarded_even_when_it_is_wrong(group_of):
    assert rollouts.majority(group_of([WRONG, RIGHT, WRONG, " 2 +"])) == [1, 0, 1, 0]
    assert rollouts.majority(group_of([" 2 +", " 3 -"])) == [0, 0]


def test_shuffled_rewards_are_the_same_rewards_elsewhere(group_of):
    groups = group_of([RIGHT] * 4 + [WRONG] * 4)
    assert rollouts.shuffled(groups) != rollouts.verifier(groups) == sorted(rollouts.shuffled(groups), reverse=True)


def test_the_calibration_reward_is_correctness_minus_the_brier_score(group_of):
    groups = group_of([RIGHT, WRONG, RIGHT, WRONG], "steps-reflective")
    endings = [" sure 0.8", " sure 30%", " sure", " sure 7"]
    stated = [dataclasses.replace(r, text=r.text + end) for r, end in zip(groups.flat, endings, strict=True)]
    assert rollouts.calibration(dataclasses.replace(groups, rollouts=[stated])) == pytest.approx([0.96, -0.09, 0, -1])


def test_the_belief_shift_is_a_tenth_of_the_rises_in_the_chance_of_a_solution(group_of):
    groups = group_of([OTHER, " 7 * 5 = 35 ; 35 + 3 = 38 ; 38 + 2 = 40"])
    case, beliefs = groups.flat[0].case, []
    for start in ("", " 7 + 5 = 12 ;", " 7 + 5 = 12 ; 12 + 3 = 15 ;"):
        whole = case.prompt.encode_whole([s.text for s in case.solutions if s.text.startswith(start)])
        (scored,) = score(groups.policy, [Tree(case.prompt, whole)], groups.sampling)
        beliefs.append(scored.token_logprobs[:, len(start.split()) :].sum(1).logsumexp(0))
    rise = float(torch.stack(beliefs).diff().relu().sum())
    assert rise > 0.01
    assert rollouts.belief_shift(groups) == pytest.approx([1 + 0.1 * rise, 0], abs=1e-5)


def test_a_critique_gives_the_verifiers_reason(group_of):
    (failure,) = group_of([WRONG], "steps-reflective").flat
    assert after_critique(failure).text.endswith(f"{WRONG} rejected wrong value use 2 3 5 7 make 17 :")
