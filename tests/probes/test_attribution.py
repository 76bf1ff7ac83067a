import copy

import numpy as np
import pytest
import tiny
import torch
from tiny import SAMPLING
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from entrance_lens import load_checkpoint
from entrance_lens.analysis.groups import sliding_windows
from entrance_lens.hooks import ModuleSwap, Role, branches
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case
from entrance_lens.probes.layer_map import integration
from entrance_lens.probes.layer_map.integration import attribute, attribute_each
from entrance_lens.probes.layer_map.sweeps import Cell, interventions, swap_cells, sweep
from entrance_lens.tasks.countdown.puzzles import Countdown, held_out
from entrance_lens.tasks.format import load_format

COVERAGE = metrics.coverage("family", 16)


@pytest.mark.parametrize("metric", [COVERAGE, metrics.ENTRANCE_ENTROPY], ids=["coverage", "entropy"])
def test_cells_sum_to_the_gap_within_two_percent(pair, metric):
    cases = pair.cases
    base, rl = (metrics.measure(model, cases, metric, SAMPLING, [[]])[0] for model in (pair.base, pair.rl))
    cells = attribute(pair.base, pair.rl, cases, metric, SAMPLING)["attribution"]
    total = cells.groupby("problem", sort=False)["value"].sum().to_numpy()
    assert np.abs(base - rl).mean() > 0.01
    assert np.abs(total - (base - rl)).mean() < 0.02 * np.abs(base - rl).mean()


def test_under_top_p_the_map_is_of_the_gap_under_top_p(llama):
    cut = SAMPLING.model_copy(update={"top_p": 0.8})
    base, rl, uncut = (
        metrics.measure(model, llama.cases, COVERAGE, sampling, [[]])[0]
        for model, sampling in ((llama.base, cut), (llama.rl, cut), (llama.rl, SAMPLING))
    )
    total = attribute(llama.base, llama.rl, llama.cases, COVERAGE, cut)["attribution"].groupby("problem", sort=False)
    assert np.abs(rl - uncut).mean() > 0.02
    assert np.abs(total["value"].sum() - (base - rl)).mean() < 0.03 * np.abs(base - rl).mean()


def test_maps_that_share_their_forward_passes_equal_those_made_alone(llama):
    wanted = [COVERAGE, metrics.PASS_AT_1]
    together = attribute_each(llama.base, llama.rl, llama.cases, wanted, SAMPLING)
    for metric, tables in zip(wanted, together, strict=True):
        alone = attribute(llama.base, llama.rl, llama.cases, metric, SAMPLING)
        assert all(tables[name].equals(table) for name, table in alone.items())
    assert not together[0]["attribution"].equals(together[1]["attribution"])


def test_predicted_coverage_equals_the_formula_on_plain_probabilities(llama):
    case = llama.cases[0]
    probabilities = tiny.plain_logprobs(llama.rl.model, case.solution_tree).exp().numpy()
    families = np.array([solution.family for solution in case.solutions])
    expected = np.mean([1 - (1 - probabilities[families == family].sum()) ** 16 for family in set(families)])
    assert metrics.measure(llama.rl, [case], COVERAGE, SAMPLING, [[]])[0, 0] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def planted(llama, tmp_path):
    """The base with the RL checkpoint's MLP in block 1, and no other difference."""
    model = copy.deepcopy(llama.base.model)
    model.model.layers[1].mlp.load_state_dict(llama.rl.model.model.layers[1].mlp.state_dict())
    return load_checkpoint(tiny.save(model, tmp_path), device="cpu")


def test_only_the_site_that_differs_gets_any_credit(llama, planted):
    cells = attribute(llama.base, planted, llama.cases, COVERAGE, SAMPLING)["attribution"]
    size = cells["value"].abs().groupby([cells["part"], cells["block"]]).sum()
    assert size.pop(("mlp", 1)) > 0.01
    assert size.max() < 1e-5


def test_sweeps_find_the_block_in_both_directions_and_the_residual_patch_is_cumulative(llama, planted):
    cases = llama.cases
    base, rl = (metrics.measure(model, cases, COVERAGE, SAMPLING, [[]])[0] for model in (llama.base, planted))
    table = sweep(llama.base, planted, cases, COVERAGE, SAMPLING, interventions(alpha=1.0))["sweeps"]
    effects = table.query("span == 'block'").groupby(["intervention", "direction", "first"])["effect"].apply(np.array)
    for direction in ("restore", "induce"):
        np.testing.assert_allclose(effects["weight_blend", direction, 1], base - rl, atol=1e-6)
        for kind in ("weight_blend", "module_swap"):
            np.testing.assert_allclose([effects[kind, direction, 0], effects[kind, direction, 2]], 0, atol=1e-6)
        assert np.abs(effects["residual_patch", direction, 2]).max() > 1e-3


def test_a_cell_swap_is_a_module_swap_and_counts_problems_without_the_role(llama):
    cases, edit = llama.cases, ModuleSwap(llama.base, branches([2]), [Role.BOUNDARY])
    table = swap_cells(llama.base, llama.rl, cases, [Cell("2", Role.BOUNDARY)], COVERAGE, SAMPLING)["cell_swaps"]
    before, after = metrics.measure(llama.rl, cases, COVERAGE, SAMPLING, [[], [edit]])
    np.testing.assert_allclose(table["effect"], after - before, atol=1e-7)
    assert table["reached"].tolist() == (table["effect"].abs() > 1e-7).tolist() == [False, True, False, False]


def test_a_path_that_cannot_be_integrated_stops_at_128_steps_and_is_not_rescaled(llama):
    jump = metrics.Metric(COVERAGE.tree, lambda case, scored: scored.logprobs.sum().round().double())
    (row,) = attribute(llama.base, llama.rl, llama.cases[:1], jump, SAMPLING)["attribution_gap"].itertuples()
    assert (row.steps, row.attributed) == (128, 0)
    assert row.base != row.rl


@pytest.mark.parametrize("steps", [4, 8, 128])
def test_the_quadrature_is_nested_and_exact_for_polynomials(steps):
    rule = integration._rule(steps)
    assert set(rule) <= set(integration._rule(2 * steps))
    assert sum(weight * node**5 for node, weight in rule.items()) == pytest.approx(1 / 6)


def test_attribution_works_where_the_caller_has_turned_gradients_off(llama):
    with torch.no_grad():
        table = attribute(llama.base, llama.rl, llama.cases[:1], COVERAGE, SAMPLING)["attribution_gap"]
    assert table["attributed"][0] == pytest.approx((table["base"] - table["rl"])[0], rel=0.02)


@pytest.mark.parametrize("blocks", [1, 2, 4, 6, 30, 80])
def test_windows_are_equal_and_span_the_model(blocks):
    windows = sliding_windows(blocks)
    assert len({len(window) for window in windows}) == 1
    assert (windows[0].start, windows[-1].stop) == (0, blocks)


@pytest.mark.unchecked
def test_a_small_update_in_bfloat16_has_float32s_map_and_takes_no_more_steps():
    base, rl = (load_checkpoint(f"organism:{name}") for name in ("base", "rl"))
    before, after = (parameters_to_vector(checkpoint.model.parameters()) for checkpoint in (base, rl))
    scaled = before + (after - before) * 2e-3 * before.norm() / (after - before).norm()
    vector_to_parameters(before.bfloat16().float(), base.model.parameters())
    vector_to_parameters(scaled.bfloat16().float(), rl.model.parameters())
    task = Countdown(load_format("steps"))
    cases = [Case(task, problem, rl.codec) for problem in held_out(task, 8, seed=0)]

    def mapped(dtype):
        pair = (load_checkpoint(checkpoint, dtype=dtype) for checkpoint in (base, rl))
        return attribute(*pair, cases, metrics.coverage("family", 64), task.format.sampling)

    exact, half = mapped("float32"), mapped("bfloat16")
    blocks = [tables["attribution"].groupby("block")["value"].sum() for tables in (exact, half)]
    assert (blocks[0] - blocks[1]).abs().max() < 0.03 * abs(blocks[0].sum())
    assert half["attribution_gap"]["steps"].max() == exact["attribution_gap"]["steps"].max()
