"""The free-text path, against plain forward passes and against the exact path."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

from entrance_lens import Countdown, Puzzle, load_checkpoint, load_format
from entrance_lens.analysis.coverage import at_all_samples
from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import ENTRANCE, ROLES, Role, Sampling, Temperature, Tree, logit_mix, score
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case, Trace, solution_table
from entrance_lens.measuring.completions import draw_samples, judge_samples
from entrance_lens.measuring.free_cases import FreeCase, free_cases
from entrance_lens.measuring.interventions import Arm, scored_arms
from entrance_lens.measuring.rewinding import rewind
from entrance_lens.models.codec import Codec
from entrance_lens.probes.entrance.entrance_measure import access_and_execution, free_access
from entrance_lens.probes.likelihood.likelihood_measure import likelihood
from entrance_lens.stats.intervals import mean
from entrance_lens.tasks.countdown.puzzles import held_out

THINK, RAMBLE = Countdown(load_format("think-plain")), Countdown(load_format("ramble"))
SAMPLING = RAMBLE.format.sampling


def sampled(models, task, problems, count, kept):
    cases = [Case(task, problem, models["rl"].codec) for problem in problems]
    tables = (
        draw_samples(model, cases, count, task.format.sampling, 0)["samples"].assign(checkpoint=label)
        for label, model in models.items()
    )
    samples = pd.concat(tables, ignore_index=True)
    return free_cases(cases, samples, list(models), kept), samples


@pytest.fixture(scope="module")
def think():
    return {label: load_checkpoint(f"organism:think-{label}", device="cpu") for label in ("base", "rl")}


@pytest.fixture(scope="module")
def rambled(think):
    return sampled(think, RAMBLE, [Puzzle((2, 5, 9), 12)], 200, kept=100)


def written(codec, text, samples=1):
    case = Case(THINK, Puzzle((4, 45, 2), 51), codec)
    ids = tuple(codec.tokenizer(text)["input_ids"])
    return FreeCase(case, {"rl": [(ids, False)] * samples}, 4)


@pytest.mark.parametrize("single_digits", [True, False])
def test_openings_map_to_tokens_through_split_characters(single_digits):
    codec = Codec(tiny.byte_tokenizer([" 45", " 4", " try"] * 9, single_digits=single_digits))
    (trace,) = written(codec, "Déjà vu 😀: 45 × 2 = 90. No, try 4+45").traces["rl"]
    assert [codec.decode(trace.ids[span.start : span.stop]).strip() for span in trace.spans] == ["45 ×", "4+"]
    roles = trace.before(len(trace.ids)).roles
    by_role = {role: codec.decode([i for i, r in zip(trace.ids, roles, strict=True) if r == role]) for role in ROLES}
    assert by_role["preamble"].strip() == "Déjà vu 😀:"
    assert (by_role["first_operator"], by_role["retry"].strip()) == (" ×", "4+")
    assert by_role["boundary"] == ("5" if single_digits else "")


def test_a_seen_spelling_becomes_a_candidate_for_every_number_and_an_unseen_one_counts_as_other():
    codec = Codec(tiny.byte_tokenizer())
    case = written(codec, r"So $45 \times 2$", samples=2)
    assert r"4 \times" in map(codec.decode, case.entrance_tree.continuations)
    seen, unseen = (tuple(codec.tokenizer(text)["input_ids"]) for text in ("So 4 + 2", "So 51 - 2"))
    case = FreeCase(case, {"rl": [(ids, False) for ids in (seen, seen, seen, unseen, seen, (), seen, seen)]}, 4)
    (access,) = case.access(torch.zeros(len(case.entrance_tree.continuations)))
    assert (case.entrances.labels[-1], float(access[-1]), float(access.sum())) == ("other", 0.25, pytest.approx(0.75))


def test_a_stem_is_given_and_one_token_can_predict_two_roles(llama):
    prompt = llama.prompts[0]
    (ids,) = prompt.encode([" 30 + 20 - 7"])
    cuts = (0, 2, 4)
    stems = [Passage(ids[:cut], (Role.PREAMBLE,) * cut) for cut in cuts]
    tree = Tree(prompt, [Passage(ids[cut:], (Role.RETRY,) * len(ids[cut:])) for cut in cuts], stems)
    (scored,) = score(llama.base, [tree], tiny.SAMPLING, edits=[Temperature(2.0, [Role.RETRY])])
    each = (tiny.plain_logits(llama.base.model, prompt, ids) / 2).log_softmax(-1)[range(len(ids)), ids]
    assert scored.logprobs.tolist() == pytest.approx([float(each[cut:].sum()) for cut in cuts], abs=1e-4)


def test_crossed_access_is_the_mean_over_preambles_of_a_plain_forward_pass(think):
    (case,), _ = sampled(think, RAMBLE, [Puzzle((1, 3, 12), 10)], 6, kept=3)
    table = free_access(think["rl"], "rl", [case], SAMPLING, 0)["crossed_access"].query("preambles == 'base'")
    labels = [f"{number} {operator}" for number in (1, 3, 12) for operator in "+-*/"]
    expected = torch.zeros(len(labels))
    for trace in case.traces["base"][1::2]:
        preamble = case.prompt.codec.decode(trace.ids[: trace.spans[0].start])
        tree = Tree(case.prompt, case.prompt.encode([f"{preamble} {label}" for label in labels]))
        expected += tiny.plain_logprobs(think["rl"].model, tree).softmax(0) / 3
    found = table.set_index("family")["access"][[label.replace(" ", "") for label in labels]]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.unchecked
def test_access_after_its_own_preambles_is_how_often_a_checkpoint_opens_so(think, rambled):
    cases, samples = rambled
    tables = free_access(think["base"], "base", cases, SAMPLING, 0)
    access = tables["access"].set_index(["problem", "family"])["access"]
    shares = samples.query("checkpoint == 'base'").groupby("problem")["entrance"].value_counts(normalize=True)
    np.testing.assert_allclose(access, shares.reindex(access.index, fill_value=0), atol=0.09)
    forced, crossed = tables["forced_samples"], tables["crossed_samples"]
    assert (forced["entrance"] == forced["forced"]).all()
    assert forced.groupby(["problem", "forced"])["completion"].nunique().min() > 1
    assert crossed["entrance"].tolist() == samples.query("checkpoint == 'rl'")["entrance"].tolist()


@pytest.mark.unchecked
@pytest.mark.parametrize(("retry", "roles"), [(False, ENTRANCE), (True, [Role.RETRY])])
def test_rewinding_draws_the_opening_from_the_edited_model_and_keeps_what_came_before(think, rambled, retry, roles):
    (case,), _ = rambled
    base, rl, number = think["base"], think["rl"], int(retry)
    (same,) = rewind(base, [case], "base", SAMPLING, 0, [logit_mix(base, 1.0, roles)], retry=retry)
    assert [trace.ids for trace in same] == [trace.ids for trace in case.traces["base"]]

    (edited,) = rewind(base, [case], "base", SAMPLING, 0, [logit_mix(rl, 1.0, roles)], retry=retry)
    pairs = [(old, new) for old, new in zip(case.traces["base"], edited, strict=True) if not new.unreached]
    assert len(pairs) == pytest.approx(sum(len(trace.spans) > number for trace in case.traces["base"]), abs=4)
    assert all(old.before(old.spans[number].start) == new.before(old.spans[number].start) for old, new in pairs)
    choices = case.choices([case.cut(old, number) for old, _ in pairs])
    (scored,) = score(rl, [choices.tree], SAMPLING)
    expected = pd.Series(choices.given_one(scored.logprobs).exp()).groupby(choices.labels).sum() / len(pairs)

    def distance(traces):
        shares = pd.Series([trace.spans[number].label for trace in traces]).value_counts(normalize=True)
        return expected.sub(shares, fill_value=0).abs().sum() / 2

    old, new = zip(*pairs, strict=True)
    assert distance(new) < 0.13 < distance(old)


def test_the_likelihood_covers_the_entrance_and_the_first_retry_and_no_preamble(think, rambled):
    tokens = likelihood(think["rl"], rambled[0])["likelihood"].groupby("role")["tokens"].sum()
    assert "preamble" not in tokens
    assert tokens[["first_operand", "first_operator", "retry"]].tolist() == pytest.approx([1, 1, 2])


@pytest.mark.unchecked
def test_a_step_trace_read_as_free_text_gives_the_exact_access_and_coverage():
    model = load_checkpoint("organism:rl-50", device="cpu")
    exact, free = (Countdown(load_format(name)) for name in ("steps", "steps-free"))
    problems, sampling = held_out(exact, 20, seed=0), Sampling(max_new_tokens=32)
    plain = [Case(exact, problem, model.codec) for problem in problems]
    cases, samples = sampled({"rl": model}, free, problems, 32, kept=16)
    expected, found = (
        tables["access"].query("feasible").set_index(["problem", "family"])
        for tables in (access_and_execution(model, plain, sampling), free_access(model, "rl", cases, sampling, 0))
    )
    np.testing.assert_allclose(found["access"], expected["access"][found.index], atol=0.01)
    predicted = scored_arms([Arm("", "", 0.0, model)], plain, metrics.exact(32), sampling).set_index("problem")
    covered = at_all_samples(samples, solution_table(cases))
    differences = [covered[unit] - predicted[unit] for unit in ("family", "canonical")]
    differences.append((found["execution"] - expected["execution"]).groupby("problem").mean())
    assert [mean(difference).excludes_zero for difference in differences] == [False] * 3
    again = judge_samples(
        plain, [[Trace(p, t.ids, t.truncated) for t in c.traces["rl"]] for p, c in zip(plain, cases, strict=True)]
    )
    assert again["family"].equals(samples["family"])
