"""The samples that carry most of the map are read again, for what would be too large to store of them all."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch

from entrance_lens.engine.distribution import next_token, softened
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.hooks import Hook, HookTokens, Sampling, Site, Tree, score
from entrance_lens.measuring.batch import WRITTEN, Batch, Step
from entrance_lens.measuring.cases import Tables
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.probes.layer_map import carriers, credit, token_parts
from entrance_lens.runs.manifest import BASE, RL, digest

LARGEST_SCORE = 127
"""A sample's largest score is stored as this, so that each takes a byte and most are zero."""


def rereading_steps(batch: Batch) -> Iterator[Step]:
    chosen = carriers.samples_to_read_again(batch.results)
    if chosen.empty:
        return
    problems = set(chosen["problem"])
    step = partial(
        Step,
        depends={"of": digest(sorted(chosen.to_numpy().tolist()))},
        cases=[case for case in batch.cases if case.key in problems],
    )
    yield step("choices", partial(_choices, chosen), title="each checkpoint's choices")
    yield step("site_scores", partial(_site_scores, chosen), title="the leading samples' tokens, site by site")


def _written(chosen: pd.DataFrame, batch: Batch) -> tuple[pd.DataFrame, list[Written]]:
    """The keys of the chosen samples that are of the batch's problems, and those samples."""
    prompts = {case.key: case.prompt for case in batch.cases}
    rows = chosen[chosen["problem"].isin(prompts)].merge(batch.results.table(credit.TOKEN_TABLE), on=credit.KEYS)
    return rows[credit.KEYS], [Written(prompts[row.problem], tuple(map(int, row.ids))) for row in rows.itertuples()]


def _choices(chosen: pd.DataFrame, batch: Batch) -> Tables:
    keys, samples = _written(chosen, batch)
    trees = [Tree(sample.prompt, [sample.ids]) for sample in samples]
    tables = [
        keys.assign(kind=label).join(likeliest_tokens(model, trees, batch.sampling))
        for label, model in ((BASE, batch.base), (RL, batch.rl))
    ]
    return {token_parts.CHOICES: pd.concat(tables).sort_index(kind="stable", ignore_index=True)}


def _site_scores(chosen: pd.DataFrame, batch: Batch) -> Tables:
    keys, samples = _written(chosen, batch)
    rows = {}
    for t, places in keys.groupby("t").indices.items():
        point = PointOnPath(batch.rl, batch.base, t, keeps_sites=True)
        found = point.slopes_of_samples([samples[place] for place in places], softened(batch.sampling))
        for place, slopes in zip(places, found, strict=True):
            scale = np.abs(slopes.by_token).max() / LARGEST_SCORE or 1.0
            rows[place] = {"scale": scale, "scores": (slopes.by_token / scale).round().astype(np.int8).ravel()}
    return {token_parts.SITE_SCORES: keys.join(pd.DataFrame.from_dict(rows, orient="index"))}


@torch.no_grad()
def likeliest_tokens(model: Checkpoint, trees: Sequence[Tree], sampling: Sampling) -> pd.DataFrame:
    """A row for each tree of one sample: each `written` token's chance, and each step's best `tokens` and `chances`.

    They are picked on the device, from the distribution that sampling draws from.
    """
    ids = [np.zeros((tree.lengths[0], token_parts.CHOICES_KEPT), np.int64) for tree in trees]
    chances = [np.zeros(of_tree.shape, np.float32) for of_tree in ids]

    def keep_the_best(logits: torch.Tensor, _: Site, tokens: HookTokens) -> None:
        table = next_token(logits.float(), sampling)
        logprobs, columns = table.logprobs.topk(token_parts.CHOICES_KEPT)
        best = columns if table.ids is None else table.ids.gather(1, columns)
        rows = (tensor.tolist() for tensor in (tokens.prompts, tokens.positions, best, logprobs.exp()))
        for tree, position, its_ids, its_chances in zip(*rows, strict=True):
            step = position - trees[tree].root
            ids[tree][step] = its_ids
            chances[tree][step] = its_chances

    scored = score(model, trees, sampling, edits=[Hook(keep_the_best, [UNEMBEDDING], WRITTEN, sees_tokens=True)])
    piece = trees[0].prompt.codec.piece
    return pd.DataFrame(
        {
            "written": one.token_logprobs[0].exp().numpy().round(3),
            "tokens": [piece(int(token)) if p else "" for token, p in zip(its_ids.flat, its_chances.flat, strict=True)],
            "chances": its_chances.ravel().round(3),
        }
        for one, its_ids, its_chances in zip(scored, ids, chances, strict=True)
    )
