"""Whether samples that were given as one checkpoint's are really the other's.

On average a model finds its own samples at least as likely as any other model does. So samples that the other
checkpoint finds clearly likelier were given under the wrong name, and would reverse every verdict.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.probes.inputs.traces import Trace
from entrance_lens.runs.store import BASE, RL
from entrance_lens.studies.elsewhere.reading import GivenSamples

SAMPLES_SCORED, TOKENS_SCORED = 256, 512
FLOOR = math.log(1e-4)
"""For a token outside top-p, where another engine's rounding may have put it."""
LEAST_NATS = math.log(1e6)
"""A model's own samples, taken together, are a million times likelier under another at most once in a million."""
STANDARD_ERRORS = 2
"""So that a few odd samples cannot decide."""


def refuse_the_others_samples(label: str, given: GivenSamples, pair: Sequence[Checkpoint], sampling: Sampling) -> None:
    in_turns = [trace for traces in zip(*given.traces.values(), strict=True) for trace in traces][:SAMPLES_SCORED]
    by_label = {name: _logprobs(model, in_turns, sampling) for name, model in zip((BASE, RL), pair, strict=True)}
    other = RL if label == BASE else BASE
    lead = by_label[other] - by_label[label]
    if len(lead) > 1 and lead.sum() > max(LEAST_NATS, STANDARD_ERRORS * lead.std(ddof=1) * math.sqrt(len(lead))):
        raise InputError(
            f"The samples that are given for '{label}' are likelier under '{other}', by {lead.mean():.2f} nats a "
            f"sample over {len(lead)} of them. The files of --samples-from seem to be exchanged. If they are not, "
            "give the prompt, temperature and top-p that they were drawn with."
        )


@torch.no_grad()
def _logprobs(model: Checkpoint, traces: Sequence[Trace], sampling: Sampling) -> np.ndarray:
    trees = [Tree(trace.case.prompt, [trace.ids[:TOKENS_SCORED]]) for trace in traces]
    return np.array([float(scored.token_logprobs.clamp(min=FLOOR).sum()) for scored in score(model, trees, sampling)])
