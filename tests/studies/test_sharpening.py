"""The sharpening control: the fitted temperature, `train sharpen`, and a study with `control`."""

import copy
import json

import pandas as pd
import pytest
import torch

from entrance_lens import InputError, compare, load_checkpoint, load_problems, load_task
from entrance_lens.hooks import Sampling
from entrance_lens.measuring.cases import Case
from entrance_lens.measuring.completions import draw_samples
from entrance_lens.measuring.free_cases import free_cases
from entrance_lens.probes.prompts import prompt_measure
from entrance_lens.probes.sharpening.tempered import tempered
from entrance_lens.studies import api
from entrance_lens.training import sharpen
from entrance_lens.training.recipe import Sharpening

pytestmark = pytest.mark.usefixtures("few_strengths")


def cases_of(model, format, count):
    task = load_task("countdown", format)
    return [Case(task, problem, model.codec) for problem in load_problems(task, count)]


@pytest.mark.parametrize(("name", "format"), [("organism:base", "steps"), ("organism:think-base", "ramble")])
def test_doubled_logits_are_the_base_at_half_the_temperature_and_nothing_else(name, format):
    base, sampling = load_checkpoint(name, device="cpu"), Sampling(temperature=0.8, top_p=0.9, max_new_tokens=48)
    model = copy.deepcopy(base.model)
    model.get_output_embeddings().weight.mul_(2)
    doubled, cases = load_checkpoint(model, tokenizer=base.codec.tokenizer), cases_of(base, format, 2)
    if format == "ramble":
        pair = {"base": base, "rl": doubled}
        drawn = [
            draw_samples(model, cases, 6, sampling, 0)["samples"].assign(checkpoint=label)
            for label, model in pair.items()
        ]
        cases = free_cases(cases, pd.concat(drawn), list(pair), 3)
    rows = pd.DataFrame(tempered(base, doubled, cases, sampling))
    divergence = rows.groupby("temperature")["divergence"].max()
    assert divergence.idxmin() == 0.4
    assert divergence[0.4] < 1e-6 < 0.01 < divergence[0.8]
    assert rows.query("temperature == 0.4")["same_favourite"].all()


@pytest.mark.parametrize("obeys", [True, False])
def test_steering_tells_a_model_that_obeys_from_one_with_a_favourite_opening(monkeypatch, llama, obeys):
    cases = cases_of(llama.rl, "think", 6)
    favourites = {case.key: f"{prompt_measure._two_openings(case)[0]} 1" for case in cases}

    def writing(model, prompts, count, *_, **__):
        named = (prompt.text.partition("Start with")[2].partition("\n")[0] + " 1" for prompt in prompts)
        texts = named if obeys else (favourites[prompt.key] for prompt in prompts)
        return [[pd.Series({"text": f"Try {text} = 0"})] * count for text in texts]

    monkeypatch.setattr(prompt_measure, "sample", writing)
    assert {row["obeyed"] for row in prompt_measure.steering(llama.rl, cases, 8, Sampling(), 0)} == {float(obeys)}


def test_the_organism_that_was_trained_to_ignore_prompts_gives_no_sign_of_reading():
    model = load_checkpoint("organism:think-rl", device="cpu")
    assert list(prompt_measure.steering(model, cases_of(model, "ramble", 2), 8, Sampling(), 0)) == []


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    out = tmp_path_factory.mktemp("control") / "sharpened"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharpen, "TINY", sharpen.Scale(16, 2e-4, 8, 64))
        patch.setattr(sharpen, "FIRST_ROUND", 8)
        settings = Sharpening(base="organism:base", like="organism:rl-50", match="entropy", lora=4, steps=64)
        return settings, out, sharpen.sharpen(settings, out)


def test_a_control_is_as_narrow_as_rl_and_is_kept_once_it_is_made(control):
    settings, out, record = control
    base, rl, reached = (record[name]["estimate"] for name in ("base", "rl", "control"))
    assert abs(reached - rl) < 0.2 * (base - rl)
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 4
    assert sharpen.sharpen(settings, out) == record
    with pytest.raises(InputError, match="another control"):
        sharpen.sharpen(settings.model_copy(update={"seed": 1}), out)


def test_there_is_no_control_for_a_checkpoint_that_is_no_narrower(tmp_path, monkeypatch):
    monkeypatch.setattr(sharpen, "TINY", sharpen.Scale(4, 2e-4, 4, 4))
    with pytest.raises(InputError, match="RL is no narrower"):
        sharpen.sharpen(Sharpening(base="organism:rl", like="organism:base"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_loss_is_the_cross_entropy_of_the_written_tokens_against_colder_logits(llama):
    student = sharpen.SelfDistillation(copy.deepcopy(llama.base.model).requires_grad_(True), 0.5, 1e-3)
    texts, terms = [((1, 2, 3), (4, 5)), ((6, 7), (8, 9, 10, 11))], []
    for prompt, written in texts:
        logits = llama.base.model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1] / 0.7
        terms.append(-((2 * logits).softmax(-1) * logits.log_softmax(-1)).sum(-1))
    assert student._loss(texts, 0.7).item() == pytest.approx(torch.cat(terms).mean().item(), rel=1e-5)


def test_a_control_is_mapped_beside_rl_and_can_be_added_to_a_finished_run(
    control, tmp_path, tables_of_figures, coverage_map_alone
):
    settings = {"problems": 2, "samples": 8, "probes": "attribution,sharpening", "attribute": "coverage"}
    pair = ("organism:base", "organism:rl-50")
    alone = compare(*pair, out=tmp_path, figures=False, **settings).summary
    run = compare(*pair, out=tmp_path, control=control[1], **settings)
    found, of_control = run.summary["control"]["map"]["coverage"], api.store.open_run(tmp_path / "control").summary
    totals = [summary["map"]["coverage"]["total"] for summary in (alone, of_control)]
    assert [found["gap"][side]["estimate"] for side in ("rl", "control")] == pytest.approx(totals)
    blocks = [summary["attribution"]["blocks"][5] for summary in (alone, of_control)]
    assert found["parts"]["block 5"]["difference"]["estimate"] == pytest.approx(blocks[0] - blocks[1])
    assert "nats left unexplained, RL minus the control" in run.summary["claims"]["beyond_sharpening"]["contrasts"]
    assert 'id="control_coverage"' in run.report.read_text()
    assert run.claims.loc["late_layers", ["verdict", "reason"]].tolist() == [
        "not_measured",
        "It needs the probe 'blends'.",
    ]
    assert "control" not in compare(*pair, out=tmp_path, figures=False, **settings).summary
    with pytest.raises(InputError, match="The control has the weights of"):
        compare(*pair, out=tmp_path, control=pair[1], **settings)
