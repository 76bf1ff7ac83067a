"""The confidence that samples state, and whether a thicket's members settle on different entrances."""

from collections.abc import Sequence

import torch

from entrance_lens.engine.distribution import entropy
from entrance_lens.hooks import Sampling, sample, score
from entrance_lens.measuring.cases import Case, Tables, stack, without_top_p
from entrance_lens.measuring.metrics import covered
from entrance_lens.models.checkpoint import Checkpoint, Thicket
from entrance_lens.tasks.judging import verdict


def confidence(checkpoint: Checkpoint, cases: Sequence[Case], count: int, sampling: Sampling, seed: int) -> Tables:
    """`confidence`, keyed by problem and sample. It is missing where none is stated.

    The random numbers are those of the samples, so these are the same samples, carried on past the stop text.
    """
    groups = sample(checkpoint, [case.open_prompt for case in cases], count, sampling, seed=seed)
    columns = [
        {
            "sample": range(count),
            "correct": [verdict(case.task, case.problem, one.text, one.truncated).correct for one in group],
            "confidence": [case.task.format.stated_confidence(one.text) for one in group],
        }
        for case, group in zip(cases, groups, strict=True)
    ]
    return {"confidence": stack(cases, columns).astype({"confidence": float})}


@torch.no_grad()
def members(thicket: Thicket, cases: Sequence[Case], sampling: Sampling, unit: str, counts: Sequence[int]) -> Tables:
    """`members`, keyed by problem and n. `divergence` is the information, in nats, in the entrance about the member.

    Three coverages are exact sums over the listed solutions. `member` is a member's own, and `thicket` that of equal
    shares from all. `shared_entrances` is a member's if it opened as the whole thicket does and then went on in its own
    way. So `shared_entrances - member` is what the entrances alone add, of the thicket's lead `thicket - member`.
    """
    trees = [tree for case in cases for tree in (case.entrance_tree, case.solution_tree)]
    scores = [[s.logprobs for s in score(member, trees, without_top_p(sampling))] for member in thicket.members()]
    rows = []
    for index, case in enumerate(cases):
        access = torch.stack([case.entrances.probabilities(of_member[2 * index]) for of_member in scores]).clamp(
            min=1e-300
        )
        opening = [
            case.entrances.labels.index(solution.family or str(case.task.judge(case.problem, solution.text).entrance))
            for solution in case.solutions
        ]
        written = torch.stack([of_member[2 * index + 1] for of_member in scores])
        reopened = written + (access.mean(0) / access).log()[:, opening]
        alone, shared = (torch.stack(list(map(case.units[unit].probabilities, x))) for x in (written, reopened))
        shares = access / access.sum(1, keepdim=True)
        divergence = float(entropy(shares.mean(0).log()) - entropy(shares.log()).mean())
        rows.append(
            [
                {
                    "n": n,
                    "member": float(covered(alone, n)),
                    "shared_entrances": float(covered(shared, n)),
                    "thicket": float(1 - ((1 - alone.clamp(max=1)) ** (n / len(alone))).prod(0).mean()),
                    "divergence": divergence,
                }
                for n in counts
            ]
        )
    return {"members": stack(cases, rows)}
