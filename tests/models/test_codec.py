import pytest
import tiny
from tokenizers import processors

from entrance_lens import Countdown, InputError, Puzzle, load_format
from entrance_lens.models.codec import Codec
from entrance_lens.models.sources import locate
from entrance_lens.probes.cases import Case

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


def test_the_organisms_numbers_are_whole_tokens_and_unknown_words_are_refused():
    codec, steps = Codec.for_sources([locate("organism:rl")]), Countdown(load_format("steps"))
    prompt = Case(steps, Puzzle((1, 3, 4, 5), 18), codec).prompt
    text = "".join(map(codec.piece, prompt.encode([" 3 * 4 = 12 ; 5 + 1"])[0]))
    assert prompt.role_after(text) == "other"
    with pytest.raises(InputError, match="no token for '99'"):
        Case(steps, Puzzle((1, 3, 4, 99), 18), codec)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@pytest.mark.parametrize("format", ["direct", "think"])
def test_real_tokenizers_write_entrances_as_prefixes_of_solutions(name, format):
    try:
        tokenizer = locate(name).tokenizer
    except InputError:
        pytest.skip("the hub cannot be reached")
    case = case_of(tokenizer, load_format(format))
    for ids, solution in zip(case.solution_tree.continuations, case.solutions, strict=True):
        text = case.task.format.lead_in + solution.text + ("\n" if format == "direct" else "")
        assert [*case.prompt.ids, *ids] == tokenizer(case.prompt.text + text)["input_ids"]
        assert sum(ids[: len(opening)] == opening for opening in case.entrance_tree.continuations) == 1
