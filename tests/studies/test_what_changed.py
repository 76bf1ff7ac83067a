"""The probes that say what changed, in whole studies."""

import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

from entrance_lens import InputError, Probe, compare, hooks, load_checkpoint
from entrance_lens.analysis import arms, coverage
from entrance_lens.drawing.layout import plot
from entrance_lens.engine.edits import NeuronSwap
from entrance_lens.engine.plan import Plan
from entrance_lens.figures import figure_names, figure_table
from entrance_lens.models.parts import neuron_count
from entrance_lens.probes import timing
from entrance_lens.probes.internals import directions, entrance_readers, internal_results
from entrance_lens.probes.tokens import token_measure, token_results
from entrance_lens.probes.weights import weight_measure
from entrance_lens.studies import resolve
from entrance_lens.studies.study import Study

PROBES = "access,decisive,forks,when,directions,ranks,neurons"


@pytest.fixture(scope="module", autouse=True)
def few_doses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(token_measure.DOSES, True, (token_results.RECOVERED,))
        patch.setitem(directions.DIRECTION_COUNTS, True, (1, 96))
        patch.setitem(weight_measure.RANKS_TRIED, True, (1, 96))
        patch.setitem(token_measure.ENDINGS, True, 4)
        patch.setattr(entrance_readers, "MOST_LAYERS", 2)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"problems": 5, "samples": 8, "probes": PROBES, "save_residuals": True, "figures": False}
    return compare("organism:base", ["organism:rl-50", "organism:rl"], out=tmp_path_factory.mktemp("run"), **settings)


def test_what_is_found_on_the_selection_problems_is_tested_on_the_others(run):
    problems = run.table("problems")
    for table in ("cross_sampling", "directions", "entrance_reading", "neurons"):
        assert set(run.table(table)["problem"]) == set(problems.loc[~problems["selection"], "problem"])
    assert run.table("neuron_ranking")["n"].iloc[0] == problems["selection"].sum()


def test_the_decisive_tokens_are_at_roles_that_the_map_credits_and_the_control_has_as_many(run):
    chosen_on = run.table("problems").query("selection")["problem"]
    credited = (
        run.table("attribution").loc[lambda cells: cells["problem"].isin(chosen_on)].groupby("role")["value"].sum()
    )
    sampled = coverage.gap(coverage.sampled(run, "distinct"))
    for writer in ("base", "rl"):
        by_role = token_results.decisive_by_role(run, writer).sum()
        assert by_role.any() and (credited[by_role.index[by_role > 0]] > 0).all()
        share = run.table("decisive_fit").set_index("writer")["share"][writer]
        assert token_results.handed(run, writer, arms.RANDOM)[token_results.RECOVERED].estimate == pytest.approx(
            share, abs=0.05
        )
    found = arms.response(run, token_results.TABLE, "coverage")
    assert found.gap.tolist() == sampled[found.gap.index].tolist()


def test_swapping_every_neuron_gives_the_bases_mlp_and_one_neuron_only_its_weights(pair):
    site = hooks.Site("mlp", 1)
    count, before, donor = (
        neuron_count(pair.rl.network.units[site]),
        *(c.network.units[site] for c in (pair.rl, pair.base)),
    )
    every, one = (
        Plan(pair.rl, [NeuronSwap(pair.base, site, neurons=neurons)], ()).network().units[site]
        for neurons in (tuple(range(count)), (3,))
    )
    for name, weight in before.module.named_parameters():
        if weight.ndim == 2:
            assert every.module.get_parameter(name).equal(donor.module.get_parameter(name))
            assert (one.module.get_parameter(name) != weight).sum() == weight.numel() // count
    streams = torch.randn(1, 4, pair.rl.model.config.hidden_size)
    made = []
    for unit in (before, one):
        unit.tapped(lambda neurons: made.append(neurons) or neurons).module(streams)
    assert (made[0] != made[1]).any(0).nonzero().tolist() == [[3]]


def test_all_directions_together_are_the_whole_stream_whichever_basis_they_are(run):
    found = arms.response(run, "directions", "coverage").changes
    assert found[internal_results.PATCHED, 96.0].tolist() == pytest.approx(found[arms.RANDOM, 96.0].tolist(), abs=1e-4)
    assert found[internal_results.PATCHED, 96.0].mean() > found[arms.RANDOM, 1.0].abs().mean()
    assert run.table("difference_shares").groupby("problem")["share"].sum().tolist() == pytest.approx([1] * 3, abs=1e-4)


def test_the_map_over_training_adds_up_at_each_step(run):
    exact, totals = coverage.predicted(run, "distinct"), timing.totals(run, "diversity")
    assert list(totals) == [0, 50, 300]
    for step, label in ((50, "rl-1"), (300, "rl")):
        assert totals[step].mean() == pytest.approx((exact["base"] - exact[label]).mean(), abs=0.01)


def test_a_forks_rises_lead_from_its_start_to_certainty(run):
    starts = (
        run.table("forks").query("step == 0 and writer == 'base' and finisher == 'rl'").set_index("problem")["same"]
    )
    assert (token_results.decided_by_role(run, "base", "rl").sum(axis=1) + starts).tolist() == pytest.approx([1] * 5)


def test_paired_activations_are_the_two_checkpoints_streams_on_the_same_tokens(run):
    block, problem = int(run.table("difference_directions")["block"].iloc[0]), run.table("problems").iloc[0]
    files = list(run.folder.glob(f"paired/block-{block}/*.safetensors"))
    assert len(files) == 5
    firsts = torch.stack([load_file(path)["activations"][0] for path in files])
    record = hooks.Record(site := hooks.Site("residual", block), positions=-1)
    models = map(load_checkpoint, ("organism:base", "organism:rl"))
    pair = [hooks.score(model, [(problem["prompt"], [])], hooks.Sampling(), record=record)[0] for model in models]
    assert (firsts - torch.cat([own.recorded[site] for own in pair])).abs().amax((1, 2)).min() < 1e-3


def test_each_has_a_figure_and_a_finding(run):
    wanted = {
        "cross_sampling",
        "divergence",
        "forks",
        "when",
        "entrance_readers",
        "directions",
        "spectrum",
        "ranks",
        "neurons",
    }
    assert wanted <= set(figure_names(run)) and all(plot(figure_table(run, name)) for name in wanted)
    findings = " ".join(run.summary["findings"])
    told = (
        "decisive tokens",
        "first trace",
        "changes before pass@1",
        "linear probe",
        "one direction",
        "bfloat16",
        "Ranks",
        "neurons",
    )
    assert [words for words in told if words not in findings] == []
    assert run.summary["changes"]["ranks"]["for_80_percent"]["estimate"] is None  # Five problems establish no gap.


def test_long_samples_are_read_in_parts_with_the_same_result(tmp_path, monkeypatch):
    def divergences(batch):
        whole = token_measure.token_table(batch, batch.cases[0], "base")
        with monkeypatch.context() as patch, hooks.memory_budget(0.002):
            patch.setattr("entrance_lens.measuring.batch.TOKENS_AT_ONCE", 1)
            in_parts = token_measure.token_table(batch, batch.cases[0], "base")
        pd.testing.assert_frame_equal(in_parts.reset_index(drop=True), whole, atol=1e-4)
        return [{"problem": batch.cases[0].key, "tokens": len(whole), "most": whole["divergence"].max()}]

    base, rl = (tiny.save(tiny.random_model("llama", seed), tmp_path / str(seed)) for seed in (0, 1))
    settings = {
        "problems": 1,
        "samples": 3,
        "max_new_tokens": 300,
        "format": "think",
        "temperature": 0.1,
        "top_p": 1,
        "figures": False,
    }
    found = compare(base, rl, out=tmp_path / "out", probes=[Probe("long", divergences, of="pair")], **settings)
    assert (
        found.table("long")["tokens"].item()
        == found.table("samples").query("checkpoint == 'base'")["tokens"].sum()
        > 300
    )
    assert found.table("long")["most"].item() > 0


def test_a_fit_is_kept_until_its_problems_change(tmp_path, capsys):
    def fit(batch):
        print("fitted on", len(batch.cases))
        return [{"temperature": 1.0 + len(batch.cases)}]

    def measure(batch):
        return batch.outcomes(batch.rl, [hooks.Temperature(batch.results.table("hot_fit")["temperature"].item())])

    def study(problems, fit=fit):
        settings = {
            "problems": problems,
            "samples": 2,
            "probes": [Probe("hot", measure, of="pair", fit=fit)],
            "figures": False,
        }
        return compare("organism:base", "organism:rl", out=tmp_path, **settings)

    first, second, third = (study(problems).table("hot")["pass_at_1"] for problems in (2, 3, 4))
    assert capsys.readouterr().out == "fitted on 1\nfitted on 2\n" and first[0] == second[0] > third[0]
    with pytest.raises(InputError, match="no column 'problem'"):
        study(4, lambda batch: [{"problem": batch.cases[0].key}])


def test_these_probes_run_only_when_they_are_named(tmp_path):
    (path := tmp_path / "p.jsonl").write_text('{"problem": "What is 6 * 7?", "answer": "42"}')
    folder = tiny.save(tiny.random_model("llama"), tmp_path / "model")

    def default(**settings):
        return set(resolve.resolve(Study.parse({"base": folder, "rl": folder, **settings}, "test")).probes)

    assert default(task="math", problems=path) & set(PROBES.split(",")) == {"access"}
    assert "decisive" not in default(problems=1, format="think")
