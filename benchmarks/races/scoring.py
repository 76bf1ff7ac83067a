"""The log-probabilities of 16 solutions of one problem."""

import random

import torch

from entrance_lens.hooks import Sampling, Tree, score
from races import subjects
from races.track import Result, agree, race


@torch.no_grad()
def solutions() -> dict[str, Result]:
    checkpoint, model, prompt = subjects.ours(subjects.RL), subjects.plain(subjects.RL), subjects.prompt()
    texts = random.Random(0).sample([solution.text for solution in subjects.TASK.solutions(subjects.PROBLEM)], 16)
    written = prompt.encode_whole(texts)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt.ids + own) for own in written], True, -1)
    ids = ids.to(subjects.device())
    longest, targets = max(map(len, written)), ids[:, len(prompt.ids) :]

    def padded(keep):
        logits = model(ids[:, :-1].clamp(min=0), ids[:, :-1] >= 0, use_cache=False, logits_to_keep=keep).logits
        logprobs = logits[:, -longest:].float().log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0]
        return logprobs.where(targets >= 0, 0).sum(-1)

    ours = race("entrance-lens", lambda _: score(checkpoint, [Tree(prompt, written)], Sampling())[0].logprobs, 7)
    peers = {
        "scoring": race("a padded batch", lambda _: padded(0), 2),
        "scoring_kept_logits": race("a padded batch, logits_to_keep", lambda _: padded(longest), 2),
    }
    return {name: Result(ours, [peer], agree(ours.outputs[0], peer.outputs[0])) for name, peer in peers.items()}
