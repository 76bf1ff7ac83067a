"""When: each checkpoint's gap to the base, in diversity and in pass@1, divided among the layers."""

import pandas as pd

from entrance_lens.analysis.maps import groups, outcomes, slopes
from entrance_lens.analysis.maps.groups import Group
from entrance_lens.probes.layers import metrics
from entrance_lens.probes.layers.attribution import BACKWARD_PASSES, GRADIENT_PASSES, attribute_each
from entrance_lens.probes.layers.path import path_samples
from entrance_lens.probes.probe import ONE_SET_OF_LAYERS, VERIFIER, Batch, Probe
from entrance_lens.runs.store import BASE, RL

PASSES_OF_TWO_MAPS, SAMPLED_STEPS = GRADIENT_PASSES + BACKWARD_PASSES, 5


def when(batch: Batch) -> pd.DataFrame:
    """Keyed by problem and group of layers, with its part of the gap in `diversity` and `pass_at_1`: base minus this.

    Diversity is coverage, or pass@k where that is not defined. The methods are those of the study's own map.
    """
    chosen = _groups(batch)
    table = (_exact if batch.is_exact else _sampled)(batch, chosen)
    order = {groups.group_name(group): place for place, group in enumerate(chosen)}
    return table.sort_values("group", key=lambda names: names.map(order), kind="stable")


def _groups(batch: Batch) -> list[Group]:
    manifest = batch.results.manifest
    setting = manifest["study"]["groups"] or (groups.EACH_BLOCK if batch.is_exact else groups.THIRDS)
    return groups.layer_groups(setting, manifest["model"]["blocks"])


def _name_of_each_block(chosen: list[Group]) -> dict[int, str]:
    return {block: groups.group_name(group) for group in chosen for block in group or (-1,)}


def _exact(batch: Batch, chosen: list[Group]) -> pd.DataFrame:
    name_of = _name_of_each_block(chosen)
    wanted = {"diversity": metrics.coverage(batch.unit, batch.samples), "pass_at_1": metrics.PASS_AT_1}
    maps, columns = attribute_each(batch.base, batch.model, batch.cases, list(wanted.values()), batch.sampling), {}
    for name, tables in zip(wanted, maps, strict=True):
        cells = tables["attribution"]
        columns[name] = cells.assign(group=cells["block"].map(name_of)).groupby(["problem", "group"])["value"].sum()
    return pd.DataFrame(columns).reset_index()


def _sampled(batch: Batch, chosen: list[Group]) -> pd.DataFrame:
    results, keys = batch.results, [case.key for case in batch.cases]
    in_order, by_key = results.table("problems")["problem"], dict(zip(keys, batch.cases, strict=True))
    path = []
    for t, problems in slopes.points(slopes.FIRST_OFFSETS):
        if cases := [by_key[key] for key in in_order[problems] if key in by_key]:
            path.append(path_samples(batch.base, batch.model, cases, t, batch.samples, batch.sampling, batch.seed))
    samples = results.table("samples").query("problem in @keys")
    samples = samples.assign(checkpoint=samples["checkpoint"].map({BASE: BASE, batch.checkpoint: RL}))
    tables = {"samples": samples.dropna(subset="checkpoint"), slopes.TABLE: pd.concat(path, ignore_index=True)}
    pair = results.with_tables(tables)
    name_of, columns = _name_of_each_block(chosen), {}
    for name, measure in (("diversity", "pass_at_k" if batch.unit == "entropy" else batch.unit), ("pass_at_1",) * 2):
        found = outcomes.slopes_of(pair, measure)
        by_site = pd.DataFrame(found.pinned(outcomes.sampled_gap(pair, measure)).sum(-1), found.problems)
        names = [name_of[block] for block, _ in slopes.sites(by_site.shape[1])]
        columns[name] = by_site.T.groupby(pd.Index(names, name="group")).sum(min_count=1).T.stack()
    return pd.DataFrame(columns).reset_index()


WHEN = Probe(
    "when",
    when,
    of="against_base",
    tables={"when": "problem group diversity pass_at_1"},
    settings=("samples", "groups"),
    requires=(ONE_SET_OF_LAYERS, VERIFIER),
    completions=lambda batch: slopes.POINTS_A_PROBLEM * batch.samples,
    cost=lambda size: size.arms((size.checkpoints - 1) * (PASSES_OF_TWO_MAPS if size.is_exact else SAMPLED_STEPS)),
)
