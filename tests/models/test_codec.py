import json

import pytest
import tiny
from tokenizers import processors

from entrance_lens import Countdown, InputError, Puzzle, load_format
from entrance_lens.measuring.cases import Case
from entrance_lens.measuring.free_cases import FreeCase
from entrance_lens.models.codec import Codec
from entrance_lens.models.source import Saved
from entrance_lens.tasks.format import Message, Turn

PROBLEM = Puzzle((4, 45, 2), 51)


def case_of(tokenizer, format=tiny.FORMAT, **changes):
    return Case(Countdown(format.model_copy(update=changes)), PROBLEM, Codec(tokenizer))


@pytest.mark.parametrize("chat", [True, False])
def test_a_prompt_gets_exactly_one_bos(chat):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<s>", "{{ bos_token }}[{{ messages[0].content }}]"
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor = template
    prompt = case_of(tokenizer, load_format("think" if chat else "think-plain")).prompt
    assert (prompt.ids[0], prompt.ids.count(1)) == (1, 1)
    assert prompt.text.startswith("<s>[" if chat else "User: ")
    assert prompt.text.endswith("<think>")


def test_a_prompt_that_ends_in_a_space_leaves_it_to_the_completion():
    tokenizer = tiny.byte_tokenizer([" 45", " 4"] * 9, single_digits=False)
    spaced, plain = case_of(tokenizer, prefill=" ").prompt, case_of(tokenizer).prompt
    assert spaced.ids == plain.ids
    assert spaced.encode([" 45"]) == [tuple(tokenizer.convert_tokens_to_ids(["Ġ45"]))]


def test_a_token_that_would_span_the_join_is_not_used():
    tokenizer = tiny.byte_tokenizer([":("] * 9, single_digits=False)
    prompt = case_of(tokenizer).prompt
    assert ":(" in tokenizer.tokenize(prompt.text + "(4")
    assert tokenizer.decode([*prompt.ids, *prompt.encode(["(4"])[0]]) == prompt.text + "(4"


def test_4_is_not_counted_as_the_start_of_45():
    case = case_of(tiny.byte_tokenizer())
    spelled = case.entrance_tree.continuations
    assert not any(a != b and b[: len(a)] == a for a in spelled for b in spelled)
    for ids, label in zip(spelled, case.entrances.label_of, strict=True):
        assert case.prompt.codec.decode(ids).replace(" ", "").lstrip("(") == case.entrances.labels[label]


def test_ids_beyond_the_tokenizer_decode_to_a_placeholder():
    codec = Codec(tiny.byte_tokenizer())
    (ids,) = codec.continuations("a", [" 1 + 2"])
    assert codec.decode([*ids[:2], 299, *ids[2:], 0, *ids]) == " 1\ufffd + 2"
    (split,) = codec.continuations("a", [" é 😀 2"])
    assert codec.decode([299, *split]) == "\ufffd é 😀 2"
    assert codec.offsets([299, *split])[-1] == 7


def test_the_organisms_numbers_are_whole_tokens_and_unknown_words_are_refused():
    codec, steps = Codec.for_sources([Saved("organism:rl")]), Countdown(load_format("steps"))
    prompt = Case(steps, Puzzle((1, 3, 4, 5), 18), codec).prompt
    text = "".join(map(codec.piece, prompt.encode([" 3 * 4 = 12 ; 5 + 1"])[0]))
    assert prompt.reading.after(text).role == "other"
    with pytest.raises(InputError, match="no token for '99'"):
        Case(steps, Puzzle((1, 3, 4, 99), 18), codec)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_write_entrances_as_prefixes_of_solutions_and_of_free_text(name):
    try:
        tokenizer = Saved(name).tokenizer
    except InputError:
        pytest.skip("the hub cannot be reached")
    case = case_of(tokenizer, load_format("direct"))
    for ids, solution in zip(case.solution_tree.continuations, case.solutions, strict=True):
        assert [*case.prompt.ids, *ids] == tokenizer(case.prompt.text + solution.text + "\n")["input_ids"]
        assert sum(ids[: len(opening)] == opening for opening in case.entrance_tree.continuations) == 1
    for text in ("Try:\n45 + 4", "Try (45+4)", "So 45 × 2", "\n 4 - 2", "$45 \\div 2$"):
        free = FreeCase(case_of(tokenizer, load_format("think")), {"rl": [(tokenizer(text)["input_ids"], False)]}, 1)
        assert free.cut(free.traces["rl"][0]) is not None, text


@pytest.mark.parametrize(
    ("changes", "own", "expected"),
    [
        ({"messages": (Turn(role="system", content="S"),)}, None, "<system>S<user>Vary.\n4, 45, 2 to 51<assistant>So"),
        (
            {"messages": (Turn(role="user", content="{target} {numbers}"), Turn(role="assistant", content="Hm"))},
            None,
            "<user>Vary.\n51 4, 45, 2<assistant>Hm",
        ),
        ({}, "As trained: ", "Vary.\nAs trained: "),
        ({}, (Message("user", "Mine"),), "<user>Vary.\nMine<assistant>"),
        ({"chat": False}, (Message("user", "User: mine\n<think>"),), "Vary.\nUser: mine\n<think>"),
    ],
)
def test_chat_messages_and_a_prefill_are_rendered_and_a_problems_own_prompt_wins(changes, own, expected):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    format = load_format("think").model_copy(update={"prompt": "{numbers} to {target}", "prefill": "So"} | changes)
    assert Codec(tokenizer).prompt_text(Countdown(format), Puzzle((4, 45, 2), 51, own), "Vary.") == expected


def test_chat_messages_are_not_dropped_where_there_is_no_template():
    with pytest.raises(InputError, match="no chat template"):
        case_of(tiny.byte_tokenizer(), messages=(Turn(role="system", content="S"),))


@pytest.mark.parametrize(
    ("begun", "prefill", "expected"),
    [
        ("<think>\n\n</think>\n\n", "<think>", "<think>\n\n</think>\n\n"),
        ("</think>", "<think>", "</think>"),
        ("<think></think>", "<think>\n</think>\nSo", "<think></think>So"),
        ("<think>\n", "<think>", "<think>\n"),
        ("<think>\n", "<think>\nOkay", "<think>\nOkay"),
        ("<think>\n", "Let me see.\n<think>", "<think>\nLet me see.\n"),
        ("", "<think>", "<think>"),
    ],
)
def test_a_thought_that_the_template_has_opened_or_closed_is_not_opened_again(begun, prefill, expected):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}{{ " + json.dumps(begun) + " }}"
    format = load_format("think").model_copy(update={"prompt": "{numbers} to {target} in </think>", "prefill": prefill})
    assert Codec(tokenizer).prompt_text(Countdown(format), PROBLEM) == f"4, 45, 2 to 51 in </think>{expected}"
