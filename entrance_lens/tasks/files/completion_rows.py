"""The completions in one row: one text, a list, conversations, or a server's response, with what is said of each."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from entrance_lens.errors import InputError
from entrance_lens.tasks.files.columns import Columns, TextRow, conversation_or, is_conversation, lookup, structure_in
from entrance_lens.tasks.format import text_of

COLUMNS = {
    "completion": (
        *("completion", "response.body.output", "response", "output"),
        *("_full_generation", "generation", "model_output", "text"),
    ),
    "completions": (
        *("response.body.choices", "completions", "responses", "outputs", "generations"),
        *("rollouts", "model_outputs", "choices"),
    ),
    "reasoning": ("reasoning_content",),
    "checkpoint": ("checkpoint", "step", "global_step"),
    "member": ("member", "adapter"),
    "correct": ("recorded_correct", "correct", "is_correct", "symbolic_correct"),
    "reward": ("acc", "score", "scores", "reward", "rewards"),
    "finish_reason": (
        "finish_reason",
        "finish_reasons",
        "meta_info.finish_reason",
        "stop_reason",
        "done_reason",
        "incomplete_details.reason",
        "response.body.incomplete_details.reason",
    ),
    "truncated": ("truncated", "is_truncated"),
    "id": ("custom_id", "problem_id", "id"),
    "n": ("n", "num_samples", "n_samples"),
    "c": ("c", "num_correct", "n_correct"),
}
SHORTEST_REPEATED_PROMPT = 20
_CUT_OFF = re.compile(r"length|truncated|abort|(max|model)_(length|(new_|output_)?tokens)|token_limit")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>]{1,40}[|｜]>|</?s>")
_MODELS_TURN = re.compile(r"<\|im_start\|>assistant\n|<\|start_header_id\|>assistant<\|end_header_id\|>")
_LIST_OF_TEXTS = re.compile(r"""\s*\[(?:\[|array\()*(?:['"]|\{['"]).*['"})\]]\]\s*""", re.DOTALL)
_NOT_OF_A_PROBLEM = {name for field in ("checkpoint", "correct", "reward", "reasoning") for name in COLUMNS[field]}
"""A benchmark's own columns of these names say nothing of a completion."""
_HARNESS_METRICS = ("math_verify", "exact_match", "acc")


class Written(NamedTuple):
    text: str
    truncated: bool
    recorded: bool | None
    """The file's own label, if it has one."""
    member: str | None
    """Which of a thicket's adapters wrote it."""
    ids: tuple[int, ...] | None
    """The tokens that were drawn, if the server gave them."""


def completions_in(row: Any, columns: Columns) -> Iterator[Written]:
    items = _items(row, columns)

    def each(field: str) -> list[Any]:
        return _for_each(row, columns, field, len(items))

    prompt = columns.get(row, "prompt") or lookup(row, "input")
    labels = [_truth(label, "label") for label in each("correct")]
    if labels.count(None) == len(labels):
        with suppress(InputError):  # A column called `score` may hold anything.
            labels = [_truth(reward, "reward") for reward in each("reward")]
    beside = each("reasoning"), cut_off_flags(row, columns, len(items)), each("member")
    for item, label, reasoning, is_cut_off, member in zip(items, labels, *beside, strict=True):
        text = _after_reasoning(reasoning, _without_prompt(_text(item), prompt))
        truncated = is_cut_off or any(map(_is_cut_off, _endings(item)))
        yield Written(text, truncated, label, None if member is None else str(member), _token_ids(item))


def cut_off_flags(row: Any, columns: Columns, count: int) -> list[bool]:
    """For each of the row's samples, whether a column says that it was cut off."""
    endings = _for_each(row, columns, "finish_reason", count)
    flags = _for_each(row, columns, "truncated", count)
    return [
        _is_cut_off(ending) or bool(_truth(flag, "truncation flag"))
        for ending, flag in zip(endings, flags, strict=True)
    ]


def _for_each(row: Any, columns: Columns, field: str, count: int) -> list[Any]:
    """A field's value for each of the row's samples: its list, or its one value for all."""
    value = _from_cell(row, columns.get(row, field), lists_of=object)
    if isinstance(value, list) and len(value) != count:
        raise InputError(f"there are {count} completions and {len(value)} values of `{field}`.")
    return value if isinstance(value, list) else [value] * count


def has_completions(row: Any, columns: Columns) -> bool:
    return any(columns.get(row, field) is not None for field in ("completion", "completions"))


def _items(row: Any, columns: Columns) -> list[Any]:
    """A column that the user named wins. `choices` that are plain texts are a question's options, if they can be."""
    one = columns.get(row, "completion")
    several = columns.get(row, "completions")
    has_one = one is not None or columns.has(row, "completion")
    are_options = (
        several is lookup(row, "choices") and "completions" not in columns.renamed and not _are_objects(several)
    )
    if several is not None and "completion" not in columns.renamed and not (has_one and are_options):
        given = structure_in(several) if isinstance(several, str) else several
        single = lookup(row, "completion")
        is_left_out = isinstance(single, str) and isinstance(given, list) and single not in given
        if is_left_out and "completions" not in columns.renamed:
            raise InputError(
                "the row has a `completion` and a list of others. Choose with --columns completion=NAME or "
                "completions=NAME."
            )
        if is_conversation(given) and all(turn["role"] == "assistant" for turn in given):
            return given
        if not isinstance(given, list):
            raise InputError('a list of completions in one cell must be JSON, as in ["first", "second"].')
    elif has_one:
        given = conversation_or(_from_cell(row, one, lists_of=str | dict | list | None))
        if isinstance(row, TextRow) and isinstance(given, str) and _LIST_OF_TEXTS.fullmatch(given):
            raise InputError("a cell holds a list that cannot be read back. Save the table as JSON Lines or Parquet.")
    else:
        raise columns.missing(row, ["completion"], "completion")
    if isinstance(given, int | float):
        return [None if math.isnan(given) else str(given)]
    is_several = isinstance(given, list) and not is_conversation(given) and not _are_parts(given)
    return given if is_several else [given]


def _are_objects(value: Any) -> bool:
    items = structure_in(value) if isinstance(value, str) else value
    return isinstance(items, list) and all(isinstance(item, Mapping) for item in items)


def _are_parts(items: list[Any]) -> bool:
    """Whether they are the typed parts of one message, and not several completions."""
    return bool(items) and all(isinstance(item, Mapping) and "type" in item for item in items)


def _from_cell(row: Any, value: Any, lists_of: Any) -> Any:
    """A CSV cell's list or object. A list of other things, such as `[2, 3]` as a completion, stays text."""
    if isinstance(row, TextRow) and isinstance(value, str):
        spelled = structure_in(value)
        if isinstance(spelled, list) and spelled and all(isinstance(item, lists_of) for item in spelled):
            return spelled
        if isinstance(spelled, dict) and spelled.keys() & {"type", "role", "message", "text"}:
            return spelled
    return value


def _text(item: Any) -> str:
    if item is None or isinstance(item, str):
        return item or ""
    if is_conversation(item):
        return "\n".join(_said(turn) for turn in item if turn["role"] == "assistant")
    if isinstance(item, list) and _are_parts(item):
        return _said({"content": [inner for part in item for inner in _unpacked(part)]})
    if isinstance(item, Mapping) and isinstance(message := item.get("message", item), Mapping):
        if message.keys() & {"content", "role"}:
            return _said(message)
        if isinstance(item.get("text"), str):
            return item["text"]
    raise InputError(f"a completion must be text, a conversation, or an object with `text`, not {str(item)[:40]!r}.")


def _unpacked(part: Mapping[str, Any]) -> list[Any]:
    """OpenAI's Responses API puts the parts of the reply, and of the reasoning, inside items of their own."""
    inner = part.get("content") or part.get("summary")
    if not isinstance(inner, list):
        return [part]
    return [{"reasoning": text_of(inner)}] if part["type"] == "reasoning" else inner


def _said(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    thoughts = (holder.get(key) for holder in (message, *parts) for key in _REASONING)
    return _after_reasoning("\n".join(dict.fromkeys(t for t in thoughts if isinstance(t, str))), text_of(content))


def _after_reasoning(reasoning: Any, answer: str) -> str:
    """A server may return the reasoning apart from the answer, and the entrance is in the reasoning."""
    return f"{reasoning}\n</think>\n{answer}" if isinstance(reasoning, str) and reasoning.strip() else answer


def _without_prompt(text: str, prompt: Any) -> str:
    """`generate` returns the prompt too, with its special tokens or without, and it may hold an example answer."""
    if isinstance(prompt, str):
        for form in (prompt.strip(), _SPECIAL_TOKEN.sub("", prompt).strip()):
            place = text.find(form, 0, len(form) + 100) if len(form) >= SHORTEST_REPEATED_PROMPT else -1
            if place >= 0 and not _SPECIAL_TOKEN.sub("", text[:place]).strip():
                return text[place + len(form) :]
    if text.startswith(("<|im_start|>", "<|begin_of_text|>")) and (turn := _MODELS_TURN.search(text)):
        return text[turn.end() :]
    return text


def _token_ids(item: Any) -> tuple[int, ...] | None:
    ids = item.get("token_ids") if isinstance(item, Mapping) else None
    return tuple(ids) if isinstance(ids, list) and ids and all(isinstance(token, int) for token in ids) else None


def _endings(item: Any) -> list[Any]:
    return [lookup(item, name) for name in COLUMNS["finish_reason"]] if isinstance(item, Mapping) else []


def _is_cut_off(ending: Any) -> bool:
    """As OpenAI, vLLM, SGLang, Anthropic, Gemini and Inspect say it."""
    name = ending.get("type") if isinstance(ending, Mapping) else ending
    return name is not None and bool(_CUT_OFF.fullmatch(str(name).strip().lower().rpartition(".")[2]))


def _truth(value: Any, what: str) -> bool | None:
    """A reward is true from 1 up, so one for the format alone, such as 0.1, is false."""
    if value is None or (text := str(value).strip().lower()) in ("", "nan"):
        return None
    try:
        return _TRUTH[text] if text in _TRUTH else float(text) >= 1
    except ValueError:
        raise InputError(f"the {what} {str(value)[:40]!r} is neither true nor false.") from None


def in_usual_columns(rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """One file's rows. The harness writes them again for each filter, and the first filter's are read."""
    first_filter = None
    for place, row in rows:
        if is_qwens(row):
            yield place, row | {"answer": row["gt"], "completions": row["code"]}
        elif isinstance(row, dict) and isinstance(row.get("doc"), dict) and isinstance(row.get("resps"), list):
            first_filter = first_filter or row.get("filter")
            if row.get("filter") == first_filter:
                yield place, _harness_row(row, place)
        else:
            yield place, row


def is_qwens(row: Any) -> bool:
    """Its `code` holds the completions, and its `answer` is the benchmark's, which may be an option's place."""
    return isinstance(row, dict) and row.keys() >= {"idx", "gt", "code"} and isinstance(row["code"], list)


def evalchemy_examples(document: Mapping[str, Any]) -> list[Any]:
    """Those of all its benchmarks, of which some write one text where the others write a list."""
    results = document.get("results")
    benchmarks = [one for one in results.values() if isinstance(one, dict)] if isinstance(results, dict) else []
    examples = [example for one in benchmarks if isinstance(one.get("examples"), list) for example in one["examples"]]
    for example in examples:
        if isinstance(example, dict) and isinstance(example.get("model_outputs"), str):
            example["model_outputs"] = [example["model_outputs"]]
    return examples


def _harness_row(row: dict[str, Any], place: str) -> dict[str, Any]:
    responses = row["resps"][0] if len(row["resps"]) == 1 else None
    if not isinstance(responses, list) or not all(isinstance(text, str) for text in responses):
        raise InputError(f"{place}: `resps` holds log-likelihoods, not text. Run a generate_until task.")
    problem = {key: value for key, value in row["doc"].items() if key not in _NOT_OF_A_PROBLEM}
    if "choices" in problem and isinstance(problem.get("answer"), int):  # The place of the right choice.
        problem["answer"] = row.get("target")
    label = _harness_label(row) if len(responses) == 1 else {}  # Of several, it scores only one, or their vote.
    return {"doc": row["doc"], "target": row.get("target")} | problem | {"completions": responses} | label


def _harness_label(row: dict[str, Any]) -> dict[str, Any]:
    for metric in _HARNESS_METRICS:
        if row.get(metric) in (0, 1):
            source = f"lm-evaluation-harness's '{metric}' under the filter '{row.get('filter', 'none')}'"
            return {"recorded_correct": row[metric], "recorded_by": source}
    return {}
