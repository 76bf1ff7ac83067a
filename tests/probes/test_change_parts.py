"""The parts of the probes that say what changed, against plain computations."""

import json

import pytest
import scipy.spatial
import tiny
import torch

from entrance_lens import InputError, resample_from
from entrance_lens.hooks import Hook, Sampling, Site, sample
from entrance_lens.models.checkpoint import find
from entrance_lens.models.pair import training_steps
from entrance_lens.probes.internals import entrance_readers
from entrance_lens.probes.tokens.token_measure import Handover, divergence
from entrance_lens.probes.weights.weight_measure import describe_change


def test_the_divergence_is_scipys_and_is_zero_outside_top_p():
    own, theirs = torch.randn(2, 5, 30, generator=torch.manual_seed(0))
    expected = scipy.spatial.distance.jensenshannon((own / 0.7).softmax(-1), (theirs / 0.7).softmax(-1), axis=1) ** 2
    assert divergence(own, theirs, Sampling(temperature=0.7)).tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    own[:, 0] = theirs[:, 0] = 9
    assert divergence(own, theirs, Sampling(top_p=0.9)).max() == 0 < divergence(own, theirs, Sampling()).min()


@pytest.mark.parametrize("positions", [0, 3, 99])
def test_a_handover_counts_every_sample_and_gives_either_checkpoint_at_its_ends(llama, positions):
    lengths = torch.tensor([len(prompt.ids) for prompt in llama.prompts])
    counter = Handover(lambda _, tokens: tokens.positions - lengths[tokens.prompts] + 1 < positions, 4, lengths.device)
    edits = [Hook(counter, Site("unembedding"), donor=llama.base)]
    crossed = sample(llama.rl, llama.prompts, 8, tiny.SAMPLING, edits=edits)
    assert counter.tokens.tolist() == [sum(len(one.ids) for one in own) for own in crossed]
    assert counter.handed.tolist() == [sum(min(len(one.ids), positions) for one in own) for own in crossed]
    plain = sample(llama.base if positions else llama.rl, llama.prompts, 8, tiny.SAMPLING)
    starts = [[[one.ids[: positions or None] for one in own] for own in groups] for groups in (crossed, plain)]
    assert starts[0] == starts[1]


def test_resampling_keeps_the_start_and_ends_ever_more_surely_as_the_trace_did(llama):
    problem, text = tiny.PROBLEMS[0], " 30 + 20 - 7\n"
    table = resample_from(llama.base, tiny.TASK, problem, text, tiny.SAMPLING, at="token", samples=16)
    same, ids = table.groupby("step")["same"].mean(), llama.prompts[0].encode_exactly(text)
    assert same.index.tolist() == list(range(len(ids))) and same.iloc[0] < 0.6 < same.iloc[-1]
    assert all(row.completion.startswith(llama.rl.codec.decode(ids[: row.step])) for row in table.itertuples())
    steps = resample_from(llama.base, tiny.TASK, problem, " 3. Then 4", tiny.SAMPLING, samples=1)["step"]
    assert [llama.rl.codec.decode(llama.prompts[0].encode_exactly(" 3. Then 4")[:step]) for step in steps] == [
        "",
        " 3.",
    ]
    with pytest.raises(InputError, match="steps from 0 to"):
        resample_from(llama.base, tiny.TASK, problem, text, tiny.SAMPLING, at=[99])


@pytest.mark.parametrize("rank", [0, 3])
def test_rounding_to_bfloat16_is_not_taken_for_rank(rank):
    generator = torch.manual_seed(0)
    before = torch.randn(200, 120, generator=generator)
    planted = torch.linalg.qr(torch.randn(200, 3, generator=generator)).Q[:, :rank] @ torch.eye(120)[:rank]
    after = before + planted + 1e-4 * torch.randn(200, 120, generator=generator)
    row, _ = describe_change(before.bfloat16(), after.bfloat16())
    assert (row["rank_above_rounding"], row["rank_90"]) == (rank, rank)
    assert 0 < row["changed"] < 0.2 and row["beyond_rounding"] < row["changed"]
    assert describe_change(before, after)[0]["rank_above_rounding"] == 120
    assert describe_change(before, before)[0]["changed"] == 0


@pytest.mark.parametrize("informative", [True, False])
def test_a_reader_finds_a_linear_choice_and_nothing_in_noise(informative):
    generator = torch.manual_seed(0)
    streams, noise = 3 + 5 * torch.randn(2, 400, 16, generator=generator)
    wanted = ((streams - 3) / 5 @ torch.randn(16, 4, generator=generator) / 2).softmax(-1)
    inputs, allowed, weights = streams if informative else noise, wanted >= 0, torch.ones(400)
    fit = (own[:300] for own in (inputs, wanted, allowed, weights))
    matrix, bias = entrance_readers._best_regression(*fit, torch.arange(300) % 3 == 2)

    def error(guess):
        return float(torch.nn.functional.kl_div(guess.log(), wanted[300:], reduction="batchmean"))

    explained = 1 - error((inputs[300:] @ matrix + bias).softmax(-1)) / error(wanted[:300].mean(0).expand(100, 4))
    assert explained == pytest.approx(float(informative), abs=0.05)


def test_training_steps_come_from_names_and_trainers_states(llama, tmp_path):
    def steps(*names, given=None):
        return training_steps(given, [find(name) for name in names])

    for name in ("global_step_40", "final"):
        tiny.save(llama.rl.model, tmp_path / name, llama.rl.codec.tokenizer)
    names = (llama.base.name, tmp_path / "global_step_40", tmp_path / "final")
    assert steps(*names) is None and steps(*names, given=[0, 1, 5]) == [0, 1, 5]
    (tmp_path / "final" / "trainer_state.json").write_text(json.dumps({"global_step": 75}))
    assert steps(*names) == [0, 40, 75] and steps(*names[1:]) == [40, 75]
    assert steps("organism:base", "organism:rl-50", "organism:rl") == [0, 50, 300]
    with pytest.raises(InputError, match="3 rising numbers"):
        steps(*names, given=[0, 5])
