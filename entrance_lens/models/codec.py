"""Text to token ids and back. One codec serves every checkpoint of a study, so all get the same ids."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from entrance_lens.errors import InputError
from entrance_lens.models.model_files import require_round_trip
from entrance_lens.models.source import Source, as_list
from entrance_lens.tasks.format import Format
from entrance_lens.tasks.task import Problem, Task

TEMPLATE_DATE = datetime(2024, 7, 26)
"""Today, for a chat template that asks, so that a prompt is the same on any day. Llama-3.1's has this date."""
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
MAX_SPLIT_TOKENS = 16
"""A longer run of tokens with no whole character at its end is invalid bytes."""


class Codec:
    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.end_ids = tuple(dict.fromkeys(i for i in (tokenizer.eos_token_id, *end_ids) if i is not None))
        """Any of these ends a completion. The tokenizer's own comes first."""
        self._size = len(tokenizer)
        self._anchor = self._ids("1")
        self._anchor_length = len(self._text(self._anchor))
        digits = (self._ids(digit)[-1:] for digit in "123456789")
        self._whole_numbers = all(self.decode(ids).startswith(" ") for ids in digits)
        self._alone = cache(lambda token: self.decode([token]))
        self.piece = cache(self._piece)

    @classmethod
    def for_sources(cls, sources: Sequence[Source]) -> "Codec":
        """The last checkpoint's tokenizer, with the end-of-sequence ids of all of them."""
        for source in sources:
            require_round_trip(source.name, source.tokenizer)
        declared = (ids for s in sources for ids in (s.tokenizer.eos_token_id, s.config.eos_token_id, s.end_ids))
        return cls(sources[-1].tokenizer, [end for ids in declared for end in as_list(ids)])

    @cached_property
    def _template(self) -> str:
        """The chat template, with `TEMPLATE_DATE` wherever it asks for today's."""
        return _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call[2])), self.tokenizer.get_chat_template())

    def uses_chat(self, format: Format) -> bool:
        if format.messages and self.tokenizer.chat_template is None:
            raise InputError(
                f"The format '{format.name}' has chat messages, and the RL checkpoint has no chat template. "
                "Write the whole prompt in the format's `prompt` instead."
            )
        return bool(format.chat or format.messages) and self.tokenizer.chat_template is not None

    def prompt_text(self, task: Task, problem: Problem, instruction: str = "") -> str:
        """The full prompt, with a line of instruction before the question if any.

        A problem's own prompt gets no prefill and no wrapping. Spaces at the end of a format's prompt are left for the
        completion's first token.
        """
        format = task.format
        line = instruction and f"{instruction}\n"
        if isinstance(problem.prompt, str):
            return line + problem.prompt
        *turns, last = problem.prompt or format.fill(task.slots(problem))
        prefill = "" if problem.prompt else format.prefill
        if last.role == "assistant" and turns:
            prefill = last.content
            last = turns.pop()
        turns.append(last._replace(content=line + last.content))
        if self.uses_chat(format):
            messages = [turn._asdict() for turn in turns]
            try:
                text = self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, chat_template=self._template
                )
            except TemplateError as error:
                raise InputError(f"The chat template refuses these messages: {error}. Change the format.") from None
            if prefill and text.rstrip().endswith(prefill):
                return text
            after_the_question = text.rpartition(turns[-1].content.strip() or "\n")[2]
            prefill = _left_to_write(prefill, after_the_question.rstrip())
        else:
            text = "\n".join(turn.content for turn in turns)
            text = text if problem.prompt else format.plain_prompt.replace("{prompt}", text)
        return text + prefill if problem.prompt else (text + prefill).rstrip(" ")

    def prompt(self, task: Task, problem: Problem, instruction: str = "") -> tuple[str, tuple[int, ...]]:
        """The full prompt and its ids."""
        text = self.prompt_text(task, problem, instruction)
        chat = self.uses_chat(task.format) and not isinstance(problem.prompt, str)
        has_bos = chat or bool(self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        ids = tuple(self.tokenizer(text, add_special_tokens=not has_bos)["input_ids"])
        if (unknown := self.tokenizer.unk_token_id) in ids and self.tokenizer.unk_token not in text:
            encoded = self.tokenizer(text, add_special_tokens=not has_bos, return_offsets_mapping=True)
            start, end = encoded["offset_mapping"][ids.index(unknown)]
            if end > start:
                raise InputError(
                    f"The tokenizer has no token for {text[start:end]!r} in the prompt. "
                    "Use a format and problems that suit these checkpoints."
                )
        return text, ids

    def continuations(
        self, prompt: str, texts: Sequence[str], ahead: str = "", *, exact: bool = False
    ) -> list[tuple[int, ...]]:
        """The tokens that write each text after the prompt, cut out of the joint encoding by offsets.

        `ahead` is text that is expected to follow, and gets no tokens of its own. Where a token would span the
        join, a sampler that was given the prompt's ids could not write it, so the text is encoded as if
        after a line break. At the start of a line a text loses its leading space, unless it is `exact`.
        """
        if prompt.endswith("\n") and not exact:
            texts = [text.lstrip(" ") for text in texts]
        found: dict[str, tuple[int, ...]] = {}
        for context in (prompt[-64:], "\n", ""):
            if not (pending := [text for text in dict.fromkeys(texts) if text not in found]):
                break
            joined = [context + text + ahead for text in pending]
            encoded = self.tokenizer(joined, add_special_tokens=False, return_offsets_mapping=True)
            for text, ids, spans in zip(pending, encoded["input_ids"], encoded["offset_mapping"], strict=True):
                join = len(context)
                last = len(context) + len(text)
                if not any(start < join < end for start, end in spans):
                    # A tokenizer may trim a token's leading space from its span, so test the span's end too.
                    found[text] = tuple(
                        token
                        for token, (start, end) in zip(ids, spans, strict=True)
                        if end > join and (start < last or end <= last)
                    )
        return [found[text] for text in texts]

    def can_write(self, ids: Sequence[int]) -> bool:
        """Whether none of these tokens stands for unknown text."""
        return self.tokenizer.unk_token_id not in ids or self.tokenizer.unk_token_id in self.end_ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text as it reads after a prompt, up to the first end-of-sequence token."""
        kept = next((ids[:index] for index, token in enumerate(ids) if token in self.end_ids), ids)
        runs = groupby(kept, lambda token: token < self._size)  # A padded vocabulary has ids with no text.
        return "".join(
            self._text((*self._anchor, *run))[self._anchor_length :] if known else "\ufffd" * len(list(run))
            for known, run in runs
        )

    def offsets(self, ids: Sequence[int]) -> list[int]:
        """Where each token ends in the decoded text. The tokens of one split character all end with it."""
        ends = []
        start = 0
        length = 0
        for index, token in enumerate(ids):
            text = self._alone(token) if index == start else self.decode(ids[start : index + 1])
            ends.append(length + len(text))
            if not text.endswith("\ufffd") or index - start >= MAX_SPLIT_TOKENS:
                start = index + 1
                length = ends[-1]
        return ends

    def _piece(self, token: int) -> str:
        """One token's text. Where no token can continue a number, a space marks the number as finished."""
        text = self._alone(token)
        return f"{text} " if self._whole_numbers and text[-1:].isdigit() else text

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def _left_to_write(prefill: str, begun: str) -> str:
    """The prefill, without the tags that the chat template has `begun` the model's turn with. A turn has one thought.

    >>> _left_to_write("<think>\\nOkay", "<think>"), _left_to_write("<think></think> So", "<think></think>")
    ('Okay', 'So')
    """
    if begun.endswith("</think>"):
        return re.sub(r"(<think>(.*?</think>)?|</think>)\s*", "", prefill, flags=re.DOTALL)
    if begun.endswith("<think>"):
        return re.sub(r"<think>\s*", "", prefill)
    return prefill


def context_length(config: Any) -> int | None:
    """YaRN and its like stretch the context by a factor, which `max_position_embeddings` may or may not include."""
    stated = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def room_after(config: Any, prompts: Mapping[str, Sequence[int]]) -> int | None:
    """How many tokens fit after the longest prompt. The last one is only predicted, and takes no position."""
    context = context_length(config)
    return context and context - max(map(len, prompts.values())) + 1


def check_context(name: str, config: Any, prompts: Mapping[str, Sequence[int]]) -> None:
    """`prompts` has the token ids of each, by its problem."""
    context = context_length(config)
    too_long = [problem for problem, ids in prompts.items() if context and len(ids) > context]
    if too_long:
        raise InputError(
            f"The prompt of '{too_long[0]}' has {len(prompts[too_long[0]]):,} tokens, and '{name}' has a context of "
            f"{context:,}. Past it a model writes nonsense. Shorten such prompts, or leave their problems out."
        )
