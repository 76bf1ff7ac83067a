"""When: each checkpoint's gap to the base, in diversity and in pass@1, divided among the layers."""

import pandas as pd

from entrance_lens.analysis import arms, groups
from entrance_lens.measuring.batch import Batch
from entrance_lens.probes.layer_map.integration import maps_of
from entrance_lens.runs.manifest import BASE, RL


def when(batch: Batch) -> pd.DataFrame:
    """Keyed by problem and group of layers, with its part of the gap in `diversity` and `pass_at_1`: base minus this.

    Diversity is coverage, or pass@k where that is not defined. The methods are those of the study's own map.
    """
    run = batch.results
    samples = batch.results.table("samples")
    samples = samples.assign(checkpoint=samples["checkpoint"].map({BASE: BASE, batch.checkpoint: RL}))
    of_this_pair = run.with_tables({"samples": samples.dropna(subset="checkpoint")})
    measures = list(arms.outcome_columns(run).values())
    settings = (batch.samples, batch.sampling, batch.seed)
    maps = maps_of(batch.base, batch.model, batch.cases, measures, *settings, of_this_pair)

    setting = run.manifest["study"]["groups"] or (groups.EACH_BLOCK if batch.is_exact else groups.THIRDS)
    chosen = groups.layer_groups(setting, batch.base.network.blocks)
    place_of = {block: place for place, group in enumerate(chosen) for block in group or (-1,)}
    columns = {}
    for name, tables in zip(("diversity", "pass_at_1"), maps, strict=True):
        cells = tables["attribution"]
        columns[name] = cells.groupby([cells["block"].map(place_of).rename("group"), "problem"])["value"].sum(
            min_count=1
        )
    table = pd.DataFrame(columns).swaplevel().reset_index()
    return table.assign(group=[groups.group_name(chosen[place]) for place in table["group"]])
