"""The roles of free text, told from the text before each position."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.analysis.groups import position_of
from entrance_lens.hooks import ENTRANCE, ROLES, Role
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.text import reading
from entrance_lens.tasks.text.text_task import TextProblem, TextTask

RAMBLE, PUZZLE = el.load_task("countdown", "ramble"), el.Puzzle((2, 5, 11), 8)
SPACE_APART = r" ?</?\w+>| (?=\d)|\d| ?[A-Za-z]+|\n+| ?\S"
SPACE_JOINED = r" ?</?\w+>| ?\d| ?[A-Za-z]+|\n+| ?\S"


def by_position(task, problem, text, tokens):
    read, told = task.reading(problem), []
    for piece in re.findall(tokens, text):
        told.append((position_of(read.role), piece))
        read = read.after(piece)
    return [(role, "".join(piece for _, piece in run)) for role, run in itertools.groupby(told, lambda one: one[0])]


@pytest.mark.parametrize("tokens", [SPACE_APART, SPACE_JOINED])
def test_every_attempt_has_an_opening(tokens):
    expected = [
        ("preamble", " I need 8. The numbers are 2, 5, 11. Try"),
        ("entrance", " 2 +"),
        ("first_attempt", " 11 = 13, 13 + 5 = 18."),
        ("retry_or_stop", " No. Wait, try"),
        ("retry", " 5 -"),
        ("later_attempt", " 2 = 3, 11 - 3 = 8."),
        ("retry_or_stop", " Yes! </think>"),
        ("answer", " <answer> 11 - (5 - 2) </answer>"),
    ]
    assert by_position(RAMBLE, PUZZLE, "".join(text for _, text in expected), tokens) == expected


def test_a_summary_is_no_retry_and_an_attempt_may_be_given_up_halfway():
    told = by_position(
        RAMBLE, PUZZLE, " Try 11 * 5 = 55, too big. Try 5 - 2 = 3, 11 - 3 = 8. So 11 - 5 + 2", SPACE_APART
    )
    assert [text for role, text in told if role == "retry"] == [" 5 -"]


def test_math_has_a_first_token_and_second_thoughts():
    task = el.load_task("math")
    (problem,) = el.load_problems(task, [{"problem": "Half of 48, and 48?", "answer": "72"}])
    text = "Okay, half is 48 / 2 = 24.\n\nWait, that is 24 * 3 = 72 in all</think> It is \\boxed{72}."
    told = by_position(task, problem, text, SPACE_APART)
    assert told[:3] == [("first_token", "Okay"), ("preamble", ", half is "), ("entrance", "48 /")]
    assert told[4:6] == [("retry_or_stop", "\n\nWait, that is "), ("retry", "24 *")]
    assert told[-1] == ("answer", " It is \\boxed{72}.")


def test_a_token_of_a_long_trace_is_read_with_a_bounded_part_of_it():
    read = RAMBLE.reading(PUZZLE)
    for piece in [" 2", " +", " 5", ","] * 2000:
        read = read.after(piece)
        assert len(read.sentence) <= reading.LONGEST_SENTENCE
    assert read.is_past_entrance


@pytest.fixture(scope="module")
def thinker():
    model = el.load_checkpoint("organism:think-rl", device="cpu")
    prompt = hooks.make_prompt(RAMBLE, el.Puzzle((2, 5, 9), 12), model)
    return model, prompt, lambda **options: hooks.sample(model, [prompt], 32, RAMBLE.format.sampling, **options)[0]


def test_an_edit_and_a_record_at_the_entrance_reach_every_sample(thinker):
    *_, draw = thinker
    site = hooks.Site("residual", 3)
    plain = draw(record=hooks.Record([site], ENTRANCE))
    assert all(len(one.recorded[site]) for one in plain)
    hot = draw(edits=[hooks.Temperature(50.0, ENTRANCE)])
    assert not any(one.unreached for one in hot)
    assert sum(one.ids != other.ids for one, other in zip(plain, hot, strict=True)) >= 31


def test_an_edit_at_retries_changes_only_samples_that_retry_and_scoring_tells_the_same_roles(thinker):
    model, prompt, draw = thinker
    edits = [hooks.Temperature(3.0, ["retry"])]
    plain, hot = draw(), draw(edits=edits)
    retried = [RAMBLE.judge(el.Puzzle((2, 5, 9), 12), one.text).retries > 0 for one in plain]
    assert 0 < sum(retried) < 32 and [ROLES.index(Role.RETRY) in one.roles for one in plain] == retried
    changed = [one.ids != other.ids for one, other in zip(plain, hot, strict=True)]
    assert any(changed) and all(retries for retries, differs in zip(retried, changed, strict=True) if differs)
    (scored,) = hooks.score(model, [hooks.Tree(prompt, [one.ids for one in hot])], RAMBLE.format.sampling, edits=edits)
    assert scored.logprobs.tolist() == pytest.approx([one.logprobs.sum() for one in hot], abs=2e-3)


PATTERNS = [r"(\d+) ?[-+] ?\d", r"^(.*?)=", r"\b(?:so|then) (\w+)\b(?! not)", r"(?<=: )(\w+)\.", r"(?i)Let (.{70,}?)="]
WORDS = ["so ", "then", " not", "12", " +", " 7", "=", ": ", "x", ".", "let ", *["words and more words "] * 12]


@given(st.sampled_from(PATTERNS), st.lists(st.sampled_from(WORDS), min_size=10, max_size=60))
def test_a_pattern_ends_the_entrance_where_a_search_of_the_whole_text_would(pattern, pieces):
    task = TextTask(Format(name="free", style="free", prompt="{problem}"), pattern)
    reading, text = task.reading(TextProblem("?")), ""
    for piece in pieces:
        reading, text = reading.after(piece), text + piece
        match = task.pattern.search(text + task.traits.ahead)
        assert reading.is_past_entrance == bool(match and match.end() <= len(text))
        if reading.is_past_entrance:
            break


def test_a_pattern_that_has_not_matched_searches_only_the_end_of_the_text():
    reading = TextTask(Format(name="free", style="free", prompt="{problem}"), PATTERNS[0]).reading(TextProblem("?"))
    for _ in range(2000):
        reading = reading.after(" word 1")
    assert len(reading.text) - reading.start < 200
