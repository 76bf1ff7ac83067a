"""Access against execution: which of them carries the loss, and what is left inside the families that RL avoids."""

import pandas as pd

from entrance_lens.analysis.store import BASE, RL, Run, derived

LOW_ACCESS = 0.05


@derived
def feasible(run: Run) -> pd.DataFrame:
    """[(problem, family), (measure, checkpoint)]."""
    table = run.table("access")
    columns = ["access", "access_no_top_p", "execution"]
    return table[table["feasible"]].pivot(index=["problem", "family"], columns="checkpoint", values=columns).fillna(0)


def loss_split(run: Run) -> pd.DataFrame:
    """[problem, `access` or `execution`]: the two-factor Shapley split of the gap in predicted family coverage."""
    table, samples = feasible(run), run.manifest["study"]["samples"]

    def covered(access: str, execution: str) -> pd.Series:
        return 1 - (1 - (table["access", access] * table["execution", execution]).clip(upper=1)) ** samples

    whole, crossed = covered(BASE, BASE) - covered(RL, RL), covered(BASE, RL) - covered(RL, BASE)
    return pd.DataFrame({"access": (whole + crossed) / 2, "execution": (whole - crossed) / 2}).groupby("problem").mean()


def low_access(run: Run) -> pd.DataFrame:
    """For each problem that has any, means over the families with under 5% of RL's access to feasible ones.

    Access is exact, so choosing by it borrows no noise from the execution that is then judged.
    """
    table = feasible(run)
    access = table["access_no_top_p", RL]
    table = table[access < LOW_ACCESS * access.groupby("problem").transform("sum")]
    rates = {
        "rl_free": table["access", RL] * table["execution", RL],
        "rl_forced": table["execution", RL],
        "base_forced": table["execution", BASE],
        "chance": run.table("families").set_index(["problem", "family"])["chance"].reindex(table.index),
    }
    return pd.DataFrame(rates).groupby("problem").mean()
