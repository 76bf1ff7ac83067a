"""Negative log-likelihood of the enumerated solutions, by position, at temperature 1.

The likelihood shift is the difference between two checkpoints' tables. Every solution counts equally, so
the shift says how far a checkpoint moved from the whole solution set, not from what it would sample. In free reasoning
the solutions follow sampled preambles, and their openings are scored again where the samples first retry.
"""

from collections.abc import Sequence

from entrance_lens.engine.prompts import ROLE_INDEX
from entrance_lens.hooks import Role, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.exact import Case, Tables, by_step_and_role, stack, uncapped
from entrance_lens.probes.probe import LISTED_SOLUTIONS, Cost, Probe


def likelihood(checkpoint: Checkpoint, cases: Sequence[Case]) -> Tables:
    """`likelihood`, keyed by problem, step and role. `tokens` and `nll` are per solution."""
    trees, tables = [case.solution_tree for case in cases], []
    for scored in score(checkpoint, trees, uncapped(trees)):
        roles, written = scored.tree.step_roles, scored.tree.written
        solutions = (roles[:, 0] != ROLE_INDEX[Role.RETRY]).sum()
        sums = by_step_and_role(written.nonzero()[1], roles[written], -scored.token_logprobs.numpy()[written])
        tables.append(
            sums.assign(tokens=sums["tokens"] / solutions, nll=sums["total"] / solutions).drop(columns="total")
        )
    return {"likelihood": stack(cases, tables)}


LIKELIHOOD = Probe(
    "likelihood",
    lambda batch: likelihood(batch.model, batch.cases),
    tables={"likelihood": "problem step role tokens nll"},
    settings=(),
    requires=(LISTED_SOLUTIONS,),
    cost=lambda size: Cost(scored=2 * size.solutions),
)
