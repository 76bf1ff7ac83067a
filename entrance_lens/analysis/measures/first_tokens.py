"""The logits of the tokens that can begin an entrance, in the base and after RL."""

import pandas as pd

from entrance_lens.runs.store import BASE, RL, Run, derived


@derived
def by_rank(run: Run) -> pd.DataFrame:
    """Keyed by checkpoint, problem and the token's `rank` in the base. A problem with only one such token is left out.

    Only differences of logits mean anything, so each `logit` is taken from the mean of its problem's.
    """
    keys = ["checkpoint", "problem"]
    table = run.table("first_token").query(f"begins_entrance and checkpoint in {[BASE, RL]}")
    table = table[table.groupby(keys)["logit"].transform("size") > 1]
    in_base = table[table["checkpoint"] == BASE]
    ranks = in_base.groupby("problem")["logit"].rank(method="first", ascending=False).astype(int)
    table = table.merge(in_base[["problem", "token_id"]].assign(rank=ranks))
    return table.assign(logit=table["logit"] - table.groupby(keys)["logit"].transform("mean"))


def are_compared(run: Run) -> bool:
    return "first_token" in run.tables and RL in set(by_rank(run)["checkpoint"])


def leads(run: Run) -> pd.DataFrame:
    """[problem, checkpoint]: by how much each checkpoint's own favourite leads its runner-up."""
    logits = by_rank(run).groupby(["problem", "checkpoint"])["logit"]
    return logits.agg(lambda of_tokens: of_tokens.max() - of_tokens.nlargest(2).min()).unstack()


def keeps_the_favourite(run: Run) -> pd.Series:
    """By problem, 1 if RL's favourite is the base's."""
    in_rl = by_rank(run).query(f"checkpoint == {RL!r}")
    favourites = in_rl.loc[in_rl.groupby("problem")["logit"].idxmax()].set_index("problem")
    return (favourites["rank"] == 1).astype(float)
