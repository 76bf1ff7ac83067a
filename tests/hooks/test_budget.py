"""What the engine leaves uncomputed, and what it does when memory runs out."""

import dataclasses
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from tiny import SAMPLING, plain_logprobs
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from entrance_lens import InputError, load_checkpoint
from entrance_lens.engine import budget
from entrance_lens.engine.scorer import score_variants
from entrance_lens.engine.slopes import PointOnPath
from entrance_lens.hooks import (
    ENTRANCE,
    ActivationPatch,
    ForcedPrefix,
    Role,
    Sampling,
    Site,
    Tree,
    memory_budget,
    sample,
    score,
)
from entrance_lens.measuring import metrics

pytestmark = pytest.mark.unchecked
HOT = Sampling(temperature=1.6, max_new_tokens=12)


@contextmanager
def computed(checkpoint, block=0, most=None):
    """The number of tokens in each call of a block's MLP. Over `most`, memory runs out."""
    calls = []

    def count(_, inputs):
        if most and inputs[0].shape[1] > most:
            raise torch.OutOfMemoryError
        calls.append(inputs[0].shape[1])

    with checkpoint.model.model.layers[block].mlp.register_forward_pre_hook(count):
        yield calls


def test_a_start_that_all_prompts_share_is_computed_once(llama):
    trees = [
        Tree(dataclasses.replace(t.prompt, ids=(*range(20, 60), *t.prompt.ids)), t.continuations) for t in llama.trees
    ]
    with computed(llama.rl) as calls:
        found = score(llama.rl, trees, SAMPLING)
    assert sum(calls) <= sum(map(len, trees)) - 3 * 40
    assert_close([s.logprobs for s in found], [plain_logprobs(llama.rl.model, t) for t in trees], atol=2e-4, rtol=0)


def test_a_sweep_is_one_pass_over_the_nodes_that_change_from_the_block_that_changes(llama):
    tree = llama.cases[0].entrance_tree
    changed = int((tree.roles == list(Role).index(Role.FIRST_OPERATOR)).sum())
    variants = [[ActivationPatch(llama.base, [Site("residual", b)], [Role.FIRST_OPERATOR])] for b in range(3)]
    with computed(llama.rl, 1) as middle, computed(llama.rl, 2) as last:
        list(score_variants(llama.rl, [tree], SAMPLING, variants))
    assert middle[0] == last[0] == len(tree)
    assert len(middle) == len(last) == 2
    assert changed <= middle[1] == last[1] / 2 <= len(tree) - len(tree.prompt.ids)


def test_a_donor_stops_after_the_entrance(llama):
    edits = [ActivationPatch(llama.base, [Site("residual", 1)], ENTRANCE)]
    with computed(llama.base) as donor, computed(llama.base, 2) as above, computed(llama.rl) as own:
        sample(llama.rl, llama.prompts[:1], 4, Sampling(temperature=0.2, max_new_tokens=16), edits=edits)
    assert 1 < len(donor) < len(own) - 3 and not above
    with computed(llama.base) as donor:
        score(llama.rl, llama.trees[:1], SAMPLING, edits=edits)
    assert sum(donor) < len(llama.trees[0]) / 2


def test_waiting_rows_take_the_places_of_finished_ones(pair, monkeypatch):
    edits = [ActivationPatch(pair.base, [Site("residual", 1)], ENTRANCE)]
    (whole,) = sample(pair.rl, pair.prompts[:1], 24, HOT, edits=edits)
    monkeypatch.setattr(budget, "most_tokens", lambda *_: 8)
    embedding, steps = pair.rl.model.get_input_embeddings(), []
    with embedding.register_forward_hook(lambda *_: steps.append(None)):
        (refilled,) = sample(pair.rl, pair.prompts[:1], 24, HOT, edits=edits)
    assert [one.ids for one in refilled] == [one.ids for one in whole]
    np.testing.assert_allclose(*(np.concatenate([one.logprobs for one in x]) for x in (refilled, whole)), atol=1e-4)
    in_waves = sum(max(len(one.ids) for one in whole[start : start + 8]) - 1 for start in range(0, 24, 8))
    assert len(steps) - 1 <= in_waves


def test_one_long_row_does_not_hold_up_the_short_ones(llama, monkeypatch):
    monkeypatch.setattr(budget, "most_tokens", lambda *_: 2)
    prompt = dataclasses.replace(llama.prompts[0], stop="")
    written = [(*[40 + row] * length, 0) for row, length in enumerate([9, 3, 3, 3])]
    with computed(llama.rl) as calls:
        sample(llama.rl, [prompt] * 4, 1, HOT, edits=[ForcedPrefix(written)])
    assert calls[1:] == [2] * 9


def slopes_of_coverage(pair, cases):
    metric, point = metrics.coverage("family", 8), PointOnPath(pair.rl, pair.base, 0.3)
    values = [lambda index, scored: metric.value(cases[index], scored)]
    return np.array([one.by_role for (one,) in point.slopes_of_values(list(map(metric.tree, cases)), values, SAMPLING)])


def test_batches_halve_when_memory_runs_out_and_the_results_stay(llama, capsys):
    def results():
        return (
            torch.cat([scored.logprobs for scored in score(llama.rl, llama.trees, SAMPLING)]),
            [one.ids for group in sample(llama.rl, llama.prompts, 60, HOT) for one in group],
            slopes_of_coverage(llama, llama.cases),
        )

    with computed(llama.rl) as calls:
        whole = results()
    most = max(map(len, llama.trees)) + 10
    assert max(calls) > most
    with computed(llama.rl, most=most):
        halved = results()
    assert "batches are halved" in capsys.readouterr().err
    assert_close(halved[0], whole[0], atol=1e-4, rtol=0)
    assert halved[1] == whole[1]
    np.testing.assert_allclose(halved[2], whole[2], atol=1e-4)
    with computed(llama.rl, most=3), pytest.raises(InputError, match="smallest batch size"):
        score(llama.rl, llama.trees, SAMPLING)


def test_under_a_small_budget_gradients_recompute_their_blocks(pair):
    def with_saved_bytes():
        """The most that are held at once."""
        held, most = weakref.WeakSet(), [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                held.add(self)
                most[0] = max(most[0], sum(one.tensor.nbytes for one in held))

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return slopes_of_coverage(pair, pair.cases[:2]), most[0]

    kept, large = with_saved_bytes()
    with memory_budget(1e-3):
        recomputed, small = with_saved_bytes()
    np.testing.assert_allclose(recomputed, kept, atol=1e-5)
    assert np.abs(kept).max() > 1e-3 and small < large / 10


def test_a_spread_network_moves_every_tensor_to_where_it_is_used(llama):
    """Fake tensors have devices and no values, and refuse to mix devices."""
    network = load_checkpoint(llama.rl.name, device="cpu").network
    with FakeTensorMode(allow_non_fake_inputs=True):
        spread = network.spread([torch.device("meta"), torch.device("cpu")])
        assert [next(unit.parameters()).device.type for unit in spread.units.values()][1:-2:2] == [
            "meta",
            "meta",
            "cpu",
        ]
        assert spread.logits(torch.zeros(5, dtype=torch.long, device="meta")).shape == (5, 300)


def test_a_gpus_budget_leaves_out_what_other_processes_hold(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 34e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 30e9)
    assert budget.default_bytes(torch.device("cuda"), 0.5) == 12e9
