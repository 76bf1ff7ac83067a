"""Each probe of one checkpoint against a plain computation, or against samples."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import SAMPLING

from entrance_lens.analysis.coverage import coverage_curves
from entrance_lens.hooks import ForcedPrefix, Sampling, Tree, sample
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import solution_table
from entrance_lens.measuring.completions import draw_samples, judge_samples
from entrance_lens.models.architectures import ARCHITECTURES
from entrance_lens.probes.entrance.entrance_measure import access_and_execution, first_token
from entrance_lens.probes.internals.streams import compare_streams, logit_lens, save_streams
from entrance_lens.probes.likelihood.likelihood_measure import likelihood
from entrance_lens.stats.estimators import plug_in_entropy
from entrance_lens.stats.intervals import mean

CUT = Sampling(temperature=0.8, top_p=0.9, max_new_tokens=16)


def test_predicted_coverage_lies_in_the_sampled_interval(pair):
    """Forty repeats of eight samples. Seven families are tested, so the interval is widened from 95% to 99.7%."""
    cases = pair.cases
    samples = draw_samples(pair.base, cases, 320, CUT, seed=0)["samples"]
    samples = samples.assign(repeat=samples["sample"] // 8, correct=samples["correct"] & samples["listed"])
    curves = coverage_curves(samples, solution_table(cases), by="repeat")
    sampled = mean(curves.query("k == 8").groupby("repeat")["family"].mean())
    predicted = metrics.measure(pair.base, cases, metrics.coverage("family", 8), CUT, [[]]).mean()
    assert predicted > 0.05
    assert abs(predicted - sampled.estimate) < 0.75 * (sampled.high - sampled.low)


def test_access_and_execution_match_free_and_forced_samples(llama):
    cases = llama.cases[:1]
    tables = access_and_execution(llama.base, cases, SAMPLING)
    access = tables["access"].set_index("family")
    opened = draw_samples(llama.base, cases, 2000, SAMPLING, seed=0)["samples"]["entrance"].value_counts() / 2000
    np.testing.assert_allclose(access["access"], opened.reindex(access.index, fill_value=0).astype(float), atol=0.04)
    success = tables["unit_probabilities"].query("unit == 'family'").set_index("label")["probability"]
    np.testing.assert_allclose((access["access"] * access["execution"])[success.index], success, rtol=1e-6)
    assert access["execution"].notna().tolist() == access["feasible"].tolist()

    tree = Tree(
        cases[0].prompt,
        [
            ids
            for ids, s in zip(cases[0].solution_tree.continuations, cases[0].solutions, strict=True)
            if s.text.startswith(" 30 -")
        ],
    )
    opening = Tree(tree.prompt, tree.prompt.encode([" 30 -"]))
    expected = (
        tiny.plain_logprobs(llama.base.model, tree).exp().sum() / tiny.plain_logprobs(llama.base.model, opening).exp()
    )
    forced = judge_samples(
        cases, sample(llama.base, [c.prompt for c in cases], 2000, SAMPLING, edits=[ForcedPrefix(" 30 -")])
    )
    assert forced["listed"].mean() == pytest.approx(float(expected), abs=0.04)


def test_a_family_that_top_p_cuts_off_has_no_access_but_still_an_execution(llama):
    narrow = Sampling(top_p=0.3, max_new_tokens=16)
    table = access_and_execution(llama.rl, llama.cases, narrow)["access"].query("feasible and access == 0")
    assert (table["access_no_top_p"] > 0).all()
    assert table["execution"].between(0, 1 + 1e-4).all()
    assert table["execution"].max() > 0.2


def test_truncated_samples_are_counted_and_never_correct(llama):
    case = llama.cases[2]
    limit = Sampling(max_new_tokens=len(case.prompt.encode([" 2 + 3 + 4"])[0]))
    cut = judge_samples([case], sample(llama.rl, [case.prompt], 3, limit, edits=[ForcedPrefix(" 2 + 3 + 4")]))
    assert cut["truncated"].all()
    assert cut["canonical"].isna().all() and not cut["correct"].any()
    assert set(cut["reason"]) == {"truncated"}
    assert any(tiny.TASK.judge(tiny.PROBLEMS[2], text).correct for text in cut["completion"])


def test_first_token_logits_and_entropy_are_the_models(llama):
    case = llama.cases[0]
    logits = tiny.plain_logits(llama.rl.model, case.prompt, [0])[0]
    table = first_token(llama.rl, [case], SAMPLING)["first_token"]
    np.testing.assert_allclose(table["logit"], logits[table["token_id"].tolist()], atol=1e-4)
    assert table["token_id"][0] == logits.argmax()
    (row,) = draw_samples(llama.rl, [case], 5, SAMPLING, seed=0)["entropy"].query("step == 0").itertuples()
    assert (row.role, row.tokens) == ("first_operand", 5)
    assert row.entropy == pytest.approx(plug_in_entropy(logits.softmax(-1)), abs=1e-4)


def test_likelihood_by_role_sums_to_the_mean_nll_of_the_solutions(llama):
    case = llama.cases[1]
    table = likelihood(llama.rl, [case])["likelihood"]
    assert table["nll"].sum() == pytest.approx(
        -tiny.plain_logprobs(llama.rl.model, case.solution_tree).mean().item(), rel=1e-4
    )
    assert table.groupby("role")["tokens"].sum()["boundary"] > 0


def test_the_lens_at_each_layer_is_the_model_cut_off_there(pair):
    case, model = pair.cases[0], pair.rl.model
    lens = logit_lens(pair.rl, [case], SAMPLING)["lens"].set_index("layer")
    blocks = model.get_submodule(ARCHITECTURES[model.config.model_type].blocks)
    for layer in (1, tiny.BLOCKS):
        skips = [block.register_forward_hook(lambda _, inputs, __: inputs[0]) for block in blocks[layer:]]
        access = case.entrances.probabilities(tiny.plain_logprobs(model, case.entrance_tree))
        for skip in skips:
            skip.remove()
        assert lens.loc[layer, "entrance_entropy"] == pytest.approx(plug_in_entropy(access), abs=1e-3)
        assert lens.loc[layer, "feasible_access"] == pytest.approx(float(access[case.feasible].sum()), rel=1e-3)


def test_saved_residuals_are_the_models_hidden_states(llama, tmp_path):
    case = llama.cases[1]
    positions = save_streams(llama.rl, [case], lambda _: tmp_path / "a.safetensors")["residual_positions"]
    (row,) = positions.query("after == ' 4'").itertuples()
    ids = torch.tensor([[*case.prompt.ids, *case.prompt.encode([" 4"])[0]]])
    hidden = torch.stack(llama.rl.model(ids, output_hidden_states=True).hidden_states)[:-1, 0, -1]
    assert row.role == "boundary"
    torch.testing.assert_close(
        load_file(tmp_path / row.file)["residual"][:-1, row.position], hidden, atol=1e-4, rtol=1e-4
    )


def test_a_stream_compared_with_itself_is_unchanged(llama):
    same, other = (compare_streams(model, llama.rl, llama.cases)["residuals"] for model in (llama.rl, llama.base))
    pd.testing.assert_series_equal(
        same[["cosine", "distance", "norm_ratio"]].mean().round(5),
        pd.Series({"cosine": 1.0, "distance": 0, "norm_ratio": 1}),
    )
    assert (other["distance"] > 0).all()
