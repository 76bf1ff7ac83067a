"""A study's length limit: a budget that was given, or one that doubles for as long as that brings answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from entrance_lens.runs.store import has_a_budget
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.format import MAX_NEW_TOKENS, Format

FEW = 0.02
"""So small a share of a checkpoint's samples may stay cut off."""
LEAST_YIELD = 0.1
"""More tokens have stopped bringing answers once doubling them ends a smaller share of the cut-off samples."""
PATIENCE = 8192
"""Tokens. Until most samples have ended, a model may only be slow to answer, and gets at least so many."""


@dataclass(frozen=True)
class Length:
    is_budget: bool
    room: int | None
    """The most tokens that the model's context holds after every prompt, if its config says."""

    @property
    def most(self) -> int:
        return min(self.room or MAX_NEW_TOKENS, MAX_NEW_TOKENS)

    def in_words(self, limit: int) -> str:
        if self.is_budget:
            return f"a budget of {limit:,} tokens"
        return f"{limit:,} tokens at first, and up to {self.most:,} for those that are cut off"

    def next_limit(self, limit: int, samples: Mapping[str, pd.DataFrame]) -> int | None:
        """From each checkpoint's samples under this limit. None if it is to stay."""
        if self.is_budget or limit >= self.most or not any(_needs_more(table, limit) for table in samples.values()):
            return None
        return min(2 * limit, self.most)


def _needs_more(samples: pd.DataFrame, limit: int) -> bool:
    cut_off = (samples["reason"] == Reason.TRUNCATED).fillna(False)
    if cut_off.mean() <= FEW:
        return False
    ended_lately = (~samples["truncated"] & (samples["tokens"] > limit // 2)).sum()
    still_pays = ended_lately >= LEAST_YIELD * (ended_lately + cut_off.sum())
    return bool(still_pays or (cut_off.mean() > 0.5 and limit < PATIENCE))


def choose_limit(
    study: Study, format: Format, room: int | None, stored: Mapping[str, Any] | None
) -> tuple[int, Length]:
    """The limit to start from. A stored run goes on from its own, and keeps a budget until it is given another."""
    budget = study.max_new_tokens or (format.sampling.max_new_tokens if format.sets_a_budget else None)
    if budget:
        return budget, Length(True, room)
    if stored:
        return stored["study"]["sampling"]["max_new_tokens"], Length(has_a_budget(stored), room)
    length = Length(False, room)
    return min(format.sampling.max_new_tokens, length.most), length
