"""The sampled map, where the truth is known, where it is zero, and on long samples."""

import copy
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

from entrance_lens import Countdown, Puzzle, Run, load_checkpoint, load_format
from entrance_lens.analysis.maps.groups import OUTSIDE, POSITIONS, layer_groups
from entrance_lens.analysis.maps.sampled_map import steps
from entrance_lens.analysis.statistics.estimators import shapley_weights
from entrance_lens.analysis.statistics.intervals import mean
from entrance_lens.hooks import ENTRANCE, ROLES, ModuleSwap, Role, Sampling, Tree, branches, score
from entrance_lens.probes.behaviour.samples import draw_samples
from entrance_lens.probes.inputs.exact import Case
from entrance_lens.probes.inputs.positions import PAST_ENTRANCE, SETTLED_AFTER, UP_TO_ENTRANCE, prompt_with_sides
from entrance_lens.probes.layers import metrics, sampled_map
from entrance_lens.probes.layers.sampled_map import MapCell, SampledMap
from entrance_lens.tasks.countdown.generator import held_out
from entrance_lens.tasks.math.task import Math
from entrance_lens.tasks.text.task import TextProblem, TextTask

pytestmark = pytest.mark.unchecked
EXACT, FREE = (Countdown(load_format(name)) for name in ("steps", "steps-free"))
NUCLEUS = Sampling(temperature=0.9, top_p=0.9, max_new_tokens=32)


@pytest.fixture(scope="module")
def organism():
    return [load_checkpoint(f"organism:{name}", device="cpu") for name in ("base", "rl")]


def free_cases(model, count):
    return [Case(FREE, problem, model.codec) for problem in held_out(EXACT, count, seed=0)]


def cells_of(groups):
    return [MapCell(group, positions) for group in groups for positions in POSITIONS]


def drawn_by(sampler, cases):
    models = {"base": sampler.base, "rl": sampler.rl}
    return pd.concat(
        draw_samples(model, cases, sampler.samples, sampler.sampling, sampler.seed)["samples"].assign(checkpoint=label)
        for label, model in models.items()
    )


def as_run(tables):
    return Run(Path(), {"tables": [], "job_list": 2}, tables)


@pytest.mark.parametrize(
    ("text", "past"),
    [
        ("", False),
        ("Okay. I need 51.\n1. Start with 45", False),
        ("Try 45 +", True),
        (r"Try $45 \times", True),
        ("Try 45 + 4 = 49, and then a good many more words. Try 4", True),
        ("It takes 3-5 days", False),
        ("Step 2 - ", False),
    ],
)
def test_a_position_is_past_the_entrance_once_its_operator_is_written(llama, text, past):
    case = Case(Countdown(load_format("think-plain")), Puzzle((4, 45, 2), 51), llama.rl.codec)
    role_after = prompt_with_sides(case).role_after
    growing = [role_after(text[:length]) for length in range(len(text) + 1)]
    assert growing[-1] == (PAST_ENTRANCE if past else UP_TO_ENTRANCE)
    assert growing == [prompt_with_sides(case).role_after(text[:length]) for length in range(len(text) + 1)]


def test_what_follows_a_settled_entrance_is_not_read_again(llama, monkeypatch):
    task, read = Countdown(load_format("think-plain")), []
    role_after = prompt_with_sides(Case(task, Puzzle((4, 45, 2), 51), llama.rl.codec)).role_after
    find = Countdown.openings
    monkeypatch.setattr(Countdown, "openings", lambda *given: read.append(len(given[-1])) or find(*given))
    text = "Try 45 + 4 = 49. No. " * 500
    assert {role_after(text[:length]) for length in range(10, len(text), 3)} == {PAST_ENTRANCE}
    assert max(read) < 40


def test_the_finished_lines_of_a_long_preamble_are_read_once(llama, monkeypatch):
    task, read = Math(load_format("math")), []
    role_after = prompt_with_sides(Case(task, TextProblem("Solve for x.", "1"), llama.rl.codec)).role_after
    find = Math._calculations
    monkeypatch.setattr(Math, "_calculations", lambda *given: read.append(len(given[1])) or find(*given))
    text = "".join(f"So {n}m + 3k = y^2.\n" for n in range(600))
    assert {role_after(text[:length]) for length in range(0, len(text), 4)} == {UP_TO_ENTRANCE}
    assert sum(read) < 20 * len(text)
    assert role_after(text + "Now 4 +") == PAST_ENTRANCE


@pytest.mark.parametrize("name", ["math/completions", "gsm8k/completions", "game24/gpt4-completions"])
def test_on_real_completions_reading_by_lines_gives_the_sides_that_reading_the_whole_does(llama, shared_data, name):
    for row in pd.read_json(shared_data / f"{name}.jsonl", lines=True).sample(30, random_state=0).itertuples():
        if name.startswith("game24"):
            task, problem = Countdown(load_format("think-plain")), Puzzle(tuple(row.numbers), row.target)
        else:
            task, problem = Math(load_format("math")), TextProblem(row.problem, str(row.answer))
        role_after = prompt_with_sides(Case(task, problem, llama.rl.codec)).role_after
        for length in range(0, min(len(row.completion), 900), 3):
            openings = task.openings(problem, (text := row.completion[:length]) + " 1")
            assert role_after(text) == (PAST_ENTRANCE if openings and openings[0].end <= length else UP_TO_ENTRANCE)
            if openings and length >= openings[0].end + SETTLED_AFTER:
                break


def test_no_cell_turned_is_rl_and_every_cell_is_the_base_so_the_steps_sum_to_the_gap(organism):
    sampler, cases = SampledMap(*organism, 16, NUCLEUS, seed=3), free_cases(organism[1], 3)
    cells, drawn = cells_of(layer_groups("thirds", 6)), drawn_by(sampler, cases)
    accuracy = drawn.groupby(["checkpoint", "problem"])["correct"].mean()
    for label, turned in (("rl", []), ("base", cells)):
        levels = sampler._sample([(case, turned) for case in cases])
        assert [level["pass_at_1"] for level in levels] == [accuracy[label, case.key] for case in cases]

    chain = sampler.chain(cases, cells, drawn)
    assert chain["map_chain"].groupby("problem")["group"].agg(tuple).nunique() == 3
    whole = steps(as_run(chain), "pass_at_1")
    pd.testing.assert_series_equal(
        whole.groupby("problem")["value"].sum(), accuracy["base"] - accuracy["rl"], check_names=False
    )
    parts = steps(as_run(chain | sampler.split(cases, chain["map_chain"], (4, 5), 2)), "pass_at_1")
    assert set(parts["blocks"]) == {(0, 1), (2, 3), (4,), (5,), OUTSIDE}
    late, divided = whole[whole["blocks"] == (4, 5)], parts[parts["blocks"].isin([(4,), (5,)])]
    np.testing.assert_allclose(*(own.groupby(["problem", "positions"])["value"].sum() for own in (late, divided)))
    assert divided.groupby("blocks")["value"].any().all()


@pytest.mark.parametrize(("change", "sampled_steps"), [("one block", 2), ("nothing", 0), ("the rotary base", 11)])
def test_groups_that_are_equal_cost_nothing_and_get_nothing(organism, tmp_path, monkeypatch, change, sampled_steps):
    base, rl = organism
    model = copy.deepcopy(base.model)
    if change == "one block":
        model.model.layers[5].load_state_dict(rl.model.model.layers[5].state_dict())
    if change == "the rotary base":
        model.config.rope_parameters = model.config.rope_parameters | {"rope_theta": 50.0}
    other = load_checkpoint(tiny.save(model, tmp_path, base.codec.tokenizer), device="cpu")
    sampler, cases, prompts, sample = SampledMap(base, other, 16, NUCLEUS, 0), free_cases(rl, 3), [], sampled_map.sample
    monkeypatch.setattr(
        sampled_map, "sample", lambda *given, **more: prompts.extend(given[1]) or sample(*given, **more)
    )
    chain = sampler.chain(cases, cells_of(layer_groups("thirds", 6)), drawn_by(sampler, cases))
    assert len(prompts) == sampled_steps * len(cases)
    credited = set(steps(as_run(chain), "pass_at_1").query("value != 0")["blocks"])
    assert change == "the rotary base" or credited == ({(4, 5)} if change == "one block" else set())


def test_each_cell_agrees_with_its_exact_shapley_value(organism):
    base, rl = organism
    sampling, cases = Sampling(max_new_tokens=32), free_cases(rl, 24)
    cells = [MapCell(group, span) for group in ((0, 1, 2, 3), (4, 5), OUTSIDE) for span in ("entrance", "after")]
    sampler = SampledMap(base, rl, 16, sampling, 0)
    prompt = [MapCell(group, "prompt") for group in ((0, 1, 2, 3), (4, 5), OUTSIDE)]
    ends = [sampler._sample([(case, turned) for case in cases]) for turned in (prompt, prompt + cells)]
    walks = [
        sampled_map.Walk(case, sampler._shuffled(case, cells), first, last, prompt)
        for case, first, last in zip(cases, *ends, strict=True)
    ]
    sampled = [
        dict(zip(walk.order, np.diff([level["family"] for level in (walk.first, *levels)]), strict=True))
        for walk, levels in zip(walks, sampler._walk(walks), strict=True)
    ]

    roles = {"prompt": [Role.PROMPT], "entrance": ENTRANCE, "after": [r for r in ROLES[1:] if r not in ENTRANCE]}
    outside = [site for site in rl.network.units if site.block is None]
    coalitions = list(itertools.product((False, True), repeat=len(cells)))
    variants = []
    for chosen in coalitions:
        turned = pd.DataFrame([*prompt, *itertools.compress(cells, chosen)]).groupby("blocks")["positions"]
        variants.append(
            [ModuleSwap(base, branches(g) or outside, [r for span in own for r in roles[span]]) for g, own in turned]
        )
    listed = [Case(EXACT, case.problem, rl.codec) for case in cases]
    exact = shapley_weights(coalitions) @ metrics.measure(
        rl, listed, metrics.coverage("family", 16), sampling, variants
    )
    found = [mean([own[cell] for own in sampled]) for cell in cells]
    assert [one.low <= truth <= one.high for one, truth in zip(found, exact.mean(axis=1), strict=True)] == [True] * 6
    assert found[cells.index(MapCell((4, 5), "entrance"))].low > 0


def test_a_thousand_tokens_that_differ_by_many_nats_and_decide_nothing_get_exactly_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("entrance_lens.tasks.format.END_TOKENS", ())
    (endless := tiny.byte_tokenizer()).eos_token = None
    models = (tiny.random_model("llama", seed, eos_token_id=None, num_hidden_layers=1) for seed in (0, 1))
    folders = (tiny.save(model, tmp_path / str(number), endless) for number, model in enumerate(models))
    base, rl = (load_checkpoint(folder, device="cpu") for folder in folders)
    task = TextTask(load_format("plain").model_copy(update={"stop": ""}), entrance="^[^a-f]*([a-f])")
    case = Case(task, TextProblem("Write."), rl.codec)
    sampler = SampledMap(base, rl, 4, Sampling(top_p=0.95, max_new_tokens=1000), 0)
    drawn = drawn_by(sampler, [case])
    tree = Tree(case.prompt, list(drawn.query("checkpoint == 'base'")["ids"][:1]))
    with torch.no_grad():
        own, other = (score(model, [tree], Sampling(max_new_tokens=1000))[0].logprobs for model in (base, rl))
    assert drawn["tokens"].min() == 1000 and own - other > 10

    found = steps(as_run(sampler.chain([case], cells_of([(0,), OUTSIDE]), drawn)), "entropy")
    assert found.query("positions == 'after'")["value"].tolist() == [0, 0]
    assert found.query("positions == 'entrance'")["value"].any()
